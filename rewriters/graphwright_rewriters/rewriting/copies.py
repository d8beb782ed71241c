"""The growth budget: how much copies of shared weights may add to a model, over a pipeline."""

from __future__ import annotations

from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.traits import VARIABLE_OPS
from graphwright_rewriters.graph.values import stored_bytes

NODE_BYTES = 128
"""About what a node takes in a file, so a copy this small in the place of one adds nothing."""

_GROWTH_SHARE = 1 / 8
_MIN_GROWTH_BYTES, _MAX_GROWTH_BYTES = 8 << 10, 512 << 10


class CopyBudget:
    """For one run of a pass. The next measures the graph anew, so what merging frees counts."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._size: int | None = None

    def take(self, size: int) -> bool:
        """Whether there is room for a copy of this many bytes. If so, it is counted."""
        if size <= NODE_BYTES:
            return True
        graph = self._graph
        if self._size is None:
            self._size = _size_of(graph)
        if graph.max_bytes is None:
            share = int(self._size * _GROWTH_SHARE)
            graph.max_bytes = self._size + min(max(share, _MIN_GROWTH_BYTES), _MAX_GROWTH_BYTES)
        fits = self._size + size <= graph.max_bytes
        self._size += size * fits
        return fits


def _size_of(graph: Graph) -> int:
    """With the values of its variables, so that freezing them changes nothing."""
    constants = (node for node in graph.with_op("Const") if "value" in node.proto.attr)
    values = (graph.variables.get(node.name) for node in graph.main.with_op(*VARIABLE_OPS))
    weights = sum(map(stored_bytes, constants)) + sum(v.nbytes for v in values if v is not None)
    return weights + graph.node_count * NODE_BYTES // 2
