"""Questions that are answered through function calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.walk import reach


def with_callers(graph: Graph, nodes: Iterable[Node]) -> dict[Node, None]:
    """These nodes, and every node that calls a function that holds one, at any depth."""
    found = list(nodes)
    callers: defaultdict[str, list[Node]] = defaultdict(list)
    if any(node.scope is not graph.main for node in found):
        for scope in graph.all_scopes():
            for node in scope:
                for name in node.called_functions():
                    callers[name].append(node)
    return reach(found, lambda node: callers.pop(node.scope.name, ()))


def nodes_that_run(graph: Graph, *ops: str) -> dict[Node, None]:
    """The nodes that have one of these ops, or call a function that runs one."""
    return with_callers(graph, graph.with_op(*ops))
