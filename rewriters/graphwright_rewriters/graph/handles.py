"""Tracing a tensor back through identities, calls and the callers of its function."""

from __future__ import annotations

from collections import defaultdict

from graphwright_rewriters.graph.calls import Call, calls_of
from graphwright_rewriters.graph.ir import Function, Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.traits import FUNCTIONAL_OPS


def call_sites(graph: Graph) -> defaultdict[Scope, list[tuple[Node, Call]]]:
    """For each function, the calls, branches and loops that run it."""
    sites: defaultdict[Scope, list[tuple[Node, Call]]] = defaultdict(list)
    for node in graph.with_op(*FUNCTIONAL_OPS, *graph.functions):
        if call := calls_of(node):
            for function in call.functions:
                sites[function].append((node, call))
    return sites


class Origins:
    def __init__(self, graph: Graph) -> None:
        self._sites = call_sites(graph)

    def of(self, tensor: Tensor) -> Node | None:
        """The node that a tensor comes from. None if that depends on the caller."""
        found = self.all_of(tensor)
        return found.pop() if len(found) == 1 else None

    def all_of(self, tensor: Tensor) -> set[Node]:
        pending, seen, found = [tensor], {tensor}, set()
        for node, port in pending:
            scope = node.scope
            if node.op == "Identity":
                sources = list(node.inputs)
            elif isinstance(scope, Function) and node.op == "_Arg" and node in scope.arguments:
                index = scope.arguments.index(node)
                sources = [t for _, call in self._sites[scope] for t in call.arguments[index:][:1]]
            elif call := calls_of(node):
                sources = [t for body in call.returning for t in body.results.inputs[port:][:1]]
            else:
                found.add(node)
                continue
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        return found
