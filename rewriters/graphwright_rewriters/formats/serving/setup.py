"""Giving a graph the state that its model's loader would give it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TypeVar

from graphwright_rewriters.analysis.effects import resource_made_by
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.formats.state.checkpoint import Restored, read_checkpoint
from graphwright_rewriters.formats.state.embed import embed_assets, embed_tables
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.traits import Effect, effect_of
from graphwright_rewriters.graph.walk import ancestors

_T = TypeVar("_T")


def prepare_to_serve(
    graph: Graph, model: Bundle, *, as_one_graph: bool
) -> tuple[Restored, list[Node]]:
    """Load the variables, and pin the ops that set the model up. Returns both."""
    restored = read_checkpoint(graph, model)
    graph.variables = restored.variables
    if as_one_graph:
        embed_assets(graph, references.assets(model.meta), model.other_files)
    else:
        named = references.assets(model.meta)
        graph.fed_by_loader = [tensor for name in named if (tensor := graph.main.find_tensor(name))]
    found = (graph.main.find_tensor(name) for name in references.setup_ops(model.meta))
    setup = [tensor.node for tensor in found if tensor and tensor.node.predecessors()]
    setup += embed_tables(graph, _in_use(restored.tables, graph, setup))
    graph.main.pinned.update(dict.fromkeys(setup))
    return restored, setup


def _in_use(tables: Mapping[str, _T], graph: Graph, setup: list[Node]) -> dict[str, _T]:
    """Not such a table as the counts that a Keras lookup keeps for `adapt`."""
    needed = ancestors([*(tensor.node for tensor in graph.outputs), *setup])
    nodes = itertools.chain(needed, *graph.reachable_functions(needed).values())
    used = {resource_made_by(node) for node in nodes if effect_of(node.op) == Effect.MAKER}
    found = {name: graph.main.get(name) for name in tables}
    return {name: tables[name] for name, n in found.items() if n and resource_made_by(n) in used}
