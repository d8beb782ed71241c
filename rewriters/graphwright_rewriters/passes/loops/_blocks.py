"""TensorFlow's block kernels, which run a cell or a whole sequence as one op."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_INT64

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.marks import GUARD_ATTR
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.loops._cells import Cell
from graphwright_rewriters.passes.loops._versions import Guard
from graphwright_rewriters.passes.serving._base import runs_on_cpu
from graphwright_rewriters.rewriting import Builder, Facts, New, Rewriter, Value

_C_PORT, _H_PORT, _GRU_PORT = 1, 6, 3
# On a larger state the kernels wake other threads for each gate, which costs more than it saves.
_MAX_STATE = 2048
# They lay their weights out anew in each step, which is too slow for more.
_MAX_WEIGHTS = 1 << 17
_TOO_WIDE = "a cell this wide is quicker as separate ops"
TOO_MANY_ROWS = "a batch this large is quicker as separate ops"
MAY_BE_LARGE = "its batch is open, and a large one is quicker as separate ops"


def most_rows(cell: Cell) -> int:
    """The largest batch on which a kernel gains."""
    return _MAX_STATE // len(cell.gates[0].bias)


def known_rows(cell: Cell, facts: Facts) -> int | None:
    return (facts.shape(cell.new_h) or (None,))[0]


def fits_kernel(cell: Cell, rewriter: Rewriter) -> bool:
    node, rows = cell.new_h.node, known_rows(cell, rewriter.facts)
    if cell.size > _MAX_WEIGHTS or (rows or 0) > most_rows(cell):
        rewriter.declined(node, _TOO_WIDE if cell.size > _MAX_WEIGHTS else TOO_MANY_ROWS)
        return False
    return runs_on_cpu(node)


def small_batch(state: Tensor, cell: Cell) -> Guard:
    build, most = Builder(cell.new_h.node), most_rows(cell)
    fits = build.op("LessEqual", build.size(state, 0), build.integers(most, "most"))
    return Guard(fits, most + 1)


class Blocks:
    """The steps of an unrolled layer share their weights."""

    def __init__(self) -> None:
        self._constants: dict[Hashable, New] = {}

    def lstm(self, cell: Cell, steps: Value, x: Value, h: Value, c: Value) -> tuple[New, New]:
        """The output and the memory after each step. Rows past `steps` are zeros."""
        build, (matrix, bias) = Builder(cell.new_h.node), cell.weights()
        gates = cell.gates[:2] + cell.gates[3:]
        peepholes = (next(iter(g.vectors.values()), np.zeros_like(g.bias)) for g in gates)
        weights = (self._constant(cell, value) for value in (matrix, *peepholes, bias))
        block = build.op(
            "BlockLSTMV2",
            *(build.op("Cast", steps, DstT=DT_INT64), x, c, h, *weights),
            use_peephole=bool(gates[0].vectors),
        )
        # TensorFlow's gradient of it is that of version 1, whose gates are in another order.
        marks: dict[str, Any] = {GUARD_ATTR: True, "message": "BlockLSTMV2's gradient is wrong."}
        outputs, memories = (
            build.op("PreventGradient", block.output(port), **marks) for port in (_H_PORT, _C_PORT)
        )
        return outputs, memories

    def gru(self, cell: Cell, x: Value, h: Value) -> Value:
        gates, candidate = cell.weights(slice(2)), cell.weights(slice(2, None))
        weights = (
            self._constant(cell, v) for pair in zip(gates, candidate, strict=True) for v in pair
        )
        build = Builder(cell.new_h.node)
        return build.op("GRUBlockCell", x, h, *weights).output(_GRU_PORT)

    def _constant(self, cell: Cell, value: Array) -> New:
        node = cell.new_h.node
        new = Builder(node).constant(np.ascontiguousarray(value), DT_FLOAT, "weights")
        return self._constants.setdefault((node.scope, value.shape, value.tobytes()), new)
