"""The inliner's cost model: how often it would copy each function, and what copies would lose."""

from __future__ import annotations

import math
from collections import Counter

from graphwright_rewriters.analysis.frames import after_control_flow
from graphwright_rewriters.graph import Function, Graph, Node, Scope
from graphwright_rewriters.graph.calls import callees_first, is_call
from graphwright_rewriters.graph.marks import seeded_nodes
from graphwright_rewriters.graph.traits import ENTER_OPS, SWITCH_OPS
from graphwright_rewriters.graph.values import stored_bytes
from graphwright_rewriters.rewriting.copies import CopyBudget

_MAX_PATHS = 1 << 32
_MIN_WEIGHT_BYTES = 512
# Most of these go once a graph is frozen and tidied. The rest keep about one constant in two.
_SHORT_LIVED_OPS = ("Const", "Identity", "NoOp", "ReadVariableOp", "VarHandleOp", "_Arg", "_Retval")
_NODES_PER_OP = 1.5
_SPARE_NODES = 100


def is_weight(node: Node) -> bool:
    """Whether it is a constant that the copies of its function should share."""
    is_free = node.op == "Const" and not node.controls and "value" in node.proto.attr
    return is_free and stored_bytes(node) >= _MIN_WEIGHT_BYTES


class CallPaths:
    """Counts the chains of calls that lead from the top level to each function."""

    def __init__(self, graph: Graph, *, limits_nodes: bool = False) -> None:
        """If it `limits_nodes`, copies may not make the graph larger than it came."""
        self._copies = CopyBudget(graph)
        self._spare_nodes = math.inf
        if limits_nodes:
            freed = graph.loaded_nodes - sum(map(_lasting_nodes, graph.all_scopes()))
            self._spare_nodes = max(freed, 0) + _SPARE_NODES
        self._straight: Counter[str] = Counter({graph.main.name: 1})
        self._nested: Counter[str] = Counter()
        """Those that pass through a branch or a loop, whose constants have to be its own."""
        functions = callees_first(graph)
        for scope in (graph.main, *reversed(functions)):
            straight, nested = self._straight[scope.name], self._nested[scope.name]
            conditional = after_control_flow(scope)
            for node in graph.callers(scope.nodes()):
                for name in node.called_functions():
                    stays = straight * (is_call(node) and node not in conditional)
                    self._straight[name] = min(self._straight[name] + stays, _MAX_PATHS)
                    more = nested + straight - stays
                    self._nested[name] = min(self._nested[name] + more, _MAX_PATHS)
        # Whether two calls share a stream depends on where they are, so their callers stay too.
        repeated = (function for function in functions if self._count(function) > 1)
        self._seeded = {node.scope for node in seeded_nodes(graph, repeated)}

    def shares_stream(self, function: Function) -> bool:
        """Whether it reaches a seeded draw that several calls may take turns at."""
        return function in self._seeded

    def repeats_stream(self, scope: Scope) -> bool:
        """Whether it is such a function, and is itself called more than once.

        The calls in it can be what keeps the loader from inlining it, and so splitting the stream.
        """
        return isinstance(scope, Function) and self.shares_stream(scope) and self._count(scope) > 1

    def refusal(self, function: Function) -> str | None:
        """Why the function must stay one. Ask once, since the room for its copies is taken."""
        straight, nested = self._straight[function.name], self._nested[function.name]
        if self.shares_stream(function):
            return "it draws from a seed in a function that is called more than once"
        if straight + nested < 2:
            return None
        added_nodes = (straight + nested - 1) * _lasting_nodes(function)
        if added_nodes > self._spare_nodes:
            return "a copy of its function for each call would make the model start later"
        has_switches = function.has_op(*SWITCH_OPS, *ENTER_OPS)
        further_copies = nested + (straight if has_switches else min(straight, 1)) - 1
        weights = sum(map(stored_bytes, filter(is_weight, function.with_op("Const"))))
        if not self._copies.take(further_copies * weights):
            return "its function holds weights, which would be copied into each branch or loop"
        self._spare_nodes -= added_nodes
        return None

    def _count(self, function: Function) -> int:
        return self._straight[function.name] + self._nested[function.name]


def _lasting_nodes(scope: Scope) -> float:
    """About how many nodes the later passes will leave of it."""
    return (scope.count(None) - scope.count(_SHORT_LIVED_OPS)) * _NODES_PER_OP
