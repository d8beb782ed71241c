"""What a write does to a variable, as a polynomial in its slots, its gradient and some scalars."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import SUM_OPS
from graphwright_rewriters.passes.training._polynomials import (
    ARITHMETIC,
    MAX_TERMS,
    Polynomial,
    atom,
    number,
)
from graphwright_rewriters.passes.training._updates.access_order import AccessOrder, variable_of
from graphwright_rewriters.rewriting import Facts, GraphView, op

WRITE_OPS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_SLOT_WRITE_OPS = (*WRITE_OPS, "ResourceScatterAdd")
_SIGNS = {"Add": 1, "AddV2": 1, "Sub": -1, "AssignAddVariableOp": 1, "AssignSubVariableOp": -1}
_MAX_DEPTH = 16
_INCREMENT = op(SUM_OPS, op("ReadVariableOp", ..., name="read"), "change")


@dataclass(frozen=True)
class Slot:
    """The value that a write leaves in another variable."""

    write: Node


@dataclass(frozen=True)
class Larger:
    """The elementwise maximum of some formulas."""

    of: frozenset[Polynomial]


@dataclass(frozen=True)
class Scalar:
    """A scalar that only the running graph knows. Any other tensor is its own atom."""

    tensor: Tensor


OLD = "the slot's value before its write"


def is_scalar(found: Any) -> bool:
    if isinstance(found, Polynomial):
        return all(map(is_scalar, found.atoms()))
    return isinstance(found, Scalar)


def terms_of(formula: Polynomial) -> dict[Polynomial, Polynomial]:
    """Each product of tensors, with its scalar factor."""
    return formula.by(lambda found: not is_scalar(found))


def atoms_in(formula: Polynomial) -> set[Any]:
    """Also those under a root or a maximum."""
    found = formula.atoms()
    for outer in list(found):
        if isinstance(outer, Polynomial | Larger):
            found.update(*map(atoms_in, outer.of if isinstance(outer, Larger) else [outer]))
    return found


class Formulas:
    """Symbolic evaluation of one variable's update.

    Arithmetic is opened up as far as it involves a slot, or only scales or squares one tensor. It
    stops at `gradient`, if that is given.
    """

    def __init__(
        self, write: Node, order: AccessOrder, facts: Facts, gradient: Tensor | None = None
    ) -> None:
        self.write, self.order, self.facts, self._gradient = write, order, facts, gradient
        self.view = GraphView(facts)
        self.shape = facts.variable_shape(write.inputs[0])
        self.nodes: dict[Node, None] = {}
        """Those that the formulas so far stand for."""
        self.old_reads: dict[Node, None] = {}
        """The reads among them that give a value which the update replaces."""
        self.gradients: dict[Tensor, None] = {}
        """The tensors that may be the gradient, each before those that are made from it."""
        self.change = self._change()
        """What the write adds to the variable."""

    def value_of(self, slot: Slot) -> Polynomial:
        write = slot.write
        if write.op not in WRITE_OPS:
            return atom(slot)
        value = self._formula(write.inputs[1], write)
        return atom(OLD) + number(_SIGNS[write.op]) * value if write.op in _SIGNS else value

    def _change(self) -> Polynomial:
        write = self.write
        value = write.inputs[1]
        if write.op in _SIGNS:
            return number(_SIGNS[write.op]) * self._formula(value, write)
        for match in self.view.matches(_INCREMENT, value.node):
            if variable_of(match.read) and self.order.is_current(match.read, write):
                self.nodes |= {match.root: None, match.read: None}
                self.old_reads[match.read] = None
                return number(_SIGNS[match.root.op]) * self._formula(match.change, write)
        return Polynomial()

    def _formula(self, root: Tensor, write: Node) -> Polynomial:
        known: dict[Tensor, Polynomial] = {}

        def formula(tensor: Tensor, depth: int) -> Polynomial:
            if tensor not in known:
                found = self._leaf(tensor, write)
                if found is None and depth < _MAX_DEPTH and self._is_arithmetic(tensor):
                    operands = [formula(source, depth + 1) for source in tensor.node.inputs]
                    found = _combined(tensor.node.op, operands)
                if found is None:
                    found = atom(tensor)
                else:
                    self.nodes[tensor.node] = None
                if _is_one_tensor(found):
                    self.gradients[tensor] = None
                known[tensor] = found
            return known[tensor]

        return formula(root, 0)

    def _is_arithmetic(self, tensor: Tensor) -> bool:
        node = tensor.node
        is_known = node.op in ARITHMETIC or node.op == "Maximum"
        return is_known and tensor != self._gradient and self.facts.is_plain(node)

    def _leaf(self, tensor: Tensor, write: Node) -> Polynomial | None:
        node, facts = tensor.node, self.facts
        if facts.shape(tensor) == ():
            return self.scalar(tensor)
        if self._is_read(node) and variable_of(node) == variable_of(write):
            if write is self.write or not self.order.is_current(node, write):
                return None
            self.old_reads[node] = None
            return atom(OLD)
        if self._is_read(node):
            writes = [self.order.last_write(node)]
        else:
            writes = [user for user, _ in tensor.uses if user.op == "AssignVariableOp"]
        slots = (w for w in writes if w and w is not write and self.is_slot(w))
        return next((atom(Slot(found)) for found in slots), None)

    def scalar(self, tensor: Tensor) -> Polynomial:
        node = tensor.node
        value = self.facts.constant(tensor) if node.op == "Const" else None
        # Zero stays an atom, since its product with NaN is not zero.
        if value is not None and value.dtype.kind == "f" and value and np.isfinite(value):
            return number(float(value))
        return atom(Scalar(tensor))

    def _is_read(self, node: Node) -> bool:
        return node.op == "ReadVariableOp" and self.facts.is_plain(node) and bool(variable_of(node))

    def is_slot(self, write: Node) -> bool:
        return (
            write.op in _SLOT_WRITE_OPS
            and self.facts.is_plain(write)
            and variable_of(write) not in (None, variable_of(self.write))
            and self.facts.variable_shape(write.inputs[0]) == self.shape
        )


def _combined(kind: str, operands: list[Polynomial]) -> Polynomial | None:
    found = atom(Larger(frozenset(operands))) if kind == "Maximum" else ARITHMETIC[kind](*operands)
    has_state = any(a is OLD or isinstance(a, Slot) for a in atoms_in(found))
    is_open = has_state or _is_one_tensor(found)
    return found if is_open and len(found.terms) <= MAX_TERMS else None


def _is_one_tensor(formula: Polynomial) -> bool:
    """Whether it is a multiple of a tensor, or of its square."""
    factors = [item for monomial in formula.terms for item in monomial if not is_scalar(item[0])]
    return len(formula.terms) == len(factors) == 1 and (
        isinstance(factors[0][0], Tensor) and factors[0][1] in (1, 2)
    )
