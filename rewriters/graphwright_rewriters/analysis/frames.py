"""Which nodes run inside a Switch/Merge loop or branch."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright_rewriters.analysis.incremental import IncrementalAnalysis
from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.traits import ENTER_OPS, EXIT_OPS, MERGE_OPS, SWITCH_OPS
from graphwright_rewriters.graph.walk import forward_predecessors, reach


class _Depths(IncrementalAnalysis[int]):
    _opening_ops: frozenset[str]

    def __getitem__(self, node: Node) -> int:
        return self.at(node) if node.scope.has_op(*self._opening_ops) else 0

    @classmethod
    def inside(cls, scope: Scope) -> set[Node]:
        """The nodes whose depth is above 0."""
        has_any = scope.has_op(*cls._opening_ops)
        return set(filter(cls.of(scope.graph).at, scope.nodes())) if has_any else set()

    def _sources(self, node: Node) -> Iterable[Node]:
        return forward_predecessors(node)

    def _derive(self, node: Node) -> int:
        sources = forward_predecessors(node)
        depth = max([self._known[source] for source in sources], default=0)
        return max(depth + (node.op in self._opening_ops) - self._closes(node, len(sources)), 0)

    def _closes(self, node: Node, source_count: int) -> bool:
        return node.op in EXIT_OPS


class LoopDepths(_Depths):
    """In how many Switch/Merge loops a node's outputs live."""

    _opening_ops = ENTER_OPS

    def entries(self, node: Node) -> list[Node]:
        """An `Enter` of each loop that the node is in, from the outermost on."""
        found, depth = [], self[node]
        while depth:
            if node.op in ENTER_OPS and self[node] == depth:
                found.append(node)
                depth -= 1
            node = max(forward_predecessors(node), key=self.at)
        return found[::-1]


class BranchDepths(_Depths):
    """Behind how many switches a node is that no `Merge` or `Exit` has closed. It may not run."""

    _opening_ops = SWITCH_OPS

    def _closes(self, node: Node, source_count: int) -> bool:
        return node.op in EXIT_OPS or (node.op in MERGE_OPS and source_count > 1)


def is_nested(node: Node) -> bool:
    """Whether it is inside a Switch/Merge branch or loop, and so may not run."""
    graph = node.scope.graph
    return bool(BranchDepths.of(graph)[node] or LoopDepths.of(graph)[node])


def nested_nodes(scope: Scope) -> set[Node]:
    """The same for a whole scope at once."""
    return BranchDepths.inside(scope) | LoopDepths.inside(scope)


def after_control_flow(scope: Scope) -> dict[Node, None]:
    """The nodes that are in a Switch/Merge branch or loop, or follow one."""
    return reach(scope.with_op(*SWITCH_OPS, *ENTER_OPS), Node.successors)
