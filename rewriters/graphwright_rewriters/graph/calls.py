"""Calls, branches and loops that run functions, and questions that are answered through them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphwright_rewriters.graph.ir import Function, Graph, Node, Tensor
from graphwright_rewriters.graph.traits import CALL_OPS, CASE_OPS, FUNCTIONAL_OPS, IF_OPS, WHILE_OPS
from graphwright_rewriters.graph.walk import reach

_FUNCTION_ATTRS = {
    **dict.fromkeys(CALL_OPS, ("f",)),
    **dict.fromkeys(IF_OPS, ("then_branch", "else_branch")),
    **dict.fromkeys(CASE_OPS, ("branches",)),
    **dict.fromkeys(WHILE_OPS, ("cond", "body")),
}


class Call(NamedTuple):
    """The functions that a node runs, and the tensors that become their arguments."""

    functions: list[Function]
    arguments: Sequence[Tensor]
    is_loop: bool

    @property
    def returning(self) -> list[Function]:
        """The functions whose results become the node's outputs."""
        return self.functions[1:] if self.is_loop else self.functions


def is_call(node: Node) -> bool:
    """Whether the node runs one function, once."""
    return node.op in CALL_OPS or node.op in node.scope.graph.functions


def runs_in_parts(node: Node) -> bool:
    """Whether TensorFlow opens the node up as it loads the graph.

    Each part then waits for the node's control inputs and selector, but only for the arguments
    that it reads. So one output, or a control edge from the node, says nothing of the rest.
    """
    return node.op in FUNCTIONAL_OPS or node.op in node.scope.graph.functions


def awaited_inputs(node: Node) -> Sequence[Tensor]:
    """The inputs that all of the node's work comes after."""
    return node.inputs[: _selector_count(node)] if runs_in_parts(node) else node.inputs


def _selector_count(node: Node) -> int:
    """How many inputs choose a branch. The arguments come after them."""
    return int(node.op in IF_OPS or node.op in CASE_OPS)


def calls_of(node: Node) -> Call | None:
    """What a call, an `If`, a `Case` or a `While` runs. None if it is not a well-formed one."""
    library = node.scope.graph.functions
    if node.op in library:
        return Call([library[node.op]], node.inputs, is_loop=False)
    if node.op not in _FUNCTION_ATTRS:
        return None
    names = []
    for key in _FUNCTION_ATTRS[node.op]:
        value = node.attr(key)
        names += [getattr(f, "name", "") for f in (value if isinstance(value, list) else [value])]
    is_loop = node.op in WHILE_OPS
    if not names or any(name not in library for name in names) or (is_loop and len(names) != 2):
        return None
    return Call([library[name] for name in names], node.inputs[_selector_count(node) :], is_loop)


def callees_first(graph: Graph) -> list[Function]:
    """Every function after those that it calls. Recursive ones and their callers come last."""
    callers: defaultdict[str, list[str]] = defaultdict(list)
    waiting = {}
    for name, function in graph.functions.items():
        callees = set(graph.callees(function.nodes()))
        waiting[name] = len(callees)
        for callee in callees:
            callers[callee].append(name)
    order = [name for name, count in waiting.items() if not count]
    for name in order:
        for caller in callers[name]:
            waiting[caller] -= 1
            if not waiting[caller]:
                order.append(caller)
    order += [name for name, count in waiting.items() if count]
    return [graph.functions[name] for name in order]


def with_callers(graph: Graph, nodes: Iterable[Node]) -> dict[Node, None]:
    """These nodes, and every node that calls a function that holds one, at any depth."""
    found = list(nodes)
    callers: defaultdict[str, list[Node]] = defaultdict(list)
    if any(node.scope is not graph.main for node in found):
        for node in graph.callers():
            for name in node.called_functions():
                callers[name].append(node)
    return reach(found, lambda node: callers.pop(node.scope.name, ()))


def nodes_that_run(graph: Graph, *ops: str) -> dict[Node, None]:
    """The nodes that have one of these ops, or call a function that runs one."""
    return with_callers(graph, graph.with_op(*ops))


def externally_called(graph: Graph) -> set[str]:
    """The functions that a kernel or the model's owner calls, with arguments that no edge shows."""
    handed = graph.callees(node for node in graph.callers() if not calls_of(node))
    return {*handed, *graph.pinned_functions}
