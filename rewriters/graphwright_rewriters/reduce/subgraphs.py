"""Some of the nodes of one scope, as a graph of their own."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.tensors import shape_to_proto
from graphwright_rewriters.graph.traits import VARIABLE_OPS
from graphwright_rewriters.graph.walk import forward_predecessors, reach
from graphwright_rewriters.support.toposort import post_order

_INPUT_OPS = ("Placeholder", "PlaceholderV2", "_Arg")
_SOURCE_OPS = ("Const", *VARIABLE_OPS)
_MAX_BRIDGE = 10_000


class Subgraph(NamedTuple):
    model: GraphModel
    inputs: dict[str, Tensor]
    """The tensor of the whole that each of its placeholders stands for."""


def units_of(scope: Scope) -> list[Node]:
    """The nodes to choose among, with those that work together side by side."""
    ends = sorted(scope.nodes(), key=lambda node: bool(node.successors()))
    order = post_order(ends, forward_predecessors, "")
    return [n for n in order if n.op not in (*_INPUT_OPS, "_Retval") and not _is_source(n)]


def without_handles(units: list[Node]) -> list[Node]:
    """No input can be a list or a resource, so a subgraph needs all that makes one, or none."""
    handles = (DT_RESOURCE, DT_VARIANT)
    return [
        node
        for node in units
        if not any(
            d in handles for d in (*(t.dtype for t in node.inputs), *(node.output_dtypes or ()))
        )
    ]


def subgraph_of(model: GraphModel, units: Collection[Node], *, bridges: bool = False) -> Subgraph:
    """These nodes, with their constants and variables. Whatever else they read becomes an input.

    With `bridges`, they read instead the nearest tensor before it that is kept and is like it.
    """
    scope = next(iter(units)).scope
    graph, shapes = scope.graph, Shapes.of(scope.graph)
    kept = reach(units, lambda node: [source for source, _ in node.inputs if _is_source(source)])
    graph_def, inputs = GraphDef(versions=model.graph_def.versions), dict[Tensor, str]()

    def reference(tensor: Tensor) -> str:
        tensor = _bridged(tensor, kept, shapes) if bridges else tensor
        if tensor.node in kept:
            return tensor.name
        if tensor not in inputs:
            name = f"{tensor.node.name}/output_{tensor.port}" if tensor.port else tensor.node.name
            inputs[tensor] = name
            attrs = graph_def.node.add(name=name, op="Placeholder").attr
            attrs["dtype"].type = (tensor.dtype or 0) % REF_OFFSET
            attrs["shape"].shape.CopyFrom(shape_to_proto(shapes[tensor]))
        return inputs[tensor]

    for node in sorted(kept, key=lambda node: node.serial):
        references = list(map(reference, node.inputs))
        proto = graph_def.node.add()
        proto.CopyFrom(node.proto)
        proto.input[:] = [*references, *(f"^{n.name}" for n in node.controls if n in kept)]
        proto.attr.pop("_class", None)
    graph_def.library.function.extend(f.proto for f in graph.reachable_functions(kept).values())
    return Subgraph(replace(model, graph_def=graph_def), {name: t for t, name in inputs.items()})


def _is_source(node: Node) -> bool:
    """A frozen graph reads each constant through an identity."""
    if node.op == "Identity" and len(node.inputs) == 1 and not node.controls:
        return node.inputs[0].node.op == "Const"
    return node.op in _SOURCE_OPS


def _bridged(tensor: Tensor, kept: Collection[Node], shapes: Shapes) -> Tensor:
    pending, seen = [tensor], {tensor}
    for earlier in pending:
        if earlier.node in kept:
            is_alike = (earlier.dtype, shapes[earlier]) == (tensor.dtype, shapes[tensor])
            if earlier == tensor or (is_alike and not _is_source(earlier.node)):
                return earlier
        elif len(seen) < _MAX_BRIDGE:
            pending += (fresh := [t for t in earlier.node.inputs if t not in seen])
            seen.update(fresh)
    return tensor
