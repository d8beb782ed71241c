"""Seeded draws whose stream the loader would start again."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.graph import Use
from graphwright_rewriters.passes.inference._hazards.hazard import hazard
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.rewriting import Match
from graphwright_rewriters.rewriting.patterns import op


@hazard("seeded calls", op("StatefulPartitionedCall", ...))
def split_stream(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """The loader copies a function for each set of constant arguments, and its streams with it."""
    if graph.draws_from_seed(call := match.root):
        uses = (Use(call, slot) for slot in range(len(call.inputs)))
        yield from (use for use in uses if graph.is_constant(use.tensor) and graph.varies(use))
