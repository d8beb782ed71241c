"""The cells of LSTMs and GRUs, known by their arithmetic.

However a gate is spelled, with one product or several, what it squashes is linear in the cell's
input and state. The weights are read from that, and laid out as the block kernels take them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.serving._slices import axis_slice
from graphwright_rewriters.rewriting import Facts, GraphView
from graphwright_rewriters.rewriting.patterns import constant, op, single_use

_MAX_DEPTH = 6
_LSTM = op(
    "Mul",
    "output_gate",
    single_use(
        op(
            "Tanh",
            op(
                ADD_OPS,
                single_use(op("Mul", "forget_gate", "c")),
                single_use(op("Mul", "input_gate", single_use(op("Tanh", "candidate")))),
                name="new_c",
            ),
        )
    ),
)
_KEPT = op("Sub", constant("one", lambda one: not one.ndim and one == 1), "update_gate")
_GRU = op(
    ADD_OPS,
    single_use(op("Mul", "update_gate", "h")),
    single_use(op("Mul", _KEPT, single_use(op("Tanh", "candidate")))),
)
_RESET = op("Mul", "reset_gate", "h")


@dataclass
class Linear:
    """A sum of products of tensors with matrices and with vectors, and a bias."""

    bias: Array
    matrices: dict[Tensor, Array] = field(default_factory=dict)
    vectors: dict[Tensor, Array] = field(default_factory=dict)
    is_joined: bool = False
    """Whether the operands of its product were concatenated, and so have one batch."""

    def columns(self, part: slice) -> Linear | None:
        matrices = {tensor: matrix[:, part] for tensor, matrix in self.matrices.items()}
        return None if self.vectors else replace(self, bias=self.bias[part], matrices=matrices)

    def plus(self, other: Linear) -> Linear | None:
        if self.matrices.keys() & other.matrices or self.vectors.keys() & other.vectors:
            return None
        matrices, vectors = self.matrices | other.matrices, self.vectors | other.vectors
        is_joined = self.is_joined or other.is_joined
        return Linear(self.bias + other.bias, matrices, vectors, is_joined)


@dataclass
class Cell:
    new_h: Tensor
    operands: list[Tensor]
    """Its input and its state, in the order of the rows of its weights."""
    gates: list[Linear]
    """An LSTM's input, forget, candidate and output, or a GRU's reset, update and candidate."""
    c: Tensor | None = None
    new_c: Tensor | None = None

    @property
    def size(self) -> int:
        return sum(matrix.size for gate in self.gates for matrix in gate.matrices.values())

    @property
    def new_memory(self) -> Tensor:
        """The first of its states to be computed."""
        return self.new_c or self.new_h

    @property
    def is_joined(self) -> bool:
        return all(gate.is_joined for gate in self.gates)

    def with_state(self, h: Tensor) -> Cell:
        return replace(self, operands=sorted(self.operands, key=h.__eq__))

    def weights(self, gates: slice = slice(None)) -> tuple[Array, Array]:
        """The matrix and the bias."""
        parts = self.gates[gates]
        blocks = [[gate.matrices[tensor] for gate in parts] for tensor in self.operands]
        return np.block(blocks), np.concatenate([gate.bias for gate in parts])


class CellFinder:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._view = facts, GraphView(facts, _is_eligible)

    def lstm(self, node: Node) -> Cell | None:
        """The one whose output is this node's."""
        for match in self._view.matches(_LSTM, node):
            squashed = map(self._gate, (match.input_gate, match.forget_gate, match.output_gate))
            gates = [gate for gate in squashed if gate]
            gates[2:2] = filter(None, [self._linear(match.candidate)])
            new_c = Tensor(match.new_c)
            peeped = [{match.c}, {match.c}, set(), {new_c}]
            if len(gates) == 4 and self._fit(node, gates, match.c):
                found = [set(gate.vectors) for gate in gates]
                if found == peeped or not any(found):
                    return Cell(Tensor(node), list(gates[0].matrices), gates, match.c, new_c)
        return None

    def gru(self, node: Node) -> Cell | None:
        """One that resets its state before the product, which is the form that the kernel has."""
        for match in self._view.matches(_GRU, node):
            update, candidate = self._gate(match.update_gate), self._linear(match.candidate)
            operands = candidate.matrices if candidate else {}
            resets = (m for t in operands for m in self._view.matches(_RESET, t.node))
            reset = next((each for each in resets if each.h == match.h), None)
            if update and candidate and reset and (gate := self._gate(reset.reset_gate)):
                renamed = {match.h if t.node is reset.root else t: m for t, m in operands.items()}
                gates = [gate, update, replace(candidate, matrices=renamed)]
                is_plain = len(operands) == 2 and not any(gate.vectors for gate in gates)
                if is_plain and match.h in renamed and self._fit(node, gates, match.h):
                    return Cell(Tensor(node), list(renamed), gates).with_state(match.h)
        return None

    def _fit(self, node: Node, gates: Sequence[Linear], state: Tensor) -> bool:
        """Each gate has every operand, or a NaN would get where it did not."""
        width, operands = self._width(Tensor(node)), gates[0].matrices.keys()
        return (
            len(operands) == 2
            and self._width(state) == width
            and all(g.matrices.keys() == operands and len(g.bias) == width for g in gates)
        )

    def _gate(self, tensor: Tensor) -> Linear | None:
        """What a sigmoid squashes, which may be split after it."""
        source, part = self._columns(tensor) or (tensor, None)
        is_gate = source.node.op == "Sigmoid" and self._view.allows(source.node)
        found = self._linear(source.node.inputs[0]) if is_gate else None
        return found.columns(part) if found and part else found

    def _linear(self, tensor: Tensor, depth: int = _MAX_DEPTH) -> Linear | None:
        node, width = tensor.node, self._width(tensor)
        if not (width and depth and self._view.allows(node)):
            return None
        if columns := self._columns(tensor):
            found = self._linear(columns[0], depth - 1)
            return found and found.columns(columns[1])
        if node.op == "MatMul":
            return self._product(node, width)
        if node.op == "Mul":
            for data, factors in (node.inputs, node.inputs[::-1]):
                if (vector := self._vector(factors, width)) is not None:
                    is_wide = self._width(data) == width
                    return (
                        Linear(np.zeros_like(vector), vectors={data: vector}) if is_wide else None
                    )
        if node.op not in ADD_OPS and node.op != "BiasAdd":
            return None
        first, second = self._terms(node.inputs, width, depth - 1)
        return first and second and first.plus(second)

    def _terms(self, tensors: Iterable[Tensor], width: int, depth: int) -> Iterable[Linear | None]:
        for tensor in tensors:
            if (vector := self._vector(tensor, width)) is not None:
                yield Linear(vector)
            else:
                yield self._linear(tensor, depth) if self._width(tensor) == width else None

    def _product(self, node: Node, width: int) -> Linear | None:
        data, weights = node.inputs[0], self._facts.weights(node.inputs[1])
        if weights is None or weights.ndim != 2 or node.attr("transpose_a"):
            return None
        weights = weights.T if node.attr("transpose_b") else weights
        joint = data.node.inputs if data.node.op == "ConcatV2" else ()
        is_joined = len(joint) == 3 and self._facts.constant(joint[2]) in (1, -1)
        operands = joint[:2] if is_joined and self._view.allows(data.node) else [data]
        widths = [self._width(tensor) or 0 for tensor in operands]
        if not all(widths) or sum(widths) != len(weights) or len(set(operands)) < len(operands):
            return None
        matrices = dict(zip(operands, np.split(weights, widths[:-1]), strict=True))
        return Linear(np.zeros(width, np.float32), matrices, is_joined=len(operands) > 1)

    def _columns(self, tensor: Tensor) -> tuple[Tensor, slice] | None:
        """The matrix of which it is some."""
        node, port = tensor
        if not self._view.allows(node) or not (width := self._width(tensor)):
            return None
        if node.op == "Split" and self._facts.constant(node.inputs[0]) in (1, -1):
            return node.inputs[1], slice(port * width, (port + 1) * width)
        if node.op == "SplitV" and self._facts.constant(node.inputs[2]) in (1, -1):
            earlier = list(map(self._width, node.outputs[:port]))
            start = sum(filter(None, earlier))
            return None if None in earlier else (node.inputs[0], slice(start, start + width))
        part = axis_slice(node, self._facts)
        is_columns = part and part.axis == 1 and not part.shrinks
        return (node.inputs[0], slice(part.start, part.stop)) if part and is_columns else None

    def _vector(self, tensor: Tensor, width: int) -> Array | None:
        value = self._facts.constant(tensor)
        fits = value is not None and value.shape in ((), (width,), (1, width))
        return np.broadcast_to(value, (1, width))[0] if value is not None and fits else None

    def _width(self, tensor: Tensor) -> int | None:
        shape = self._facts.shape(tensor) or ()
        return shape[1] if len(shape) == 2 else None


def _is_eligible(node: Node, facts: Facts) -> bool:
    return (
        facts.is_plain(node)
        and set(node.output_dtypes or ()) == {DT_FLOAT}
        and not (node.controls or facts.reads_reference(node) or is_compiled(node.proto))
    )
