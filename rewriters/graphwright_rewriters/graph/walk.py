"""Reachability and topological order. No walk recurses, so a chain may be of any depth."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

from graphwright_rewriters.graph.ir import UNRANKED, Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.traits import MERGE_OPS, NEXT_ITERATION_OPS
from graphwright_rewriters.support.toposort import post_order

_Item = TypeVar("_Item", bound=Hashable)

_RANK = attrgetter("rank")
# New nodes are ranked just after their inputs, in the gaps between whole numbers.
_RANK_STEP = 2**-20
_CYCLE_ADVICE = (
    "Remove one of these edges; only one from a NextIteration to a Merge may close a loop."
)


def reach(roots: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> dict[_Item, None]:
    """The roots and all that repeated steps lead to, in a reproducible order."""
    seen = dict.fromkeys(roots)
    pending = list(seen)
    while pending:
        for node in step(pending.pop()):
            if node not in seen:
                seen[node] = None
                pending.append(node)
    return seen


def ancestors(roots: Iterable[Node]) -> set[Node]:
    """`reach` by `Node.predecessors`, in a third of the time and in no order."""
    seen = set(roots)
    pending = list(seen)
    for node in pending:
        for source, _ in node.inputs:
            if source not in seen:
                seen.add(source)
                pending.append(source)
        if node.controls:
            fresh = [source for source in node.controls if source not in seen]
            seen.update(fresh)
            pending += fresh
    return seen


def data_sources(node: Node) -> list[Node]:
    return [tensor.node for tensor in node.inputs]


def behind_identities(tensor: Tensor) -> Tensor:
    """The tensor that this one comes from, through any `Identity`."""
    while tensor.node.op == "Identity" and tensor.node.inputs:
        tensor = tensor.node.inputs[0]
    return tensor


def forward_predecessors(node: Node) -> list[Node]:
    """A node's predecessors, without the back edge of a Switch/Merge loop."""
    sources = node.predecessors()
    if node.op in MERGE_OPS:
        return [source for source in sources if source.op not in NEXT_ITERATION_OPS]
    return sources


def topological_order(scope: Scope) -> list[Node]:
    """Every node after its predecessors, in a reproducible order. A cycle is an error."""
    update_ranks(scope)
    return sorted(scope.nodes(), key=_RANK)


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """Some nodes, of any scopes, each after those of them that lead to it."""
    found = list(nodes)
    for scope in dict.fromkeys([node.scope for node in found]):
        update_ranks(scope)
    return sorted(found, key=_RANK)


def update_ranks(scope: Scope) -> None:
    """Make every edge run to a higher rank. Edits that fit the old order cost little."""
    _fit_into_ranks(scope.graph)
    if not scope.is_ranked and not _rank(scope.nodes()):
        _rank(post_order(scope.nodes(), forward_predecessors, _CYCLE_ADVICE))
    scope.is_ranked = True


def _rank(order: Collection[Node]) -> bool:
    """Number the nodes in this order, and say whether it is topological, as most files' is."""
    for rank, node in enumerate(order):
        node.rank = rank
    return not any(_out_of_order(order))


def _fit_into_ranks(graph: Graph) -> None:
    """Rank each new node just after its inputs. Where that leaves no order, a scope has none."""
    edited = graph.edited_since("ranks")
    for node in edited:
        if node.rank == UNRANKED:
            ranks = [source.rank for source in forward_predecessors(node)]
            node.rank = max(ranks, default=-1) + _RANK_STEP
    for node in _out_of_order(edited):
        node.scope.is_ranked = False


def _out_of_order(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        rank = node.rank
        for source, _ in node.inputs:
            if source.rank >= rank and not _is_back_edge(source, node):
                yield node
        for source in node.controls:
            if source.rank >= rank and not _is_back_edge(source, node):
                yield node


def _is_back_edge(source: Node, target: Node) -> bool:
    return target.op in MERGE_OPS and source.op in NEXT_ITERATION_OPS
