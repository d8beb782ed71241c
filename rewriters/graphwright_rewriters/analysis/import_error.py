"""Why TensorFlow would not take a graph. It costs an import, so ask only after a failure."""

from __future__ import annotations

from graphwright_rewriters.graph import Graph
from graphwright_rewriters.isolation.sanitize import SanitizedGraph, forbidden_nodes
from graphwright_rewriters.isolation.session import Imported, RunError


def import_error(graph: Graph) -> str | None:
    forbidden = forbidden_nodes(graph)
    for scope in graph.scopes():
        nodes = (node for node in scope.nodes() if node.op != "_Retval")
        try:
            Imported(SanitizedGraph(graph, nodes, forbidden, {}).graph_def)
        except RunError as error:
            return f"in the function {scope.name!r}, {error}" if scope.name else str(error)
    return None
