"""Lookup tables, whose initializers are no ancestors of the nodes that use them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.analysis.savers import saver_nodes
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.calls import nodes_that_run
from graphwright_rewriters.graph.walk import reach

_INITIALIZER_OPS = (
    *("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2"),
    *("InitializeTableFromTextFile", "InitializeTableFromTextFileV2", "InitializeTableFromDataset"),
)


def table_initializers(graph: Graph, nodes: Collection[Node]) -> list[Node]:
    """The top-level nodes that fill the tables which these nodes use, and are not among them."""
    candidates = [n for n in nodes_that_run(graph, *_INITIALIZER_OPS) if n.scope is graph.main]
    if not candidates:
        return []
    effects = EffectAnalysis(graph)
    in_use = {found for node in nodes for t in node.inputs for found in effects.resources(t)}
    restoring = saver_nodes(graph)
    return [
        node
        for node in candidates
        if node not in restoring
        and node not in nodes
        and any(effects.resources(tensor) & in_use for tensor in node.inputs)
    ]


def with_table_setup(graph: Graph, roots: Iterable[Node]) -> dict[Node, None]:
    """What the roots need, and what callers run first to fill the tables among that."""
    needed = reach(roots, Node.predecessors)
    setup = table_initializers(graph, needed)
    groups = [
        group
        for node in setup
        for group in node.waiters
        if group.op == "NoOp" and all(member.op in _INITIALIZER_OPS for member in group.controls)
    ]
    return reach([*needed, *setup, *groups], Node.predecessors) if setup else needed
