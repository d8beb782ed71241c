"""The nodes for a kernel and its operands."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.passes.training._polynomials import Monomial, Polynomial, atom
from graphwright_rewriters.passes.training._updates.forms import ONE, Recurrence
from graphwright_rewriters.passes.training._updates.formulas import (
    Formulas,
    Scalar,
    Slot,
    atoms_in,
)
from graphwright_rewriters.passes.training._updates.kernels import DESCENT, Kernel, SparseRows
from graphwright_rewriters.rewriting import Builder, New, Rewriter, Value

_POWER_OPS = {0.5: "Sqrt", 2: "Square"}


class UpdateBuilder:
    """Emits a `Kernel`, with the arithmetic of its operands."""

    def __init__(self, formulas: Formulas, waits: Sequence[Node], rewriter: Rewriter) -> None:
        self._write, self._shape, self._facts = formulas.write, formulas.shape, formulas.facts
        self._waits, self._rewriter = waits, rewriter
        self._dtype: int = formulas.write.attr("dtype")
        self._build = Builder(formulas.write)
        self._written: dict[Slot, Node] = {}

    def add(self, kernel: Kernel) -> Node:
        """Gives the node that comes after all the others."""
        for rows in kernel.rows:
            self._written[rows.slot] = self._add(self._scatter(rows))
        for found in kernel.sums:
            self._written[found.slot] = self._add(self._accumulate(found))
        operands = [self._value(operand) for operand in kernel.operands]
        place = kernel.gradient_index
        operands[place] = self._in_full(kernel.operands[place], operands[place])
        handles = [self._write.inputs[0], *map(_handle, kernel.slots)]
        new = self._build.op(kernel.op, *handles, *operands, use_locking=True, **kernel.attrs)
        return self._add(new.after(self._written.values()))

    def _add(self, new: New) -> Node:
        return self._rewriter.add(self._write.scope, new.after(self._waits))

    def _in_full(self, formula: Polynomial, value: Value) -> Value:
        """A kernel does not broadcast. Where there is nothing to broadcast, this copies nothing."""
        parts = atoms_in(formula)
        shapes = [self._facts.shape(found) for found in parts if isinstance(found, Tensor)]
        if self._shape in shapes or any(isinstance(found, Slot) for found in parts):
            return value
        return self._build.op(
            "BroadcastTo", value, self._build.integers(whole(self._shape) or (), "sizes")
        )

    def _accumulate(self, found: Recurrence) -> New:
        build, handle, term = self._build, _handle(found.slot), self._value(found.term)
        if found.decay == ONE:
            return build.op("AssignAddVariableOp", handle, self._in_full(found.term, term))
        gap = build.op("Sub", self._read(found.slot).after(self._waits), term)
        return build.op(DESCENT, handle, self._value(found.weight), gap, use_locking=True)

    def _scatter(self, rows: SparseRows) -> New:
        build = self._build
        ids: Value = rows.ids
        values: Value = rows.values
        if not rows.decaying_write:
            # Added one at a time, the many small rows of a common id would be rounded away.
            unique = build.op("Unique", ids)
            zero = build.constant(np.zeros((), as_dtype(rows.ids.dtype).as_numpy_dtype))
            is_dropped, nowhere = build.op("Less", ids, zero), build.integers(-1, "nowhere")
            places = build.op("SelectV2", is_dropped, nowhere, unique.output(1))
            values = build.op("UnsortedSegmentSum", values, places, build.op("Size", unique))
            ids = build.op("Maximum", unique, zero)
        scaled = build.op("Mul", values, self._value(rows.factor))
        return build.op("ResourceScatterAdd", _handle(rows.slot), ids, scaled)

    def _read(self, slot: Slot) -> New:
        return self._build.op("ReadVariableOp", _handle(slot), dtype=self._dtype)

    def _value(self, formula: Polynomial) -> Value:
        terms = [self._term(*term) for term in formula.terms.items()] or [self._number(0)]
        return functools.reduce(functools.partial(self._build.op, "AddV2"), terms)

    def _term(self, monomial: Monomial, factor: float) -> Value:
        factors = sorted(monomial, key=_place)
        parts = [self._power(found, power) for found, power in factors if power > 0]
        if factor != 1 or not parts:
            parts.append(self._number(factor))
        product = functools.reduce(functools.partial(self._build.op, "Mul"), parts)
        divisors = [self._power(found, -power) for found, power in factors if power < 0]
        return functools.reduce(functools.partial(self._build.op, "RealDiv"), divisors, product)

    def _power(self, found: Any, power: float) -> Value:
        if power != 1:
            base = self._value(found if isinstance(found, Polynomial) else atom(found))
            if power in _POWER_OPS:
                return self._build.op(_POWER_OPS[power], base)
            return self._build.op("Pow", base, self._number(power))
        if isinstance(found, Slot):
            return self._read(found).after([self._written[found]])
        if isinstance(found, Polynomial):
            return self._value(found)
        tensor: Tensor = found.tensor if isinstance(found, Scalar) else found
        return tensor

    def _number(self, value: float) -> New:
        return self._build.constant(np.array(value, as_dtype(self._dtype).as_numpy_dtype))


def _handle(slot: Slot) -> Tensor:
    return slot.write.inputs[0]


def _place(item: tuple[Any, float]) -> tuple[int, ...]:
    """A set's own order would change from one process to the next."""
    found = item[0]
    if isinstance(found, Polynomial):
        return min((_place((inner, 1)) for inner in found.atoms()), default=())
    node, port = Tensor(found.write) if isinstance(found, Slot) else getattr(found, "tensor", found)
    return node.serial, port
