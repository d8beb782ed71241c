"""Incremental dataflow analysis: facts that are found on demand, and follow a graph's edits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from operator import attrgetter
from typing import Generic, Self, TypeVar

from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.traits import NEXT_ITERATION_OPS

_Fact = TypeVar("_Fact")
_RANK = attrgetter("rank")


class IncrementalAnalysis(ABC, Generic[_Fact]):
    """A fact about each node, which follows from the node and from the facts of its sources.

    An edited node's fact is found again. Only if it differs are those downstream forgotten.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Node, _Fact] = {}
        self._edits = graph.edits
        self._edits_seen = len(graph.edits)

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """The one that the graph keeps."""
        if cls not in graph.analyses:
            graph.analyses[cls] = cls(graph)
        found: Self = graph.analyses[cls]
        return found

    @abstractmethod
    def _sources(self, node: Node) -> Iterable[Node]:
        """The predecessors that the node's fact rests on. A loop's back edge is never one."""

    @abstractmethod
    def _derive(self, node: Node) -> _Fact:
        """The node's fact. Those of its sources are in `_known`."""

    def at(self, node: Node) -> _Fact:
        if self._edits_seen != len(self._edits):
            self.catch_up()
        known = self._known
        return known[node] if node in known else self._find(node)

    def catch_up(self) -> None:
        known = self._known
        edited = [node for node in self._edits[self._edits_seen :] if node in known]
        self._edits_seen = len(self._edits)
        self._revise(sorted(dict.fromkeys(edited), key=_RANK))

    def _revise(self, nodes: Iterable[Node]) -> None:
        known = self._known
        for node in nodes:
            if node in known:
                old = known.pop(node)
                if node.is_live and self._find(node) != old:
                    self._forget_after(node)

    def _forget_after(self, changed: Node) -> None:
        known, pending = self._known, [changed]
        for node in pending:
            for user in () if node.op in NEXT_ITERATION_OPS else node.successors():
                if user in known:
                    del known[user]
                    pending.append(user)
        self._graph.touched += pending

    def _find(self, root: Node) -> _Fact:
        known, sources_of, derive = self._known, self._sources, self._derive
        path, most = [(root, iter(sources_of(root)))], len(root.scope.names())
        while path:
            node, sources = path[-1]
            for source in sources:
                if source not in known:
                    assert len(path) <= most, f"{source!r} is on a cycle"
                    path.append((source, iter(sources_of(source))))
                    break
            else:
                known[node] = derive(node)
                path.pop()
        return known[root]
