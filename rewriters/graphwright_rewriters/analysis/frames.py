"""Which Switch/Merge loop each node runs in."""

from __future__ import annotations

from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.walk import (
    ENTER_OPS,
    EXIT_OPS,
    forward_predecessors,
    topological_order,
)


def loop_depths(scope: Scope) -> dict[Node, int]:
    """For each node whose outputs live inside a Switch/Merge loop, how many loops deep."""
    depths: dict[Node, int] = {}
    if not any(scope.with_op(*ENTER_OPS)):
        return depths
    for node in topological_order(scope):
        depth = max((depths.get(source, 0) for source in forward_predecessors(node)), default=0)
        depth += (node.op in ENTER_OPS) - (node.op in EXIT_OPS)
        if depth > 0:
            depths[node] = depth
    return depths
