"""Giving a graph the state that its model's loader would give it."""

from __future__ import annotations

from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.models.bundle import Bundle
from graphwright_rewriters.models.interface import references
from graphwright_rewriters.models.state.checkpoint import Restored, read_checkpoint
from graphwright_rewriters.models.state.embedding import embed_assets, embed_tables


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
    setup += embed_tables(graph, restored.tables)
    graph.main.pinned.update(dict.fromkeys(setup))
    return restored, setup
