"""The shapes of the variables that a traced function is handed."""

from __future__ import annotations

from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.calls import Call, callees_first
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.tensors import Shape, shape_from_proto


def captured_shapes(graph: Graph) -> dict[Node, Shape]:
    """By each placeholder that declares one, and each argument that only such a one is given."""
    found: dict[Node, Shape] = {}
    for node in graph.main.with_op("Placeholder"):
        declared = [shape_from_proto(shape) for shape in node.attr("_handle_shapes", [])]
        if len(declared) == 1 and declared[0] is not None:
            found[node] = declared[0]
    if not found:
        return found
    sites = call_sites(graph)
    for function in reversed(callees_first(graph)):
        for index, argument in enumerate(function.arguments):
            sources = (_sole_source(call, index) for _, call in sites[function])
            shapes = {found.get(source) if source else None for source in sources}
            if len(shapes) == 1 and (shape := shapes.pop()) is not None:
                found[argument] = shape
    return found


def _sole_source(call: Call, index: int) -> Node | None:
    """What an argument is, unless a loop's body may give it another for the next round."""
    for body in call.returning if call.is_loop else ():
        if body.results.inputs[index : index + 1] != list(map(Tensor, body.arguments[index:][:1])):
            return None
    return call.arguments[index].node if index < len(call.arguments) else None
