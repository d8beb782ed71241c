"""`While` loops: their functions, their variables, and which loops a pass may edit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphwright_rewriters.graph import Function, Graph, Node, Tensor
from graphwright_rewriters.graph.calls import callees_first, calls_of, externally_called
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.traits import SUM_OPS, WHILE_OPS
from graphwright_rewriters.graph.values import small_constant
from graphwright_rewriters.graph.walk import behind_identities, in_order


class Loop(NamedTuple):
    """A loop variable is known by its slot among the inputs, the arguments and the results."""

    node: Node
    cond: Function
    body: Function

    def slot_of(self, tensor: Tensor) -> int | None:
        """The variable whose value, as an iteration starts, this tensor of either function is."""
        node = behind_identities(tensor).node
        function = self.body if node.scope is self.body else self.cond
        return function.arguments.index(node) if node.op == "_Arg" else None

    def next_value(self, slot: int) -> Tensor:
        return behind_identities(self.body.results.inputs[slot])

    def is_invariant(self, slot: int) -> bool:
        return self.next_value(slot).node is self.body.arguments[slot]

    def step_of(self, slot: int) -> int | None:
        """What each iteration adds, if it is an induction variable."""
        node = self.next_value(slot).node
        if node.op not in SUM_OPS or not node.is_well_formed:
            return None
        for counter, step in (
            [node.inputs] if node.op == "Sub" else (node.inputs, node.inputs[::-1])
        ):
            value = integer_in(step)
            if value and behind_identities(counter).node is self.body.arguments[slot]:
                return -value if node.op == "Sub" else value
        return None


def loop_of(node: Node) -> Loop | None:
    """None unless it is a `While` whose functions fit it."""
    call, count = calls_of(node), len(node.inputs)
    if not (call and call.is_loop and node.is_well_formed):
        return None
    cond, body = call.functions
    fits = len(cond.arguments) == len(body.arguments) == len(body.results.inputs) == count
    return Loop(node, cond, body) if fits and not (cond.is_template or body.is_template) else None


def own_loops(graph: Graph) -> Iterator[Loop]:
    """The loops whose functions nothing else runs. Each comes after those before and round it."""
    if not graph.has_op(*WHILE_OPS):
        return
    sites, shared = call_sites(graph), externally_called(graph)
    for scope in (graph.main, *reversed(callees_first(graph))):
        for loop in filter(None, map(loop_of, in_order(scope.with_op(*WHILE_OPS)))):
            if all(len(sites[f]) == 1 and f.name not in shared for f in (loop.cond, loop.body)):
                yield loop


def impure_nodes(function: Function) -> list[Node]:
    """Those that may do more than give values."""
    return [node for node in function if not (node.is_pure or node.op in ("_Arg", "_Retval"))]


def integer_in(tensor: Tensor) -> int | None:
    """The value of a constant scalar."""
    value = small_constant(behind_identities(tensor))
    is_integer = value is not None and value.shape == () and value.dtype.kind == "i"
    return int(value) if value is not None and is_integer else None
