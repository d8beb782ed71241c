"""Walks over a scope. None of them recurses, so a chain may be of any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph.node import Node
from graphwright_rewriters.graph.scope import Scope

MERGE_OPS = frozenset({"Merge", "RefMerge", "_XlaMerge"})
SWITCH_OPS = frozenset({"Switch", "RefSwitch", "_SwitchN"})
ENTER_OPS = frozenset({"Enter", "RefEnter"})
EXIT_OPS = frozenset({"Exit", "RefExit"})
NEXT_ITERATION_OPS = frozenset({"NextIteration", "RefNextIteration"})

_CYCLE_NAMES_SHOWN = 8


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
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    for root in scope:
        if root in finished:
            continue
        finished[root] = False
        path = [(root, iter(forward_predecessors(root)))]
        while path:
            node, sources = path[-1]
            for source in sources:
                state = finished.get(source)
                if state is None:
                    finished[source] = False
                    path.append((source, iter(forward_predecessors(source))))
                    break
                if not state:
                    nodes = [step for step, _ in path]
                    raise _cycle_error(nodes[nodes.index(source) :])
            else:
                finished[node] = True
                order.append(node)
                path.pop()
    return order


def _cycle_error(cycle: list[Node]) -> InvalidInputError:
    names = [repr(node.label) for node in cycle[:_CYCLE_NAMES_SHOWN]]
    if len(cycle) > _CYCLE_NAMES_SHOWN:
        names.append(f"{len(cycle) - _CYCLE_NAMES_SHOWN} more nodes")
    return InvalidInputError(
        ErrorReason.ILLEGAL_CYCLE,
        f"The graph has a cycle: {' needs '.join([*names, names[0]])}. Remove one of these edges; "
        "only an edge from a NextIteration to a Merge may close a loop.",
    )
