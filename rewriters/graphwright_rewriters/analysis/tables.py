"""Lookup tables, whose initializers are no ancestors of the nodes that use them."""

from __future__ import annotations

from collections.abc import Collection

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.analysis.savers import saver_nodes
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.calls import nodes_that_run
from graphwright_rewriters.graph.traits import TABLE_INITIALIZER_OPS


def table_initializers(graph: Graph, nodes: Collection[Node]) -> list[Node]:
    """The top-level nodes that fill the tables which these nodes use, and are not among them."""
    candidates = [n for n in nodes_that_run(graph, *TABLE_INITIALIZER_OPS) if n.scope is graph.main]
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


def table_setup(graph: Graph, nodes: Collection[Node]) -> list[Node]:
    """What callers run first to fill the tables: the initializers, and ops that group them."""
    initializers = table_initializers(graph, nodes)
    fillers = nodes_that_run(graph, *TABLE_INITIALIZER_OPS) if initializers else {}
    groups = (
        waiter for node in initializers for waiter in node.control_users if waiter.op == "NoOp"
    )
    return [*initializers, *(g for g in groups if all(member in fillers for member in g.controls))]
