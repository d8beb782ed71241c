"""The shapes that TensorFlow holds a feed to, where it replaces a tensor inside the graph.

A caller may feed any value that fits them, also where we know more of what the graph would compute.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from graphwright_rewriters.analysis.shapes.tf_inference import MAX_CONSTANT_ELEMENTS
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.values import constant_of
from graphwright_rewriters.graph.walk import data_sources, reach
from graphwright_rewriters.isolation.sanitize import SanitizedGraph, forbidden_nodes
from graphwright_rewriters.isolation.session import Imported, RunError


def accepted_shapes(graph: Graph, fed: Collection[Node]) -> dict[Node, Sequence[Shape | None]]:
    """For each output of the nodes that TensorFlow may be shown, unless it rejects the graph."""
    forbidden = forbidden_nodes(graph)

    def is_shown(node: Node) -> bool:
        is_weight = node.op == "Const" and (constant_of(node).elements or 0) > MAX_CONSTANT_ELEMENTS
        return node not in forbidden and not is_weight

    fed = list(filter(is_shown, fed))
    shown = reach(fed, lambda node: filter(is_shown, data_sources(node)))
    stand_ins = {t: _stated(t) for node in shown for t in node.inputs if t.node not in shown}
    sanitized = SanitizedGraph(graph, shown, forbidden, stand_ins, as_deployed=True)
    try:
        imported = Imported(sanitized.graph_def)
    except RunError:
        return {}
    return {
        node: [imported.shape((sanitized.protos[node].name, port)) for _, port in node.outputs]
        for node in fed
    }


def loosened(shape: Shape | None, accepted: Shape | None) -> Shape | None:
    """What holds of a tensor whether it is computed or fed."""
    if shape is None or accepted is None or len(shape) != len(accepted):
        return None
    return tuple(a if a == b else None for a, b in zip(shape, accepted, strict=True))


def _stated(tensor: Tensor) -> Shape | None:
    node, port = tensor
    if node.op == "Const":
        return constant_of(node).shape
    recorded = tensors.recorded_shapes(node.proto)
    return recorded[port] if port < len(recorded) else None
