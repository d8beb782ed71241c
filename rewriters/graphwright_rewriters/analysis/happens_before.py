"""The happens-before relation: which nodes a graph runs before which."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.walk import forward_predecessors, topological_order


class HappensBefore:
    """Whether one of some chosen nodes comes before any other, as the scope stands now."""

    def __init__(self, scope: Scope, chosen: Iterable[Node]) -> None:
        self.nodes = topological_order(scope)
        self._bits = {node: 1 << place for place, node in enumerate(dict.fromkeys(chosen))}
        self._upto: dict[Node, int] = {}
        for node in self.nodes:
            mask = self._bits.get(node, 0)
            for source in forward_predecessors(node):
                # Most nodes share their predecessor's mask, and so its memory.
                mask = mask | self._upto[source] if mask else self._upto[source]
            self._upto[node] = mask

    def reaches(self, chosen: Node, other: Node) -> bool:
        """Whether `other` is `chosen`, or cannot run until that has."""
        return bool(self._upto[other] & self._bits[chosen])

    def is_ordered(self, first: Node, second: Node) -> bool:
        return self.reaches(first, second) or self.reaches(second, first)
