"""Reshapes that the loader joins, though an empty tensor then gets another shape."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.graph import Tensor, Use
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.traits import UNARY_OPS
from graphwright_rewriters.passes.inference._hazards.hazard import hazard
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.passes.inference._reshapes import may_hold_zero_and_wildcard
from graphwright_rewriters.rewriting import Match
from graphwright_rewriters.rewriting.patterns import edge, op, repeated

_EARLIER = repeated(op(UNARY_OPS, op("Reshape", ..., name="earlier")), at_most=16)


@hazard("reshapes", op("Reshape", edge("edge", _EARLIER), "sizes"))
def unfit_join(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """The loader skips an earlier reshape, also across elementwise ops."""
    is_open = may_hold_zero_and_wildcard(match.root.inputs[1], graph)
    if is_open and not element_count(graph.shape(Tensor(match.earlier))):
        yield match.edge
