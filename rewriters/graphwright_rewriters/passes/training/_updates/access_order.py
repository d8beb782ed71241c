"""The order in which one scope reads and writes its variables."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection

from graphwright_rewriters.analysis.effects import ANY, EffectAnalysis, Resource, resource_made_by
from graphwright_rewriters.analysis.happens_before import HappensBefore
from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.walk import reach, topological_order

# A handle that comes in any other way may be in a Switch/Merge branch or loop.
_HANDLE_OPS = ("Placeholder", "_Arg", "VarHandleOp")


def variable_of(access: Node) -> Resource | None:
    handle = access.inputs[0].node
    return resource_made_by(handle) if handle.op in _HANDLE_OPS else None


class AccessOrder:
    """Dependence analysis of a scope's variables, as it stands now. It does not follow edits."""

    def __init__(self, scope: Scope, effects: EffectAnalysis) -> None:
        self._writers: defaultdict[Resource, list[Node]] = defaultdict(list)
        self._unknown: list[Node] = []
        self._effects = effects
        for node in topological_order(scope):
            found = effects.of(node)
            taken = map(effects.resources, node.inputs) if found.unknown else ()
            for resource in found.writes.union(*taken):
                self._writers[resource].append(node)
            if found.unknown:
                self._unknown.append(node)
        reads = scope.with_op("ReadVariableOp") if self._unknown else ()
        self._order = HappensBefore(
            scope, itertools.chain(*self._writers.values(), self._unknown, reads)
        )

    def last_write(self, access: Node) -> Node | None:
        """The latest write of its variable that comes before a read or a write."""
        earlier = (w for w in reversed(self._writes(access)) if w is not access)
        return next((write for write in earlier if self._order.reaches(write, access)), None)

    def is_current(self, read: Node, write: Node) -> bool:
        """Whether a read gives the value that a later write of the same variable replaces."""
        reaches = self._order.reaches
        return (
            variable_of(read) == variable_of(write)
            and self.last_write(read) is self.last_write(write)
            and not any(reaches(read, node) and reaches(node, write) for node in self._unknown)
        )

    def is_orderly(self, write: Node) -> bool:
        """Whether every other write that may be of its variable comes before or after it."""
        others = (*self._writes(write), *self._writers[ANY])
        return all(self._order.is_ordered(write, other) for other in others)

    def can_join(self, writes: Collection[Node], needed: Collection[Node]) -> bool:
        """Whether all the writes can be put off to the last of them, where `needed` has run.

        No other write may have to move with them, so any number of such joins make no cycle.
        """
        last = max(write.rank for write in writes)
        moved = reach(writes, lambda node: (n for n in node.successors() if n.rank <= last))
        return not any(
            node in needed or (found := self._effects.of(node)).writes or found.unknown
            for node in moved
            if node not in writes
        )

    def _writes(self, access: Node) -> list[Node]:
        return self._writers[variable_of(access)]
