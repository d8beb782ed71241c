"""A loop's preheader: the values that can be had before it runs, such as its trip count."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_BOOL, DT_INT32, DT_INT64

from graphwright_rewriters.analysis.iterations import Bound, Iterations, Stack
from graphwright_rewriters.analysis.loops import Loop, impure_nodes, integer_in
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.walk import behind_identities, data_sources, in_order, reach
from graphwright_rewriters.rewriting.builder import Builder, New, Value
from graphwright_rewriters.rewriting.functions import Shapes, branch
from graphwright_rewriters.rewriting.loops import awaited_by
from graphwright_rewriters.rewriting.rewriter import Rewriter

_MOST = 2**31 - 1


class Preheader(Iterations):
    """Its values are descriptions, so asking for one adds nothing to the graph."""

    def __init__(self, loop: Loop, rewriter: Rewriter) -> None:
        super().__init__(loop)
        self.facts, self.build = rewriter.facts, Builder(loop.node)
        self._rewriter = rewriter
        self._copies: dict[Node, New] = {}

    def start(self, slot: int) -> Tensor:
        return self.loop.node.inputs[slot]

    def first_value(self, tensor: Tensor) -> Value:
        """What an invariant is, or any pure tensor of either function in the first iteration."""
        copies = self._copies
        needed = reach([tensor.node], lambda node: () if node in copies else data_sources(node))
        for node in in_order(n for n in needed if n not in copies and n.op != "_Arg"):
            new = Builder.like(node, *map(self._outside, node.inputs), role="hoisted")
            new.on(node.device or self.loop.node.device)
            copies[node] = new if node.is_pure else new.after(self._earlier_effects)
        return self._outside(tensor)

    def await_reads(self) -> None:
        """Have the loop wait for the variables read before it. Later writes wait for the loop."""
        for node, copy in self._copies.items():
            if copy.node and not node.is_pure:
                self._rewriter.add_control(self.loop.node, copy.node)

    def known_integer(self, tensor: Tensor) -> int | None:
        """The first value of a scalar, from inside the loop or outside."""
        if tensor.node.scope is not self.loop.node.scope:
            if (slot := self.loop.slot_of(tensor)) is None:
                return integer_in(tensor)
            tensor = self.start(slot)
        return (self.facts.sizes(tensor) or [None])[0] if self.facts.shape(tensor) == () else None

    @cached_property
    def is_counted(self) -> bool:
        """Whether its trip count can be had before it runs."""
        scalars = (t for b in self.bounds or () for t in (self.start(b.counter), b.limit))
        return bool(self.bounds) and all(self.facts.shape(tensor) == () for tensor in scalars)

    @cached_property
    def known_count(self) -> int | None:
        counts = list(map(self._known_count, self.bounds or ())) if self.is_counted else [None]
        return None if None in counts else max(min(count or 0 for count in counts), 0)

    @cached_property
    def count(self) -> Value:
        """The trip count of a loop that is counted."""
        if self.known_count is not None:
            return self.build.integers(self.known_count, "trip_count")
        least = functools.reduce(self._least, map(self._count, self.bounds or ()))
        return self.build.op("Maximum", least, self.build.integers(0, "none"), role="trip_count")

    @property
    def length(self) -> Value | int:
        return self.count if self.known_count is None else self.known_count

    def counter_values(self, slot: int) -> New:
        """Those of all iterations."""
        step = self.build.integers(self.loop.step_of(slot) or 0, "step")
        return self.build.op("Range", self.start(slot), self.last_value(slot), step)

    def last_value(self, slot: int) -> Value:
        """What an invariant or a counter is after a loop that is counted."""
        if not (step := self.loop.step_of(slot)):
            return self.start(slot)
        added = self.build.op("Mul", self.count, self.build.integers(step, "step"))
        return self.build.op("AddV2", self.start(slot), added, role="last")

    def counts_from_zero(self, index: Tensor) -> bool:
        slot = self.counter_of(index)
        return slot is not None and (self.loop.step_of(slot), self.known_integer(index)) == (1, 0)

    def is_trip_count(self, size: Tensor) -> bool:
        """Whether a size from outside, which is never negative, is sure to equal it."""
        if self.known_count is not None:
            return self.known_count == self.known_integer(size)

        def ends_there(bound: Bound) -> bool:
            slot = self.loop.slot_of(bound.limit)
            is_plain = bound.step == 1 and not bound.is_inclusive and slot is not None
            return (
                is_plain
                and self.known_integer(self.start(bound.counter)) == 0
                and behind_identities(self.start(slot or 0)) == behind_identities(size)
            )

        return self.is_counted and all(map(ends_there, self.bounds or ()))

    def stackers(self, stack: Stack) -> list[Node] | None:
        """The readers of a list that starts empty, if all they do is make it a tensor."""
        maker = self.start(stack.slot).node
        fresh = "TensorListReserve" if stack.place else "EmptyTensorList"
        readers = [user for user, _ in Tensor(self.loop.node, stack.slot).uses]
        is_plain = all(map(self.facts.is_plain, (maker, *readers))) and maker.op == fresh
        return readers if is_plain and all(n.op == "TensorListStack" for n in readers) else None

    def is_in_order(self, stack: Stack) -> bool:
        """Whether its first elements are those of the iterations, and it is then only stacked."""
        grows = stack.write.attr("resize_if_index_out_of_bounds")
        is_placed = not stack.place or self.counts_from_zero(stack.place)
        return (
            self.is_counted
            and is_placed
            and self.stackers(stack) is not None
            and (not grows or self.is_full(stack))
        )

    def is_full(self, stack: Stack) -> bool:
        """Whether such a list has no further elements."""
        return not stack.place or self.is_trip_count(self.start(stack.slot).node.inputs[1])

    def stacked(self, stack: Stack, rows: Value) -> Value:
        """The whole of such a list, given its elements. Those that were never written are zeros."""
        if self.is_full(stack):
            return rows
        build, rank = self.build, len(self.facts.shape(stack.element) or ())
        spare = build.op("Sub", self.start(stack.slot).node.inputs[1], self.count, role="spare")
        amounts = build.reshape(build.sizes(0, spare, *[0, 0] * rank), [-1, 2])
        return build.op("Pad", rows, amounts)

    @property
    def can_guard(self) -> bool:
        """Whether `if_it_runs` can tell if it does."""
        [answer, *others] = self.loop.cond.results.inputs
        is_flag = answer.dtype == DT_BOOL and self.facts.shape(answer) == () and not others
        return is_flag and not impure_nodes(self.loop.cond)

    def if_it_runs(
        self, values: Sequence[Value], otherwise: Sequence[Value], shapes: Shapes
    ) -> Sequence[Value]:
        """So that a loop that runs no times neither fails for these values, nor pays for them."""
        if self.known_count:
            return values
        runs = self.first_value(self.loop.cond.results.inputs[0])
        return branch(self.loop.node, runs, (values, otherwise), shapes, self._rewriter)

    def _outside(self, tensor: Tensor) -> Value:
        if tensor.node.op == "_Arg":
            return self.start(self.loop.slot_of(tensor) or 0)
        return self._copies[tensor.node].output(tensor.port)

    @cached_property
    def _earlier_effects(self) -> list[Node]:
        """A variable must be read no sooner than the loop starts."""
        return awaited_by(self.loop, self.facts)

    def _known_count(self, bound: Bound) -> int | None:
        start, limit = map(self.known_integer, (self.start(bound.counter), bound.limit))
        if start is None or limit is None:
            return None
        return min((limit - start) * bound.step + bound.is_inclusive, _MOST)

    def _count(self, bound: Bound) -> Value:
        start, limit = self.start(bound.counter), self.first_value(bound.limit)
        if bound.step == 1 and not bound.is_inclusive and self.known_integer(start) == 0:
            return limit
        # The largest int32 often stands for no limit, and the difference would overflow.
        build = self.build
        ends = [build.op("Cast", end, DstT=DT_INT64) for end in (limit, start)]
        count = build.op("Sub", *ends[:: bound.step])
        for op, operand in (("AddV2", bound.is_inclusive), ("Minimum", _MOST), ("Maximum", 0)):
            count = build.op(op, count, build.constant(np.int64(operand)))
        return build.op("Cast", count, DstT=DT_INT32)

    def _least(self, first: Value, second: Value) -> Value:
        return self.build.op("Minimum", first, second)
