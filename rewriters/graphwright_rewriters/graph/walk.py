"""Walks over a scope. None of them recurses, so a chain may be of any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from graphwright_rewriters.graph.node import Node
from graphwright_rewriters.graph.scope import Scope
from graphwright_rewriters.ordering import post_order

MERGE_OPS = frozenset({"Merge", "RefMerge", "_XlaMerge"})
SWITCH_OPS = frozenset({"Switch", "RefSwitch", "_SwitchN"})
ENTER_OPS = frozenset({"Enter", "RefEnter"})
EXIT_OPS = frozenset({"Exit", "RefExit"})
NEXT_ITERATION_OPS = frozenset({"NextIteration", "RefNextIteration"})


def reach(roots: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """The roots and every node that repeated steps lead to, in a reproducible order."""
    seen = dict.fromkeys(roots)
    pending = list(seen)
    while pending:
        for node in step(pending.pop()):
            if node not in seen:
                seen[node] = None
                pending.append(node)
    return seen


def data_sources(node: Node) -> list[Node]:
    return [tensor.node for tensor in node.inputs]


def forward_predecessors(node: Node) -> list[Node]:
    """A node's predecessors, without the back edge of a Switch/Merge loop."""
    sources = node.predecessors()
    if node.op in MERGE_OPS:
        return [source for source in sources if source.op not in NEXT_ITERATION_OPS]
    return sources


def topological_order(scope: Scope) -> list[Node]:
    """Every node after its predecessors, and otherwise in file order. A cycle is an error."""
    advice = "Remove one of these edges; only one from a NextIteration to a Merge may close a loop."
    return post_order(scope, forward_predecessors, advice)
