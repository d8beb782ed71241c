"""Tracing a tensor through identities, calls and the callers of its function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphwright_rewriters.graph.calls import Call, calls_of
from graphwright_rewriters.graph.ir import Function, Graph, Node, Scope, Tensor, Use
from graphwright_rewriters.graph.traits import FUNCTIONAL_OPS, HANDLE_CARRYING_OPS, SWITCH_OPS
from graphwright_rewriters.graph.walk import reach

CallSites = defaultdict[Scope, list[tuple[Node, Call]]]


def call_sites(graph: Graph) -> CallSites:
    """For each function, the calls, branches and loops that run it."""
    sites: CallSites = defaultdict(list)
    for node in graph.with_op(*FUNCTIONAL_OPS, *graph.functions):
        if call := calls_of(node):
            for function in call.functions:
                sites[function].append((node, call))
    return sites


def handed_on(use: Use, sites: CallSites) -> list[Tensor] | None:
    """The tensors that an input becomes, unchanged. None if its node does something with it."""
    node, slot = use
    if isinstance(node.scope, Function) and node is node.scope.results:
        callers = sites[node.scope]
        return [Tensor(site, slot) for site, call in callers if node.scope in call.returning]
    if call := calls_of(node):
        index = slot - len(node.inputs) + len(call.arguments)
        arguments = [Tensor(a) for f in call.functions for a in f.arguments[index : index + 1]]
        return arguments + [Tensor(node, slot)] * call.is_loop
    if node.op == "IdentityN":
        return [Tensor(node, slot)]
    if node.op in HANDLE_CARRYING_OPS:
        ports = len(node.output_dtypes or ()) if node.op in SWITCH_OPS else 1
        return [Tensor(node, port) for port in range(ports)]
    return None


def passed_for(node: Node, sites: CallSites) -> list[Tensor] | None:
    """What callers pass for an argument of a function. None for any other node."""
    scope = node.scope
    if not (isinstance(scope, Function) and node.op == "_Arg" and node in scope.arguments):
        return None
    index = scope.arguments.index(node)
    return [tensor for _, call in sites[scope] for tensor in call.arguments[index : index + 1]]


class Origins:
    """Reaching definitions of a tensor, across functions."""

    def __init__(self, graph: Graph) -> None:
        self._sites = call_sites(graph)

    def of(self, tensor: Tensor) -> Node | None:
        """The node that a tensor comes from. None if that depends on the caller."""
        found = self.all_of(tensor)
        return found.pop() if len(found) == 1 else None

    def all_of(self, tensor: Tensor) -> set[Node]:
        tensors = reach([tensor], lambda found: self._sources(found) or ())
        return {found.node for found in tensors if self._sources(found) is None}

    def _sources(self, tensor: Tensor) -> Sequence[Tensor] | None:
        node, port = tensor
        if node.op == "Identity":
            return node.inputs
        if call := calls_of(node):
            return [t for body in call.returning for t in body.results.inputs[port:][:1]]
        return passed_for(node, self._sites)
