"""What a hazard is, and the pattern that sees through the scales which a loader folds away."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from graphwright_rewriters.graph import Tensor, Use
from graphwright_rewriters.graph.traits import SCALE_OPS
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.rewriting import GraphView, Match, Pattern
from graphwright_rewriters.rewriting.matcher import Bindings, Edge, Found
from graphwright_rewriters.rewriting.patterns import as_pattern

_Edges: TypeAlias = Callable[[Match, LoadedGraph], Iterable[Use]]


class Hazard(NamedTuple):
    """A pattern that one of TensorFlow's optimizers may rewrite wrongly."""

    subject: str
    """What the report says is guarded."""
    pattern: Pattern
    edges: _Edges = lambda match, graph: [match.edge]
    """Those to guard in a match. There are none if it is harmless."""


def hazard(subject: str, pattern: Pattern) -> Callable[[_Edges], Hazard]:
    return lambda edges: Hazard(subject, pattern, edges)


class Scaled(Pattern):
    """A pattern, multiplied or divided by any number of constants. The name is for those."""

    def __init__(self, inner: Pattern | str, name: str = "") -> None:
        self._inner, self._name = as_pattern(inner), name
        self._summarize(name, [self._inner])
        self.ops = self._inner.ops and self._inner.ops | SCALE_OPS

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        assert isinstance(view, LoadedGraph)
        tensor, factors = view.unscaled(tensor)
        return self._inner.match_input(tensor, use, bound | {self._name: factors}, view)
