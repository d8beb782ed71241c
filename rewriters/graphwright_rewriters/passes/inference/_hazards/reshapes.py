"""Reshapes that the loader joins, though an empty tensor then gets another shape."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

from graphwright_rewriters.graph import Node, Use
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.traits import UNARY_OPS
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.passes.inference._reshapes import may_hold_zero_and_wildcard

_MAX_WALK = 16


def unfit_join(reshape: Node, graph: LoadedGraph) -> Iterator[Use]:
    """The loader skips an earlier reshape, also across elementwise ops."""
    earlier = graph.source(reshape.inputs[0])
    for _ in range(_MAX_WALK):
        if earlier.node.op in UNARY_OPS and earlier.node.inputs:
            earlier = graph.source(earlier.node.inputs[0])
    if (
        earlier.node.op == "Reshape"
        and may_hold_zero_and_wildcard(reshape.inputs[1], graph.value, attrgetter("is_well_formed"))
        and not element_count(graph.shape(earlier))
    ):
        yield Use(reshape, 0)
