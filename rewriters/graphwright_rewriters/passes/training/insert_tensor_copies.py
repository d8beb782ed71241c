from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from graphwright_rewriters.analysis.cost import op_cost
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.analysis.streams import find_streams
from graphwright_rewriters.graph import Function, Node, Scope, Tensor, Use, traits
from graphwright_rewriters.graph.calls import calls_of
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.traits import IN_PLACE_OPS
from graphwright_rewriters.rewriting import Builder, Facts, GraphPass, Rewriter, option
from graphwright_rewriters.targets import Feature

# `DeepCopy` claims every dtype, but its kernel runs only for these. A string counts as its handle.
_ELEMENT_BYTES = {tf.string.as_datatype_enum: 24} | {
    dtype.as_datatype_enum: dtype.size
    for dtype in (
        *(tf.half, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128, tf.bool),
        *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
    )
}


@dataclass(frozen=True)
class InsertTensorCopies(GraphPass):
    """Give groups of readers their own copy of a small tensor that many threads read.

    Threads that read one tensor contend for its reference count. The pass estimates which ops share
    a thread, called a stream, and sorts each tensor's uses by stream. A stream with `group_size`
    uses is a group, and smaller streams fill groups together. Every group but the last reads a
    `DeepCopy`. So 16 uses in 16 streams need no copy, 17 need one, and 64 need three.

    It leaves alone constants, the nodes that make up a loop, what shares a reference variable's
    buffer, replicated or XLA-compiled code, functions that ops such as `tf.data`'s run, and any
    graph with in-place ops. `DeepCopy` has no gradient, so run it on a finished training graph.

    This follows TFRT's `tfrt-insert-fallback-tensor-copy`, whose kernel looks at a tensor's size as
    it runs; here the size must be known beforehand. That pass is in no wheel, so the rule is tested
    by its properties. It is in no preset, since on two cores its gain was within the noise.
    """

    name = "insert_tensor_copies"
    requires = Feature.TENSORFLOW

    group_size: int = option(16, "The uses that make a group.", minimum=1)
    max_bytes: int = option(1024, "The largest tensor to copy. A string counts 24.", minimum=0)
    # The least size at which a second thread gains over a quarter on 64 independent ops.
    cost_threshold: int = option(
        8192, "The work, in elements handled, that is worth a thread of its own.", minimum=1
    )

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        if writer := next(graph.with_op(*IN_PLACE_OPS), None):
            rewriter.declined(
                writer, "nothing is copied, since a copy would miss an in-place write"
            )
            return
        # A stateful op such as `DeepCopy` changes what XLA and `tf.data` do with a function.
        off_limits = functions_set_apart(graph, lambda caller: not calls_of(caller))
        for scope in rewriter.scopes:
            busy = [tensor for node in scope for tensor in self._busy_outputs(node)]
            if busy and scope.name in off_limits:
                rewriter.declined(busy[0].node, "its function is compiled, or is run by another op")
            elif busy:
                self._copy_in(scope, busy, rewriter)

    def _busy_outputs(self, node: Node) -> list[Tensor]:
        if len(node.uses) <= self.group_size or node.op in ("Const", "DeepCopy"):
            return []
        tensors = dict.fromkeys(use.tensor for use in node.uses)
        return [tensor for tensor in tensors if len(_movable_uses(tensor)) > self.group_size]

    def _copy_in(self, scope: Scope, busy: list[Tensor], rewriter: Rewriter) -> None:
        shapes = Shapes.of(rewriter.graph)
        costs = {node: op_cost(node, shapes) or self.cost_threshold for node in scope}
        ends = (
            [scope.results]
            if isinstance(scope, Function)
            else [t.node for t in scope.graph.outputs]
        )
        streams = find_streams(scope, costs, set(ends), self.cost_threshold)
        rewriter.log.note(
            f"{scope.name or 'The top level'} has {len(set(streams.values())):,} streams."
        )
        for tensor in busy:
            groups = group_uses(_movable_uses(tensor), streams, self.group_size)
            if len(groups) < 2 or any(use.node.op == "DeepCopy" for use in tensor.uses):
                continue
            if refusal := self._refusal(tensor, shapes, rewriter.facts):
                rewriter.declined(tensor.node, refusal)
                continue
            for group in groups[:-1]:
                rewriter.reroute(group, Builder(tensor.node).op("DeepCopy", tensor, role="copy"))
            rewriter.changed("copies inserted", len(groups) - 1)
            rewriter.log.note(
                f"{tensor.node.label}:{tensor.port} has groups of {list(map(len, groups))} uses."
            )

    def _refusal(self, tensor: Tensor, shapes: Shapes, facts: Facts) -> str | None:
        node = tensor.node
        if node.op in ("LoopCond", *traits.NEXT_ITERATION_OPS):
            return "it is part of a loop's structure"
        if is_compiled(node.proto) or node.op == "TPUReplicatedInput":
            return "it is replicated, or compiled by XLA"
        if tensor.dtype not in _ELEMENT_BYTES:
            return "DeepCopy does not run for its dtype"
        if facts.may_change(tensor):
            return "it shares a reference variable's buffer, so a copy would miss later writes"
        elements = element_count(shapes[tensor])
        if elements is None or elements * _ELEMENT_BYTES[tensor.dtype] > self.max_bytes:
            return f"it is not known to be at most {self.max_bytes:,} bytes"
        return None


def group_uses(uses: Iterable[Use], streams: Mapping[Node, int], size: int) -> list[list[Use]]:
    """Streams with many uses, each as a group, and then the others filled into groups."""
    by_stream: dict[int, list[Use]] = {}
    for use in sorted(uses, key=lambda use: streams[use.node]):
        by_stream.setdefault(streams[use.node], []).append(use)
    large = [group for group in by_stream.values() if len(group) >= size]
    filled: list[list[Use]] = []
    for group in by_stream.values():
        if len(group) < size:
            if not filled or len(filled[-1]) >= size:
                filled.append([])
            filled[-1] += group
    return large + filled


def _movable_uses(tensor: Tensor) -> list[Use]:
    """Results read the original, as do compiled code and the nodes that make up a loop."""

    def is_fixed(node: Node) -> bool:
        closes_loop = any(
            source.op in ("LoopCond", *traits.NEXT_ITERATION_OPS) for source, _ in node.inputs[:2]
        )
        is_structure = node.op in traits.EXIT_OPS or (
            closes_loop and node.op in (*traits.MERGE_OPS, *traits.SWITCH_OPS)
        )
        return node.op == "_Retval" or is_structure or is_compiled(node.proto)

    return [use for use in tensor.uses if not is_fixed(use.node)]
