from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorflow.core.framework.types_pb2 import DT_FLOAT
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.marks import LARGE_BATCH_ATTR
from graphwright_rewriters.graph.tensors import shape_to_proto
from graphwright_rewriters.passes.loops._base import LoopPass, editable_loops
from graphwright_rewriters.passes.loops._light import is_for_xla, is_light, unfuse_products
from graphwright_rewriters.passes.loops._rows import independent_rows
from graphwright_rewriters.passes.onednn._halves import Halves, may_gain_by_halves
from graphwright_rewriters.passes.onednn._kernels import PLAIN_PRODUCT, kernel
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter, Value
from graphwright_rewriters.rewriting.functions import LOWERED_ATTR, naming, outline, returned_dtypes
from graphwright_rewriters.rewriting.preheader import Preheader
from graphwright_rewriters.targets import Feature

_EXECUTOR = b"SINGLE_THREADED_EXECUTOR"
# The loader optimizes the function with the rest of the model, and would again at its first call.
_OPTIMIZED_ONCE = ConfigProto(
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}}
).SerializeToString()


class PinLoops(LoopPass):
    """Run each recurrence of small ops on one thread, in order, with no scheduling between them.

    TensorFlow turns a loop into Switch and Merge nodes, and hands ops from thread to thread. For a
    recurrent layer that takes longer than the arithmetic. The pass puts such a loop in a function
    of its own, which TensorFlow's single-threaded executor runs on the CPU. Its products become
    oneDNN's plain one, which still uses other threads for a large batch. Separate loops, such as
    the two directions of a layer, still run side by side, which is quicker than as one batch.

    A loop that runs alone has the two halves of a large batch run side by side instead. That takes
    an open batch whose rows do not bear on each other, and 16,384 weights or more. A batch is large
    from 8 rows and a million multiplications in each step.

    It leaves loops with calls, branches, convolutions or over 524,288 weights, and those whose
    iterations could overlap. The pass needs an x86 [target](targets.md), and `serving` leaves it
    out under any other.
    """

    name = "pin_loops"
    requires = Feature.TENSORFLOW | Feature.CPU | Feature.ONEDNN

    def apply(self, rewriter: Rewriter) -> None:
        loops = [each.loop for each in editable_loops(rewriter) if _gains(each.loop, each.facts)]
        alone = [loop for loop in loops if may_gain_by_halves(loop, loops, rewriter.facts)]
        for loop in loops:
            before = Preheader(loop, rewriter)
            batch = independent_rows(before) if loop in alone else None
            halves = Halves(batch, before, rewriter) if batch else None
            _name_products(loop, rewriter)
            _pin(loop, halves.starts if halves else loop.node.inputs, rewriter)
            rewriter.changed("loops pinned to one thread")
            if halves:
                halves.split_call()
                rewriter.changed("batches split in two")
        _keep_branches_whole(rewriter)


def _gains(loop: Loop, facts: Facts) -> bool:
    is_pinned = "_executor" in loop.node.attr("body").attr
    return not is_pinned and is_light(loop, facts) and not is_for_xla(loop, facts)


def _name_products(loop: Loop, rewriter: Rewriter) -> None:
    """The loader does so only in a loop that it has taken apart."""
    facts = rewriter.facts
    unfuse_products(loop, rewriter)
    for node in loop.body.with_op("MatMul"):
        if facts.is_plain(node) and node.attr("T") == DT_FLOAT:
            flags = {name: node.attr(name) for name in ("transpose_a", "transpose_b")}
            rewriter.replace(node, kernel(Builder(node), PLAIN_PRODUCT, *node.inputs, **flags))


def _keep_branches_whole(rewriter: Rewriter) -> None:
    """The loader would take apart and optimize both versions of a loop, at a third of its start."""
    graph = rewriter.graph
    calls = graph.with_op("PartitionedCall", "StatefulPartitionedCall")
    holders = {node.scope.name for node in calls if node.attr("executor_type") == _EXECUTOR}
    for node in graph.with_op("StatelessIf"):
        if LARGE_BATCH_ATTR in node.proto.attr and node.attr("else_branch").name in holders:
            node.edit_attrs()[LOWERED_ATTR].b = False
            rewriter.set_device(node, _cpu_for(node))


def _cpu_for(node: Node) -> str:
    """A function that stays whole takes one device, and a host with a GPU would choose that."""
    placed = parse_device(node.device)
    return node.device if placed and placed.type else f"{node.device}/device:CPU:0"


def _pin(loop: Loop, starts: Sequence[Value], rewriter: Rewriter) -> None:
    node, device = loop.node, _cpu_for(loop.node)
    attrs, shapes = node.edit_attrs(), list(map(rewriter.facts.shape, node.outputs))
    attrs[LOWERED_ATTR].b = False
    for key in ("cond", "body"):
        attrs[key].func.attr["_executor"].s = _EXECUTOR
    inner = Builder.like(node, *starts).named("loop").on(device)
    arguments = list(dict.fromkeys(node.inputs))
    function = outline(
        "pinned_loop", [inner.output(t.port) for t in node.outputs], arguments, rewriter
    )
    function.proto.attr["_noinline"].b = True
    function.proto.signature.is_stateful = node.op == "While"
    settings: dict[str, Any] = {"executor_type": _EXECUTOR, "Tout": returned_dtypes(function)}
    settings["config_proto"] = _OPTIMIZED_ONCE
    op = "StatefulPartitionedCall" if node.op == "While" else "PartitionedCall"
    call = Builder(node).op(op, *arguments, f=naming(function), **settings)
    rewriter.reset(node, call.after(list(node.controls)))
    rewriter.set_device(node, device)
    recorded = node.edit_attrs()["_output_shapes"].list
    recorded.Clear()
    recorded.shape.extend(map(shape_to_proto, shapes))
