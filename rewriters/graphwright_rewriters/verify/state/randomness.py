"""Seeding the random ops of two graphs alike.

Each op gets a seed of its own. With one seed for all, merging two draws would go unnoticed.
"""

from __future__ import annotations

from collections import defaultdict

from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.calls import nodes_that_run
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.traits import ENTER_OPS, WHILE_OPS, Effect, effect_of


def seed_alike(first: Graph, second: Graph, seed: int) -> list[str]:
    """Seed each unseeded op like its counterpart. Returns any doubt about which that is."""
    for graph in (first, second):
        _draw_in_order(graph)
    old, new = _unseeded(first), _unseeded(second)
    numbers = {node: number for number, node in enumerate(old, start=1)}
    by_label = {node.label: node for node in old}
    counterparts = {node: by_label[node.label] for node in new if node.label in by_label}
    # Inlining and renaming change names, which leaves the end of the name and then the order.
    taken = set(counterparts.values())
    spare: defaultdict[str, list[Node]] = defaultdict(list)
    for node in old:
        if node not in taken:
            spare[node.op].append(node)
    guessed = False
    # A SavedModel's signatures may each have a function with a copy of one draw.
    copied = {(node.op, node.name): twin for node, twin in counterparts.items()}
    for node in (node for node in new if node not in counterparts):
        candidates = spare[node.op]
        alike = [other for other in candidates if other.name == node.name] or [
            other for other in candidates if node.name.endswith(f"/{other.name}")
        ]
        if not alike and (node.op, node.name) in copied:
            counterparts[node] = copied[node.op, node.name]
        elif candidates:
            guessed |= len(alike or candidates) > 1
            counterparts[node] = copied[node.op, node.name] = (alike or candidates)[0]
            candidates.remove(counterparts[node])
    for number, node in enumerate(new, start=len(old) + 1):
        numbers[node] = numbers[counterparts[node]] if node in counterparts else number
    for node, number in numbers.items():
        node.proto.attr["seed"].i, node.proto.attr["seed2"].i = seed + 1, number
        if "deterministic" in node.attr_names:  # Fractional pooling takes no seed without it.
            node.proto.attr["deterministic"].b = True
    if guessed or len(counterparts) < len(new):
        return [
            "the models' random ops cannot be matched by name, so they were not seeded alike. "
            "If an input turns them off, hold it with `check.hold`. Otherwise give each op a seed."
        ]
    return []


def with_seeds_of(graph: Graph, model: GraphModel) -> GraphModel:
    """The model that a graph was loaded from, with the seeds that the graph has been given."""
    ops = _random_ops(graph)
    if not (seeded := {node.label: node.proto.attr for node in graph.with_op(*ops)}):
        return model
    model = model.copy()
    with load_graph(model.graph_def, model.weights) as copy:
        _draw_in_order(copy)
        for node in copy.with_op(*ops):
            for name in {"seed", "seed2", "deterministic"}.intersection(seeded.get(node.label, ())):
                node.proto.attr[name].CopyFrom(seeded[node.label][name])
    return model


def _random_ops(graph: Graph) -> list[str]:
    return [op for op in graph.ops() if effect_of(op) == Effect.RANDOM]


def _draw_in_order(graph: Graph) -> None:
    """Iterations that overlap take an op's draws in any order, whatever its seed."""
    drawing = nodes_that_run(graph, *_random_ops(graph))
    entries = (n for scope in {n.scope for n in drawing} for n in scope.with_op(*ENTER_OPS))
    for node in (*entries, *(node for node in drawing if node.op in WHILE_OPS)):
        node.proto.attr["parallel_iterations"].i = 1


def _unseeded(graph: Graph) -> list[Node]:
    return [
        node
        for scope in graph.all_scopes()
        for node in scope
        if effect_of(node.op) == Effect.RANDOM and not node.attr("seed") and not node.attr("seed2")
    ]
