"""Which nodes run inside a Switch/Merge loop or branch."""

from __future__ import annotations

from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.walk import (
    ENTER_OPS,
    EXIT_OPS,
    MERGE_OPS,
    SWITCH_OPS,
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


def conditional_nodes(scope: Scope) -> set[Node]:
    """The nodes that may not run."""
    return set(branch_depths(scope))


def branch_depths(scope: Scope) -> dict[Node, int]:
    """For each node behind a `Switch` that no `Merge` or `Exit` has closed, behind how many."""
    depths: dict[Node, int] = {}
    if not any(scope.with_op(*SWITCH_OPS)):
        return depths
    for node in topological_order(scope):
        sources = forward_predecessors(node)
        depth = max((depths.get(source, 0) for source in sources), default=0)
        joins_branches = node.op in MERGE_OPS and len(sources) > 1
        depth += (node.op in SWITCH_OPS) - (joins_branches or node.op in EXIT_OPS)
        if depth > 0:
            depths[node] = depth
    return depths
