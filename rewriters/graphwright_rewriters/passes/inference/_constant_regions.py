"""For `fold_constants`: sets of ops that read only constants, and add nothing when all are folded.

A weight that is normalized, or sliced into gates, has several readers. Each would copy it, but it
goes with the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.analysis.incremental import IncrementalAnalysis
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.values import stored_bytes
from graphwright_rewriters.graph.walk import data_sources, reach
from graphwright_rewriters.rewriting import Facts

# A smaller constant, such as an axis, may be shared by layers that have nothing else in common.
_MIN_LINKING_BYTES = 1 << 10
_MAX_WORK_FACTOR = 32
"""How many times the size of its constants all the results on the way may be."""


class ConstantRegions:
    def __init__(self, facts: Facts, can_fold: Callable[[Node], bool], max_growth: int) -> None:
        self._facts, self._max_growth = facts, max_growth
        self._known = _KnownInAdvance(facts, can_fold)
        self._limits: dict[Node, int] = {}

    def limit(self, node: Node) -> int:
        """How large a result the node may give for nothing: 0 if its region would grow."""
        if node not in self._limits:
            region = reach([node], self._neighbours)
            self._limits.update(dict.fromkeys(region, self._limit(region)))
        return self._limits[node]

    def _neighbours(self, node: Node) -> list[Node]:
        if node.op == "Const" and stored_bytes(node) < _MIN_LINKING_BYTES:
            return []
        near = (*data_sources(node), *(user for user, _ in node.uses))
        return list(filter(self._known.at, near))

    def _limit(self, region: dict[Node, None]) -> int:
        before = sum(stored_bytes(node) for node in region if node.op == "Const")
        after = work = 0.0
        for node in region:
            is_named = node in node.scope.pinned or bool(node.control_users)
            for tensor in node.outputs:
                size = stored_bytes(node) if node.op == "Const" else self._bytes(tensor)
                work += size
                if is_named or any(user not in region for user, _ in tensor.uses):
                    after += size
        is_free = after <= before + min(self._max_growth, before // 8)
        return before if is_free and work <= before * _MAX_WORK_FACTOR else 0

    def _bytes(self, tensor: Tensor) -> float:
        count = element_count(self._facts.shape(tensor))
        return math.inf if count is None else count * int(as_dtype(tensor.dtype).size)


class _KnownInAdvance(IncrementalAnalysis[bool]):
    def __init__(self, facts: Facts, can_fold: Callable[[Node], bool]) -> None:
        super().__init__(facts.graph)
        self._facts, self._can_fold = facts, can_fold

    def _sources(self, node: Node) -> Iterable[Node]:
        return data_sources(node) if self._computes(node) else ()

    def _derive(self, node: Node) -> bool:
        if node.op == "Const":
            return self._facts.is_plain(node)
        return self._computes(node) and all(map(self._known.get, data_sources(node)))

    def _computes(self, node: Node) -> bool:
        is_forwarded = node.op == "Identity" and self._facts.is_plain(node)
        return bool(node.inputs) and (is_forwarded or self._can_fold(node))
