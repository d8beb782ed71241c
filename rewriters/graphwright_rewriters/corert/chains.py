"""Effect ordering: the chains that each op must wait for, and no more than those."""

from __future__ import annotations

from collections import defaultdict

from graphwright_rewriters.analysis.effects import ANY, EffectAnalysis, Effects, Resource
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.walk import reach

# These become no op that can take a chain, so what they wait for falls to their users.
_UNCHAINED_OPS = ("Const", "NoOp")


class Chains:
    """Orders the nodes of one scope, which are given in the order that settles conflicts."""

    def __init__(self, nodes: list[Node], effects: EffectAnalysis) -> None:
        self.waits: dict[Node, list[Node]] = {}
        """For each node that takes and gives a chain, the nodes whose chains it takes."""
        self.effect_count = 0
        self._place: dict[Node, int] = {}
        self._earlier: dict[Node, int] = {}
        self._depth: dict[Node, int] = {}
        self._behind: dict[Node, list[Node]] = {}
        self._barrier: list[Node] = []
        self._since_barrier: list[Node] = []
        self._writer: dict[Resource, Node] = {}
        self._readers: defaultdict[Resource, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.op not in _UNCHAINED_OPS:
                self._visit(node, effects.of(node))

    @property
    def longest(self) -> int:
        """The most effects that have to run one after another."""
        return max(self._depth.values(), default=0)

    def last(self) -> list[Node]:
        """The nodes whose chains nothing takes."""
        taken = {source for sources in self.waits.values() for source in sources}
        return [node for node in self.waits if node not in taken]

    def _visit(self, node: Node, effects: Effects) -> None:
        guarded = [source for source, _ in node.inputs if source.op == "Const" and source.controls]
        waits = [e for source in (*node.controls, *guarded) for e in self._chained_behind(source)]
        if not waits and not effects:
            return
        waits += self._conflicts(node, effects) if effects else ()
        implied = 0
        for source in waits:
            implied |= self._earlier[source]
        direct = [
            source for source in dict.fromkeys(waits) if not implied >> self._place[source] & 1
        ]
        for source in direct:
            implied |= 1 << self._place[source]
        self.waits[node] = direct
        self._place[node], self._earlier[node] = len(self._place), implied
        self._depth[node] = max(map(self._depth.__getitem__, direct), default=0) + bool(effects)
        self.effect_count += bool(effects)

    def _chained_behind(self, source: Node) -> list[Node]:
        """The nearest nodes with a chain, at or before this one."""
        if source not in self._behind:
            found = reach([source], lambda node: () if node in self.waits else node.predecessors())
            self._behind[source] = [node for node in found if node in self.waits]
        return self._behind[source]

    def _conflicts(self, node: Node, effects: Effects) -> list[Node]:
        if effects.unknown or ANY in effects.reads | effects.writes:
            conflicts = self._barrier + self._since_barrier
            self._barrier, self._since_barrier = [node], []
            return conflicts
        conflicts = [self._writer[r] for r in effects.reads | effects.writes if r in self._writer]
        for resource in effects.reads - effects.writes:
            self._readers[resource].append(node)
        for resource in effects.writes:
            conflicts += self._readers.pop(resource, ())
            self._writer[resource] = node
        self._since_barrier.append(node)
        # Resources come in the order of a set, which must not show in the result.
        return self._barrier + sorted(conflicts, key=self._place.__getitem__)
