"""A loop over an LSTM's cell as one `BlockLSTMV2`.

The kernel knows no mask. But a step that is masked changes no state, so each row's other steps are
moved to the front. The state at any step is then the one after as many steps as the row has had.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.walk import behind_identities
from graphwright_rewriters.passes.loops._base import used_outputs
from graphwright_rewriters.passes.loops._batching import Batcher
from graphwright_rewriters.passes.loops._blocks import TOO_MANY_ROWS, Blocks, most_rows
from graphwright_rewriters.passes.loops._cells import Cell
from graphwright_rewriters.passes.loops._versions import Guard, replace_where
from graphwright_rewriters.passes.serving._slices import AxisSlice, sliced
from graphwright_rewriters.rewriting import DeclinedError, Rewriter, Value
from graphwright_rewriters.rewriting.loops import replace_loop
from graphwright_rewriters.rewriting.preheader import Preheader

_DOES_MORE = "its loop does more than run the cell over a sequence"


class _Mask(NamedTuple):
    flags: Tensor
    """One for each row."""
    is_inverted: bool


class _Choice(NamedTuple):
    """A tensor that is the cell's output or memory, or else, where a step is masked, another."""

    new: Tensor
    mask: _Mask | None = None
    other: Tensor | None = None


def replace_with_block(cell: Cell, before: Preheader, rewriter: Rewriter) -> None:
    """Unless its sizes are known, the loop stays for a large batch. Raises why it cannot."""
    loop, build = before.loop, before.build
    if not before.is_counted:
        raise DeclinedError("its trip count is not known as it starts")
    if before.effects or before.known_count == 0:
        raise DeclinedError(_DOES_MORE)
    sequence, values = _Sequence(cell, before), dict[Tensor, Value]()
    stacks = {stack.slot: stack for stack in before.stacks if before.is_in_order(stack)}
    for output in used_outputs(loop.node):
        if stack := stacks.get(output.port):
            rows = before.stacked(stack, sequence.rows(stack.element))
            values |= dict.fromkeys(map(Tensor, before.stackers(stack) or ()), rows)
        else:
            values[output] = sequence.last(output.port)
    tests = (
        [] if before.known_count else [build.op("Greater", before.count, build.integers(0, "none"))]
    )
    if not isinstance(sequence.batch, int):
        tests.append(build.op("LessEqual", sequence.batch, build.integers(most_rows(cell), "most")))
    elif sequence.batch > most_rows(cell):
        raise DeclinedError(TOO_MANY_ROWS)
    if tests:
        fits = build.op("LogicalAnd", *tests) if tests[1:] else tests[0]
        replace_where(Guard(fits, most_rows(cell) + 1), values, before, rewriter)
    else:
        replace_loop(loop, values, rewriter)


class _Sequence:
    def __init__(self, cell: Cell, before: Preheader) -> None:
        self._before, self._cell, self._build = before, cell, before.build
        self._width = len(cell.gates[0].bias)
        scanned, loop = Batcher(before).rows, before.loop
        x, h = sorted(cell.operands, key=lambda tensor: tensor not in scanned)
        slots = [slot for t in (h, cell.c) if t and (slot := loop.slot_of(t)) is not None]
        states = list(map(self._state, slots))
        if x not in scanned or [state.new for state in states] != [cell.new_h, cell.new_c]:
            raise DeclinedError(_DOES_MORE)
        self._mask = mask = states[0].mask
        if states[1].mask != mask or (mask and mask.flags not in scanned):
            raise DeclinedError(
                "its mask is not known before the loop, or is not that of both states"
            )
        starts = list(map(before.start, slots))
        batched = [(x, scanned[x].value, 1), *((start, start, 0) for start in starts)]
        batched += [(mask.flags, scanned[mask.flags].value, 1)] if mask else []
        self.batch = self._common_batch(batched)
        depth = len(cell.gates[0].matrices[x])
        inputs = self._broadcast(scanned[x].value, before.length, self.batch, depth)
        steps = before.count
        if mask:
            inputs, steps = self._compacted(inputs, scanned[mask.flags].value, mask, depth)
        results = Blocks().lstm(cell.with_state(h), steps, inputs, *map(self._as_state, starts))
        self._results = dict(zip((cell.new_h, cell.new_c), results, strict=True))

    def last(self, slot: int) -> Value:
        """What a variable is after the loop."""
        state = self._state(slot)
        if state.mask != self._mask:
            raise DeclinedError(_DOES_MORE)
        return self._held(state.new, self._before.start(slot), is_last=True)

    def rows(self, element: Tensor) -> Value:
        """What a tensor is in each iteration."""
        before, build, (new, mask, other) = self._before, self._build, self._choice(element)
        if mask != self._mask:
            raise DeclinedError(_DOES_MORE)
        if not other:
            return self._results[new]
        slot = before.loop.slot_of(other)
        if (
            slot is not None
            and not before.loop.is_invariant(slot)
            and self._state(slot)[:2] == (new, mask)
        ):
            return self._held(new, before.start(slot))
        if other.node not in before.invariants:
            raise DeclinedError(_DOES_MORE)
        filler = self._as_state(before.first_value(other))
        flags = build.op("ExpandDims", self._flags, build.integers(2, "axis"))
        return build.op("SelectV2", flags, self._held(new, filler), filler)

    def _state(self, slot: int) -> _Choice:
        """A variable that a masked step leaves as it is."""
        loop = self._before.loop
        choice = self._choice(loop.next_value(slot))
        if choice.other and loop.slot_of(choice.other) != slot:
            raise DeclinedError(_DOES_MORE)
        return choice

    def _choice(self, tensor: Tensor) -> _Choice:
        tensor, new = behind_identities(tensor), (self._cell.new_h, self._cell.new_c)
        node = tensor.node
        if tensor in new:
            return _Choice(tensor)
        if node.op in ("Select", "SelectV2") and self._before.facts.is_plain(node):
            flags, *cases = node.inputs
            for is_inverted, (case, other) in enumerate((cases, cases[::-1])):
                if case in new and (rows := self._row_flags(flags, node.op)):
                    return _Choice(case, _Mask(rows, bool(is_inverted)), other)
        raise DeclinedError(_DOES_MORE)

    def _row_flags(self, flags: Tensor, op: str) -> Tensor | None:
        facts, node = self._before.facts, flags.node
        if (
            node.op == "Tile"
            and facts.is_plain(node)
            and (facts.sizes(node.inputs[1]) or ())[:1] == (1,)
        ):
            return node.inputs[0] if (facts.shape(node.inputs[0]) or ())[1:] == (1,) else None
        shape = facts.shape(flags) or ()
        return flags if shape[1:] == (1,) or (len(shape) == 1 and op == "Select") else None

    def _common_batch(self, batched: list[tuple[Tensor, Value, int]]) -> Value | int:
        """The cell's ops would broadcast a batch of 1, and the kernel does not."""
        build, facts = self._build, self._before.facts
        known = [(facts.shape(tensor) or (None,))[0] for tensor, _, _ in batched]
        if None not in known and len(set(known) - {1}) < 2:
            return next((size or 0 for size in known if size != 1), 1)
        parts = dict.fromkeys((value, axis) for _, value, axis in batched)
        sizes = (sliced(build, build.op("Shape", v), AxisSlice(0, n, n + 1)) for v, n in parts)
        joint = functools.reduce(lambda a, b: build.op("BroadcastArgs", a, b), sizes)
        return build.reshape(joint, [])

    def _compacted(self, x: Value, flags: Value, mask: _Mask, depth: int) -> tuple[Value, Value]:
        """The inputs with each row's masked steps left out, and the most steps that any row has."""
        build, length, batch = self._build, self._before.length, self._scalar(self.batch)
        if len(self._before.facts.shape(mask.flags) or ()) == 2:
            flags = build.op("Squeeze", flags, squeeze_dims=[2])
        flags = build.op("LogicalNot", flags) if mask.is_inverted else flags
        self._flags = self._broadcast(flags, length, self.batch)
        zero, one = build.integers(0, "zero"), build.integers(1, "one")
        counts = build.op("Cumsum", build.op("Cast", self._flags, DstT=DT_INT32), zero)
        rows = build.op("Range", zero, batch, one)
        # Among the rows of all states, with the initial ones first.
        self._places = build.op("AddV2", build.op("Mul", counts, batch), rows, role="places")
        targets = build.op("Sub", self._places, batch)
        targets = build.op("SelectV2", self._flags, targets, build.integers(-1, "dropped"))
        total = build.op("Mul", self._before.count, batch)
        moved = build.op("UnsortedSegmentSum", x, targets, total, role="compacted")
        most = build.op("Max", counts, build.integers([0, 1], "axes"))
        inputs = build.op("Reshape", moved, build.sizes(length, self.batch, depth))
        return inputs, build.op("Maximum", most, zero, role="steps")

    def _held(self, new: Tensor, start: Value, *, is_last: bool = False) -> Value:
        build, results, last = self._build, self._results[new], AxisSlice(0, -1, None, shrinks=True)
        if not self._mask:
            return sliced(build, results, last)
        rows = build.reshape(results, [-1, self._width])
        states = build.op("ConcatV2", self._as_state(start), rows, build.integers(0, "axis"))
        return build.gather(states, sliced(build, self._places, last) if is_last else self._places)

    def _as_state(self, value: Value) -> Value:
        return self._broadcast(value, self.batch, self._width)

    def _broadcast(self, value: Value, *sizes: Value | int) -> Value:
        """It copies nothing where the sizes agree, as they nearly always do."""
        return self._build.op("BroadcastTo", value, self._build.sizes(*sizes))

    def _scalar(self, size: Value | int) -> Value:
        return self._build.integers(size, "size") if isinstance(size, int) else size
