"""The set-up of a served graph: its restored variables, its tables and its assets."""

from __future__ import annotations

from graphwright_rewriters.analysis.effects import Resource, resource_made_by
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.formats.state.checkpoint import RestoredState, read_checkpoint
from graphwright_rewriters.formats.state.embed import embed_assets, embed_tables
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.traits import VARIABLE_OPS, Effect, effect_of
from graphwright_rewriters.graph.walk import ancestors


def prepare_to_serve(
    graph: Graph, model: Bundle, *, as_one_graph: bool
) -> tuple[RestoredState, list[Node]]:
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
    setup = _without_idle_initializers(graph, setup)
    if restored.tables:
        # Not such a table as the counts that a Keras lookup keeps for `adapt`.
        used, tables = _resources_in_use(graph, setup), map(graph.main.get, restored.tables)
        names = [table.name for table in tables if table and resource_made_by(table) in used]
        setup += embed_tables(graph, {name: restored.tables[name] for name in names})
    graph.main.pinned.update(dict.fromkeys(setup))
    return restored, setup


def _without_idle_initializers(graph: Graph, setup: list[Node]) -> list[Node]:
    """Not those of local variables that only training uses, such as the totals of `tf.metrics`."""
    idle = {
        step: resource_made_by(step.inputs[0].node)
        for step in setup
        if step.op in ("Assign", "AssignVariableOp")
        and step.is_well_formed
        and step.inputs[0].node.op in VARIABLE_OPS
    }
    while idle:
        used = _resources_in_use(graph, [step for step in setup if step not in idle])
        if used.isdisjoint(idle.values()):
            break
        idle = {step: variable for step, variable in idle.items() if variable not in used}
    return [step for step in setup if step not in idle]


def _resources_in_use(graph: Graph, setup: list[Node]) -> set[Resource]:
    nodes = graph.with_bodies(ancestors([*(tensor.node for tensor in graph.outputs), *setup]))
    return {resource_made_by(node) for node in nodes if effect_of(node.op) == Effect.MAKER}
