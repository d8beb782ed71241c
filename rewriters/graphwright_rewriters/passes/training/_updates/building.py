"""The nodes for a kernel and its operands."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.analysis.effects import ANONYMOUS_NAME, SCRATCH_ATTR
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.passes.training._polynomials import Monomial, Polynomial, atom
from graphwright_rewriters.passes.training._updates.formulas import Formulas, Scalar, Slot
from graphwright_rewriters.passes.training._updates.kernels import Kernel, Rows
from graphwright_rewriters.rewriting import Builder, New, Rewriter, Value

_POWER_OPS = {0.5: "Sqrt", -0.5: "Rsqrt", -1: "Reciprocal", 2: "Square"}


class UpdateBuilder:
    def __init__(self, formulas: Formulas, waits: Sequence[Node], rewriter: Rewriter) -> None:
        self._write, self._shape, self._facts = formulas.write, formulas.shape, formulas.facts
        self._waits, self._rewriter = waits, rewriter
        self._dtype: int = formulas.write.attr("dtype")
        self._build = Builder(formulas.write)

    def add(self, kernel: Kernel) -> Node:
        operands = [self._value(operand) for operand in kernel.operands]
        place = kernel.gradient_index
        gradient = operands[place] = self._in_full(kernel.operands[place], operands[place])
        effects = [self._add(self._scatter(rows)) for rows in kernel.rows]
        handles: list[Value] = [self._write.inputs[0]]
        for slot in kernel.slots:
            handles.append(slot.write.inputs[0] if slot else self._scratch())
            if not slot:
                fill = self._build.op("AssignVariableOp", handles[-1], gradient, role="fill")
                effects.append(self._add(fill))
        new = self._build.op(kernel.op, *handles, *operands, use_locking=True, **kernel.attrs)
        return self._add(new.after([*self._waits, *effects]))

    def _add(self, new: New) -> Node:
        return self._rewriter.add(self._write.scope, new)

    def _in_full(self, formula: Polynomial, value: Value) -> Value:
        """A kernel does not broadcast. Where there is nothing to broadcast, this copies nothing."""
        tensors = [found for found in formula.atoms() if isinstance(found, Tensor)]
        if any(self._facts.shape(tensor) == self._shape for tensor in tensors):
            return value
        sizes = self._build.integers(self._shape or (), "sizes")
        return self._build.op("BroadcastTo", value, sizes)

    def _scratch(self) -> New:
        attrs = {"dtype": self._dtype, "shape": self._shape, "shared_name": ANONYMOUS_NAME}
        return self._build.op("VarHandleOp", role="scratch", **attrs, **{SCRATCH_ATTR: True})

    def _scatter(self, rows: Rows) -> New:
        build = self._build
        ids: Value = rows.ids
        values: Value = rows.values
        if rows.are_summed:
            # Added one at a time, the many small rows of a common id would be rounded away.
            unique = build.op("Unique", ids)
            zero = build.constant(np.zeros((), as_dtype(rows.ids.dtype).as_numpy_dtype))
            places = build.op(
                "SelectV2", build.op("Less", ids, zero), build.integers(-1, "none"), unique.output(1)
            )
            values = build.op("UnsortedSegmentSum", values, places, build.op("Size", unique))
            ids = build.op("Maximum", unique, zero)
        scaled = build.op("Mul", values, self._value(rows.factor))
        handle = rows.slot.write.inputs[0]
        return build.op("ResourceScatterAdd", handle, ids, scaled).after(self._waits)

    def _value(self, formula: Polynomial) -> Value:
        terms = [self._term(*term) for term in formula.terms.items()] or [self._number(0)]
        return functools.reduce(functools.partial(self._build.op, "AddV2"), terms)

    def _term(self, monomial: Monomial, factor: float) -> Value:
        parts = [self._power(*item) for item in sorted(monomial, key=_place)]
        if factor != 1 or not parts:
            parts.append(self._number(factor))
        return functools.reduce(functools.partial(self._build.op, "Mul"), parts)

    def _power(self, found: Any, power: float) -> Value:
        if power != 1:
            base = self._value(found if isinstance(found, Polynomial) else atom(found))
            if power in _POWER_OPS:
                return self._build.op(_POWER_OPS[power], base)
            return self._build.op("Pow", base, self._number(power))
        if isinstance(found, Slot):
            read = self._build.op("ReadVariableOp", found.write.inputs[0], dtype=self._dtype)
            return read.after([found.write])
        if isinstance(found, Polynomial):
            return self._value(found)
        tensor: Tensor = found.tensor if isinstance(found, Scalar) else found
        return tensor

    def _number(self, value: float) -> New:
        return self._build.constant(np.array(value, as_dtype(self._dtype).as_numpy_dtype))


def _place(item: tuple[Any, float]) -> tuple[int, ...]:
    """A set's own order would change from one process to the next."""
    found = item[0]
    if isinstance(found, Polynomial):
        return min((_place((inner, 1)) for inner in found.atoms()), default=())
    node, port = Tensor(found.write) if isinstance(found, Slot) else getattr(found, "tensor", found)
    return node.serial, port
