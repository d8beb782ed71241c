"""`While` loops: their functions, their variables, and which of those count."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphwright_rewriters.graph import Function, Graph, Node, Tensor
from graphwright_rewriters.graph.calls import callees_first, calls_of, externally_called
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.traits import ADD_OPS, WHILE_OPS
from graphwright_rewriters.graph.values import small_constant
from graphwright_rewriters.graph.walk import behind_identities, in_order


class Loop(NamedTuple):
    """A loop variable is known by its slot among the inputs, the arguments and the results."""

    node: Node
    cond: Function
    body: Function

    def slot_of(self, tensor: Tensor) -> int | None:
        """The variable whose value, as an iteration starts, this tensor of the body is."""
        node = behind_identities(tensor).node
        return self.body.arguments.index(node) if node in self.body.arguments else None

    def counts_by_one(self, slot: int) -> bool:
        """Whether it is an induction variable with a step of 1."""
        node = behind_identities(self.body.results.inputs[slot]).node
        if node.op not in ADD_OPS or not node.is_well_formed:
            return False
        return any(
            self.slot_of(counter) == slot and _is_one(step)
            for counter, step in (node.inputs, node.inputs[::-1])
        )


def own_loops(graph: Graph) -> Iterator[Loop]:
    """The loops whose functions nothing else runs. Each comes after those before and round it."""
    sites, shared = call_sites(graph), externally_called(graph)
    for scope in (graph.main, *reversed(callees_first(graph))):
        for node in in_order(scope.with_op(*WHILE_OPS)):
            call, count = calls_of(node), len(node.inputs)
            if not (
                call and node.is_well_formed and len(call.returning[0].results.inputs) == count
            ):
                continue
            if all(
                len(sites[function]) == 1
                and len(function.arguments) == count
                and not (function.is_template or function.name in shared)
                for function in call.functions
            ):
                yield Loop(node, *call.functions)


def _is_one(tensor: Tensor) -> bool:
    value = small_constant(behind_identities(tensor))
    return value is not None and value.shape == () and bool(value == 1)
