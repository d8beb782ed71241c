"""A pass's worklist: the nodes yet to be visited. After its first run, those near other edits."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Hashable, Iterable, Iterator

from graphwright_rewriters.analysis.incremental import IncrementalAnalysis
from graphwright_rewriters.graph import Graph, Node, Scope
from graphwright_rewriters.graph.ir import UNRANKED
from graphwright_rewriters.graph.traits import IN_PLACE_OPS, REFERENCE_VARIABLE_OPS
from graphwright_rewriters.graph.walk import in_order
from graphwright_rewriters.rewriting.facts import CONSTANT_OR_FORWARDING
from graphwright_rewriters.support.limits import MAX_REPEATS

# A pass's look at one node costs about as much as this many steps along edges.
_STEPS_A_LOOK = 4


class Worklist:
    """For nodes with one of some ops, whose rewriting rests on up to `depth` nodes before them."""

    def __init__(
        self,
        graph: Graph,
        ops: Collection[str] | None,
        depth: int,
        *,
        takes_controlled: bool = False,
    ) -> None:
        self.declined: dict[Node, dict[Node, str]] = {}
        """What was declined, and why, at the last look at each node."""
        self.visited: Node | None = None
        self.is_settled = False
        self._graph, self._ops, self._depth = graph, ops, depth
        self._takes_controlled = takes_controlled
        self._due: dict[Node, None] = {}
        self._queued: set[Node] = set()
        self._heap: list[tuple[float, int, Node]] = []
        self._setting: Hashable = None
        self._scopes: Collection[Scope] = ()
        self._edits_seen = self._touched_seen = 0

    def has_work(self) -> bool:
        self._collect()
        return bool(self._due or self._may_have_room())

    def visit(self, scopes: Collection[Scope]) -> Iterator[Node]:
        """Each due node after those before it, in rounds, until an edit makes no more due."""
        if set(scopes).difference(self._scopes):
            self._setting = None
        self._scopes = set(scopes)
        self._due.update(dict.fromkeys(self._may_have_room()))
        for _ in range(MAX_REPEATS):
            self._collect()
            due, self._due = self._due, {}
            self.is_settled = not due
            if self.is_settled:
                return
            yield from self._round(in_order([node for node in due if node.is_live]))

    def push(self, node: Node) -> None:
        """Add a node to the present round, if it has not been in it."""
        if node not in self._queued:
            self._queued.add(node)
            heapq.heappush(self._heap, (node.rank, len(self._queued), node))

    def _round(self, nodes: list[Node]) -> Iterator[Node]:
        """What follows an edit joins the round, so that a whole chain folds in one."""
        edits, expanded, declined = self._graph.edits, set[Node](), self.declined
        is_everything = len(nodes) == self._candidate_count() and not self._takes_controlled
        self._queued, heap, ops = set(nodes), self._heap, self._ops
        nodes.reverse()
        while nodes or heap:
            is_pushed = heap and (not nodes or heap[0][0] < nodes[-1].rank)
            node = heapq.heappop(heap)[2] if is_pushed else nodes.pop()
            if declined:
                declined.pop(node, None)
            if not node.is_live or not (ops is None or node.op in ops or self._wants(node)):
                continue
            self.visited, start = node, len(edits)
            yield node
            if not is_everything and len(edits) > start:
                for later in self._near(edits[start:], expanded):
                    if node.rank < later.rank < UNRANKED:
                        self.push(later)
        self._queued, self.visited = set(), None

    def _collect(self) -> None:
        graph = self._graph
        if self._setting and (self._edits_seen, self._touched_seen) == _lengths(graph):
            return
        for derived in list(graph.analyses.values()):
            if isinstance(derived, IncrementalAnalysis):
                derived.catch_up()
        edited, touched = graph.edits[self._edits_seen :], graph.touched[self._touched_seen :]
        self._edits_seen, self._touched_seen = _lengths(graph)
        if self._setting != (setting := _setting_of(graph)):
            self._setting = setting
            self._due = dict.fromkeys(self._candidates())
        elif (edited or touched) and self._candidate_count():
            changed = [node for node in dict.fromkeys(edited + touched) if node.is_live]
            # Finding what is near many edits costs more than looking at every candidate.
            is_few = len(changed) <= _STEPS_A_LOOK * self._candidate_count() or not self._depth
            self._due.update(
                dict.fromkeys(self._near(changed, set()) if is_few else self._candidates())
            )

    def _near(self, changed: Iterable[Node], expanded: set[Node]) -> list[Node]:
        """The candidates among these nodes and their users, to the depth that the pass reads."""
        level = [node for node in changed if node.is_live]
        found = dict.fromkeys(level)
        for _ in range(self._depth):
            following: list[Node] = []
            for node in level:
                if node not in expanded:
                    expanded.add(node)
                    for user, _ in node.uses:
                        found[user] = None
                        (level if user.op in CONSTANT_OR_FORWARDING else following).append(user)
            level = following
        return list(filter(self._wants, found))

    def _wants(self, node: Node) -> bool:
        has_op = self._ops is None or node.op in self._ops
        return (
            bool(has_op or (self._takes_controlled and node.controls))
            and node.scope in self._scopes
        )

    def _candidates(self) -> Iterator[Node]:
        for scope in self._graph.all_scopes():
            if scope in self._scopes:
                yield from scope.nodes() if self._ops is None else scope.with_op(*self._ops)
                yield from scope.controlled if self._takes_controlled else ()

    def _candidate_count(self) -> int:
        return sum(scope.count(self._ops) for scope in self._scopes)

    def _may_have_room(self) -> list[Node]:
        """Any edit may free room for a copy of a weight, so what was declined is tried again."""
        is_limited = self._graph.max_bytes is not None
        return [node for node in self.declined if node.is_live] if is_limited else []


def _lengths(graph: Graph) -> tuple[int, int]:
    return len(graph.edits), len(graph.touched)


def _setting_of(graph: Graph) -> Hashable:
    """What bears on nodes at any distance."""
    aliasing = sum(s.count(REFERENCE_VARIABLE_OPS | IN_PLACE_OPS) for s in graph.all_scopes())
    return tuple(graph.inputs), len(graph.main.pinned), aliasing
