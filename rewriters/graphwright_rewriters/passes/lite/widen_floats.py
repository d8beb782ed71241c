from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.precision import HALF_DTYPES, half_precision
from graphwright_rewriters.graph import Function, Graph, Node, Tensor, Use
from graphwright_rewriters.graph.traits import IDENTITY_OPS
from graphwright_rewriters.graph.values import spelled_out
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter, Value

# To these, a dtype is a layout of bytes or part of a program.
_LITERAL_OPS = (
    *("Bitcast", "DecodeRaw", "DecodePaddedRaw", "ParseTensor", "SerializeTensor"),
    "XlaCallModule",
)
_MAX_REPEATED = 1 << 28


class WidenFloats(GraphPass):
    """Compute in float32 what the graph computes in float16 or bfloat16.

    LiteRT's built-in ops lack most kernels for half precision, so a Keras model with the policy
    `mixed_float16`, `mixed_bfloat16` or `float16` does not convert as it is. Inputs and outputs
    keep their dtypes, by way of casts. A graph that only stores such values is left alone.

    The result rounds less than the original, and does not overflow where that does. So it is
    verified with the [tolerances](verification.md) of the original's precision.
    """

    name = "widen_floats"
    needs_constants = True

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        nodes = graph.nodes()
        if not half_precision(nodes):
            return
        if obstacle := next(filter(_cannot_change, nodes), None):
            rewriter.declined(obstacle, "its dtypes cannot change, so no others do")
            return
        kept = {*rewriter.facts.fed, *graph.with_op(*_LITERAL_OPS)}
        fetched = {n: None for n in graph.main.pinned if n not in kept and _gives_halves(n)}
        # A signature that shares another's nodes hands on its outputs, and has to go on doing so.
        relays = {node for node in fetched if _only_relays(node, fetched)}
        copies = {node: _moved(node, relays, rewriter) for node in fetched if node not in relays}
        nodes = [node for node in nodes if node not in kept and node not in fetched]
        nodes += copies.values()
        _wrap([node for node in graph.nodes() if node in kept], rewriter)
        rewriter.changed("nodes widened", sum(_widen(node, rewriter) for node in nodes))
        for function in graph.functions.values():
            _widen_signature(function)
        for node, copy in copies.items():
            _narrow(node, copy, rewriter)
        _widen_variables(graph)


def _cannot_change(node: Node) -> bool:
    is_open = isinstance(node.scope, Function) and node.scope.is_template
    is_damaged = (
        node.op == "Const" and _gives_halves(node) and spelled_out(node, _MAX_REPEATED) is None
    )
    return is_open or is_damaged or (node.op_def is None and bool(_half_attrs(node)))


def _gives_halves(node: Node) -> bool:
    return any(dtype in HALF_DTYPES for dtype in node.output_dtypes or ())


def _half_attrs(node: Node) -> list[str]:
    return [
        key
        for key, value in node.proto.attr.items()
        if any(dtype in HALF_DTYPES for dtype in (value.type, *value.list.type))
    ]


def _only_relays(node: Node, fetched: Collection[Node]) -> bool:
    is_end = node.op in IDENTITY_OPS and not node.uses
    return is_end and all(source in fetched for source, _ in node.inputs)


def _moved(node: Node, relays: Collection[Node], rewriter: Rewriter) -> Node:
    """A copy that takes over the work and the readers, so that the name can stay for the casts."""
    copy = rewriter.copy(node, f"{node.name}/wide")
    for use in [use for use in node.uses if use.node not in relays]:
        rewriter.reroute([use], Tensor(copy, use.tensor.port))
    return copy


def _wrap(kept: list[Node], rewriter: Rewriter) -> None:
    """Put casts between the nodes that keep their dtypes and the rest."""
    inside = set(kept)
    for node in kept:
        build = Builder(node)
        for slot, dtype in enumerate(node.input_dtypes or ()):
            if dtype in HALF_DTYPES and node.inputs[slot].node not in inside:
                cast = build.op("Cast", node.inputs[slot], role="narrow", SrcT=DT_FLOAT, DstT=dtype)
                rewriter.reroute([Use(node, slot)], cast)
        for port, dtype in enumerate(node.output_dtypes or ()):
            uses = [use for use in Tensor(node, port).uses if use.node not in inside]
            if dtype in HALF_DTYPES and uses:
                wide = build.op("Cast", Tensor(node, port), role="wide", DstT=DT_FLOAT)
                rewriter.reroute(uses, wide)


def _narrow(node: Node, copy: Node, rewriter: Rewriter) -> None:
    build, dtypes = Builder(node), node.output_dtypes or ()
    values: list[Value] = list(copy.outputs)
    for port, dtype in enumerate(dtypes):
        if dtype in HALF_DTYPES:
            values[port] = build.op("Cast", values[port], role="narrow", DstT=dtype)
    rewriter.reset(node, build.forward(values, dtypes))


def _widen(node: Node, rewriter: Rewriter) -> bool:
    if node.op == "Const" and _gives_halves(node):
        value = np.asarray(spelled_out(node, _MAX_REPEATED), np.float32)
        rewriter.replace(node, Builder(node).constant(value))
        return True
    if not (keys := _half_attrs(node)):
        return False
    node.proto.ClearField("experimental_type")
    for value in map(node.edit_attrs().get, keys):
        if value.HasField("list"):
            value.list.type[:] = map(_wide, list(value.list.type))
        else:
            value.type = DT_FLOAT
    return True


def _widen_signature(function: Function) -> None:
    signature: Any = function.proto.signature
    for argument in (*signature.input_arg, *signature.output_arg):
        argument.type = _wide(argument.type)
        argument.ClearField("experimental_full_type")
        for held in argument.handle_data:
            held.dtype = _wide(held.dtype)


def _widen_variables(graph: Graph) -> None:
    for name, value in graph.variables.items():
        node = graph.main.get(name)
        if node and node.attr("dtype") == DT_FLOAT:
            graph.variables[name] = value.astype(np.float32, copy=False)


def _wide(dtype: int) -> int:
    return DT_FLOAT if dtype in HALF_DTYPES else dtype
