"""Loop analysis: what is invariant, what bounds the trip count, and what is scanned or stacked.

A recurrent net's forward loop reads and writes lists by a counter. In a training step it also
pushes values on to lists, which the backward loop pops.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_INT32, DT_VARIANT

from graphwright_rewriters.analysis.loops import Loop, integer_in
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS, FUNCTIONAL_OPS, Effect, effect_of
from graphwright_rewriters.graph.values import small_constant
from graphwright_rewriters.graph.walk import reach, topological_order

# With the counter first: the step that ends the loop, and whether the limit itself is reached.
_COMPARISONS = {
    "Less": (1, False),
    "LessEqual": (1, True),
    "Greater": (-1, False),
    "GreaterEqual": (-1, True),
}
_WRITING_OPS = ("TensorListSetItem", "TensorListPushBack")


class Bound(NamedTuple):
    """The loop ends once a counter, whose step is 1 or -1, has got to an invariant limit."""

    counter: int
    step: int
    limit: Tensor
    is_inclusive: bool


class Scan(NamedTuple):
    """Each iteration reads one element of a list, or one slice of a tensor."""

    source: Tensor
    counter: int | None
    """None if the list is popped."""
    axis: int = 0


class Stack(NamedTuple):
    """A list that the loop only writes, once in each iteration."""

    slot: int
    write: Node

    @property
    def element(self) -> Tensor:
        return self.write.inputs[-1]

    @property
    def place(self) -> Tensor | None:
        """Its index. None if the element is pushed."""
        return self.write.inputs[1] if self.write.inputs[2:] else None


class Iterations:
    """Those of a loop as it stands. It does not follow later edits."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    @cached_property
    def effects(self) -> set[Effect | None]:
        """The kinds that its ops have, at any depth. None stands for an unknown op."""
        graph = self.loop.node.scope.graph
        bodies = graph.reachable_functions([self.loop.node]).values()
        ops = {op for body in bodies for op in body.ops()} - FUNCTIONAL_OPS - graph.functions.keys()
        return set(map(effect_of, ops)) - {Effect.PURE, Effect.CONTROL_FLOW}

    @cached_property
    def invariants(self) -> dict[Node, None]:
        """The nodes of both functions that give the same in each iteration, in order."""
        loop, found = self.loop, dict[Node, None]()
        only_reads = self.effects.isdisjoint({Effect.WRITER, None})
        for function in (loop.cond, loop.body):
            found |= {
                n: None for slot, n in enumerate(function.arguments) if loop.is_invariant(slot)
            }
            for node in topological_order(function):
                is_steady = node.is_pure or (only_reads and node.op == "ReadVariableOp")
                if (
                    is_steady
                    and node.op not in ("_Arg", "_Retval")
                    and node.is_well_formed
                    and all(source in found for source in node.predecessors())
                ):
                    found[node] = None
        return found

    @cached_property
    def bounds(self) -> list[Bound] | None:
        """The terms of its condition. None if it may also end early, for some other reason."""

        def operands(tensor: Tensor) -> list[Tensor]:
            joins = tensor.node.op in ("LogicalAnd", "Identity")
            return list(tensor.node.inputs) if joins else []

        terms = [t for t in reach(self.loop.cond.results.inputs, operands) if not operands(t)]
        found = [bound for term in terms if (bound := self._bound(term.node))]
        return found if len(found) == len(terms) else None

    def counter_of(self, tensor: Tensor) -> int | None:
        """The slot of the int32 induction variable that this tensor is."""
        slot = self.loop.slot_of(tensor)
        counts = slot is not None and tensor.dtype == DT_INT32 and self.loop.step_of(slot)
        return slot if counts else None

    @cached_property
    def scans(self) -> dict[Tensor, Scan]:
        """By the element that is read."""
        found = {}
        for node in self.loop.body.with_op("TensorListGetItem", "GatherV2", "StridedSlice"):
            is_read = node.is_well_formed and node.inputs[0].node in self.invariants
            index = _index_of(node) if is_read else None
            if index and (counter := self.counter_of(index[0])) is not None:
                found[Tensor(node)] = Scan(node.inputs[0], counter, index[1])
        for _, node in self._lists_changed_by("TensorListPopBack"):
            found[Tensor(node, 1)] = Scan(node.inputs[0], None)
        return found

    @cached_property
    def stacks(self) -> list[Stack]:
        return [Stack(*each) for each in self._lists_changed_by(*_WRITING_OPS)]

    def _lists_changed_by(self, *ops: str) -> list[tuple[int, Node]]:
        """The variables that go through one such op, and that nothing else in the loop reads."""
        loop, found = self.loop, []
        for slot, argument in enumerate(loop.body.arguments):
            changed = loop.next_value(slot)
            node = changed.node
            if (
                changed.dtype == DT_VARIANT
                and node.op in ops
                and node.is_well_formed
                and _readers(Tensor(argument)) == [(node, 0)]
                and _readers(changed) == [(loop.body.results, slot)]
                and not loop.cond.arguments[slot].uses
            ):
                found.append((slot, node))
        return found

    def _bound(self, node: Node) -> Bound | None:
        if node.op not in _COMPARISONS or not node.is_well_formed:
            return None
        step, is_inclusive = _COMPARISONS[node.op]
        for (counter, limit), wanted in ((node.inputs, step), (node.inputs[::-1], -step)):
            slot = self.counter_of(counter)
            if slot is not None and self.loop.step_of(slot) == wanted:
                is_fixed = limit.node in self.invariants
                return Bound(slot, wanted, limit, is_inclusive) if is_fixed else None
        return None


def _readers(tensor: Tensor) -> list[tuple[Node, int]]:
    """Its uses, through any `Identity`."""
    copies = reach([tensor], lambda t: [Tensor(n) for n, _ in t.uses if n.op == "Identity"])
    return [use for copy in copies for use in copy.uses if use.node.op != "Identity"]


def _index_of(read: Node) -> tuple[Tensor, int] | None:
    """With the axis that it picks from."""
    if read.op == "StridedSlice":
        return _picked(read)
    axis = integer_in(read.inputs[2]) if read.op == "GatherV2" else 0
    return None if axis is None or axis < 0 or read.attr("batch_dims") else (read.inputs[1], axis)


def _picked(node: Node) -> tuple[Tensor, int] | None:
    """The index and the axis, if a `StridedSlice` is `x[t]`, `x[:, t]` or the like."""
    begin, end, strides = node.inputs[1].node, node.inputs[2].node, small_constant(node.inputs[3])
    if strides is None or (strides != 1).any() or not begin.op == end.op == "Pack":
        return None
    shrunk, count = node.attr("shrink_axis_mask"), strides.size
    axis, whole = shrunk.bit_length() - 1, node.attr("begin_mask") & node.attr("end_mask")
    if (
        not (len(begin.inputs) == len(end.inputs) == count and 0 <= axis < count)
        or whole != (1 << count) - 1 - (1 << axis)
        or shrunk != 1 << axis
        or node.attr("new_axis_mask") | node.attr("ellipsis_mask")
    ):
        return None
    index, after = begin.inputs[axis], end.inputs[axis].node
    is_next = after.op in ADD_OPS and after.inputs[:1] == [index] and after.is_well_formed
    return (index, axis) if is_next and integer_in(after.inputs[1]) == 1 else None
