"""Seeded draws whose stream the loader would start again."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.graph import Node, Use
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph


def split_stream(call: Node, graph: LoadedGraph) -> Iterator[Use]:
    """The loader copies a function for each set of constant arguments, and its streams with it."""
    if graph.draws_from_seed(call):
        uses = (Use(call, slot) for slot in range(len(call.inputs)))
        yield from (use for use in uses if graph.is_constant(use.tensor) and graph.varies(use))
