"""The kernel that does what some formulas say, if there is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.passes.training._polynomials import Polynomial, atom, number
from graphwright_rewriters.passes.training._updates.formulas import (
    OLD,
    WRITE_OPS,
    Formulas,
    Larger,
    Scalar,
    Slot,
    atoms_in,
    terms_of,
)
from graphwright_rewriters.rewriting import Declined

_ONE, _ZERO = number(1), Polynomial()
# A decay and its complement are rounded apart, each by up to half of this.
_ROUNDING = 2**-23
# A kernel takes the decay, and works out 1 - decay for itself. That may be off by this share.
_RATE_ERROR = 2**-14
_NO_KERNEL = Declined("no kernel of TensorFlow's has its algebra")


class Rows(NamedTuple):
    """Rows to add to a slot, times a factor, before the kernel runs."""

    slot: Slot
    ids: Tensor
    values: Tensor
    factor: Polynomial
    are_summed: bool
    """Whether those of one id are added up first, and those of a negative id dropped."""


@dataclass
class Kernel:
    name: str
    op: str
    slots: Sequence[Slot | None]
    """None for one that the kernel needs and the optimizer lacks, and whose value plays no part."""
    operands: Sequence[Polynomial]
    """The inputs after the slots: scalars, and the gradient."""
    attrs: dict[str, bool] = field(default_factory=dict)
    gradient_index: int = -1
    rows: Sequence[Rows] = ()
    earlier_writes: Sequence[Node] = ()
    """Those that it does too, besides the last of the variable and of each slot."""

    def sources(self) -> set[Node]:
        """The nodes whose values it takes."""
        formulas = (*self.operands, *(rows.factor for rows in self.rows))
        found = [getattr(part, "tensor", part) for f in formulas for part in atoms_in(f)]
        found += (tensor for rows in self.rows for tensor in (rows.ids, rows.values))
        return {tensor.node for tensor in found if isinstance(tensor, Tensor)}


class _NoMatchError(Exception):
    """Its argument, if it has one, says more than that the algebra is another."""


def find_kernel(formulas: Formulas) -> Kernel | Declined:
    reasons = []
    for recognise in (_descent, _momentum, _adam, _scaled_by_root):
        try:
            return recognise(formulas)
        except _NoMatchError as error:
            reasons += error.args
    return Declined(reasons[0]) if reasons else _NO_KERNEL


def _descent(formulas: Formulas) -> Kernel:
    """change = -rate * g"""
    g, factor = _sole_term(formulas.change)
    _require(_is_tensor(g))
    return Kernel("gradient descent", "ResourceApplyGradientDescent", [], [-factor, g])


def _momentum(formulas: Formulas) -> Kernel:
    """m = decay * m + weight * g, and the change is in step with m, or with its next value."""
    m = _sole_slot(formulas.change)
    decay, weight, g = _recurrence(formulas, m)
    _require(_is_tensor(g))
    for is_nesterov, direction in ((False, atom(m)), (True, decay * atom(m) + weight * g)):
        attrs = {"use_nesterov": is_nesterov}
        if formulas.change == direction:
            operands = [-weight, g, decay]
            return Kernel("momentum", "ResourceApplyKerasMomentum", [m], operands, attrs, 1)
        factor = terms_of(formulas.change).get(g if is_nesterov else atom(m), _ZERO)
        if weight == _ONE and formulas.change.is_close(factor * direction, 1e-12):
            return Kernel("momentum", "ResourceApplyMomentum", [m], [-factor, g, decay], attrs, 1)
    raise _NoMatchError


def _adam(formulas: Formulas) -> Kernel:
    """change = -rate * m / (sqrt(v) + epsilon), where m and v are averages of g and its square."""
    m, divisor, power, factor = _fraction(formulas.change)
    _require(isinstance(m, Slot))
    assert isinstance(m, Slot)
    v, weight, epsilon = _root_plus_epsilon(divisor, power)
    slots, op = [m, v], "ResourceApplyAdam"
    if v.write.op in WRITE_OPS and (inner := _running_maximum(formulas, v)):
        slots, op = [m, inner, v], "ResourceApplyAdamWithAmsgrad"
    # The rate has the correction for bias in it, so the kernel's own is turned off.
    kernel = Kernel("Adam", op, slots, [])
    if (sparse := _sparse_decays(formulas, slots[:2], kernel)) is not None:
        decays, g = sparse, _ZERO
    else:
        (first, g), (second, square) = (_average(formulas, slot) for slot in slots[:2])
        _require(_is_tensor(g) and square == g**2)
        decays = [first, second]
    kernel.operands = [_ZERO, _ZERO, -factor / weight, *decays, epsilon / weight, g]
    return kernel


def _scaled_by_root(formulas: Formulas) -> Kernel:
    """RMSprop and Adagrad, which divide the gradient by the root of its past squares."""
    change, momentum, keeps = formulas.change, None, _ZERO
    if len(change.atoms()) == 1 and change == -atom(momentum := _sole_slot(change)):
        keeps, weight, step = _recurrence(formulas, momentum)
        change = -weight * step
    else:
        momentum = None
    g, divisor, power, factor = _fraction(change)
    _require(isinstance(g, Tensor))
    if power == -0.5:
        return _epsilon_under_root(formulas, atom(g), divisor, -factor, momentum, keeps)
    _require(momentum is None)
    v, weight, epsilon = _root_plus_epsilon(divisor, power)
    rate, epsilon = -factor / weight, epsilon / weight
    if formulas.value_of(v) == atom(OLD) + atom(g, 2):
        return Kernel("Adagrad", "ResourceApplyAdagradV2", [v], [rate, epsilon, atom(g)])
    decay, square = _average(formulas, v)
    _require(square == atom(g, 2))
    operands = [_ZERO, _ZERO, rate, _ZERO, decay, epsilon, atom(g)]
    return Kernel("RMSprop", "ResourceApplyAdam", [None, v], operands)


def _epsilon_under_root(
    formulas: Formulas,
    g: Polynomial,
    divisor: Polynomial,
    rate: Polynomial,
    momentum: Slot | None,
    keeps: Polynomial,
) -> Kernel:
    terms = terms_of(divisor)
    epsilon = terms.pop(_ONE, _ZERO)
    v = _sole_slot(next((term for term, factor in terms.items() if factor == _ONE), _ZERO))
    _require(terms.pop(atom(v), None) is not None)
    if not terms and not momentum and formulas.value_of(v) == atom(OLD) + g**2:
        # Adagrad's kernels add epsilon after the root, so only the last ops are replaced.
        return Kernel("Adagrad", "ResourceApplyGradientDescent", [], [rate, g * divisor**-0.5])
    decay, square = _average(formulas, v)
    _require(square == g**2)
    operands = [rate, decay, keeps, epsilon, g]
    if not terms:
        return Kernel("RMSprop", "ResourceApplyRMSProp", [v, momentum], operands)
    mean = _sole_slot(next(iter(terms)))
    _require(terms == {atom(mean, 2): -_ONE} and _average(formulas, mean) == (decay, g))
    return Kernel("RMSprop", "ResourceApplyCenteredRMSProp", [mean, v, momentum], operands)


def _fraction(change: Polynomial) -> tuple[object, Polynomial, float, Polynomial]:
    """The parts of `factor * numerator * divisor ** power`, where the power is negative."""
    term, factor = _sole_term(change)
    [monomial] = term.terms
    _require(len(monomial) == 2)
    (divisor, power), (numerator, own) = sorted(monomial, key=lambda item: item[1])
    _require(own == 1 and power < 0)
    return numerator, divisor if isinstance(divisor, Polynomial) else atom(divisor), power, factor


def _root_plus_epsilon(divisor: Polynomial, power: float) -> tuple[Slot, Polynomial, Polynomial]:
    """The parts of `weight * sqrt(slot) + epsilon`."""
    terms, slot = terms_of(divisor), _sole_slot(divisor)
    if power == -0.5 and terms.keys() == {atom(slot), _ONE}:
        raise _NoMatchError("its epsilon is under the root, and that of Adam's kernel is not")
    _require(power == -1 and terms.keys() == {atom(slot, 0.5), _ONE})
    return slot, terms[atom(slot, 0.5)], terms[_ONE]


def _running_maximum(formulas: Formulas, slot: Slot) -> Slot | None:
    """The other slot, of which this one keeps the largest value."""
    value = formulas.value_of(slot)
    others = [found for found in atoms_in(value) if isinstance(found, Slot)]
    fits = others and value == atom(Larger(frozenset([atom(OLD), atom(others[0])])))
    return others[0] if fits else None


def _recurrence(formulas: Formulas, slot: Slot) -> tuple[Polynomial, Polynomial, Polynomial]:
    """The parts of `slot = decay * slot + weight * term`."""
    terms = terms_of(formulas.value_of(slot))
    decay = terms.pop(atom(OLD), _ZERO)
    _require(bool(decay) and len(terms) == 1)
    [(term, weight)] = terms.items()
    return decay, weight, term


def _average(formulas: Formulas, slot: Slot) -> tuple[Polynomial, Polynomial]:
    """The decay of a moving average, and what it is an average of."""
    decay, weight, term = _recurrence(formulas, slot)
    total = _opened(decay, formulas) + _opened(weight, formulas)
    _require(total.is_close(_ONE, _ROUNDING))
    rate = weight.as_number()
    return decay if rate is None else _decay_for(rate, formulas), term


def _decay_for(rate: float, formulas: Formulas) -> Polynomial:
    is_single = formulas.write.attr("dtype") == DT_FLOAT
    decay = float(np.float32(1 - rate)) if is_single else 1 - rate
    if abs(1 - decay - rate) > _RATE_ERROR * abs(rate):
        raise _NoMatchError("its decay is so near to 1 that a kernel would round it to another")
    return number(decay)


def _opened(factor: Polynomial, formulas: Formulas) -> Polynomial:
    """A scalar that is `1 - decay` as that difference."""
    [found, *others] = factor.atoms() or [None]
    if others or not isinstance(found, Scalar) or factor != atom(found):
        return factor
    node, facts = found.tensor.node, formulas.facts
    if node.op != "Sub" or not facts.is_plain(node) or facts.constant(node.inputs[0]) != 1:
        return factor
    return _ONE - formulas.scalar(node.inputs[1])


def _sparse_decays(
    formulas: Formulas, slots: Sequence[Slot], kernel: Kernel
) -> list[Polynomial] | None:
    """Where both slots decay and then gain some rows, give the kernel those rows to add first.

    Keras squares each row of an embedding's gradient before it sums those of one id. So the
    kernel's own square of the dense gradient would be another update.
    """
    decays, rows, earlier = [], [], []
    for slot in slots:
        write = slot.write
        if write.op == "ResourceScatterAdd":
            before = formulas.history.last_write(write)
            _require(before is not None and before.op in WRITE_OPS)
            assert before
            term, decay = _sole_term(formulas.value_of(Slot(before)))
            _require(term == atom(OLD))
            ids, values, weight = write.inputs[1], write.inputs[2], _ONE
            earlier.append(before)
        else:
            decay, weight, term = _recurrence(formulas, slot)
            if not _is_sum_of_rows(term, formulas):
                return None
            values, ids, _ = term.atoms().pop().node.inputs
        kept = decay.as_number() or 0
        _require(0.5 <= kept < 1)
        decays.append(_decay_for(1 - kept, formulas))
        rows.append(Rows(slot, ids, values, weight / decays[-1], write.op in WRITE_OPS))
    kernel.rows, kernel.earlier_writes = rows, earlier
    return decays


def _is_sum_of_rows(term: Polynomial, formulas: Formulas) -> bool:
    if not _is_tensor(term):
        return False
    tensor, facts = term.atoms().pop(), formulas.facts
    return (
        tensor.node.op == "UnsortedSegmentSum"
        and facts.is_plain(tensor.node)
        and facts.shape(tensor) == formulas.shape
        and len(facts.shape(tensor.node.inputs[1]) or ()) == 1
    )


def _sole_term(formula: Polynomial) -> tuple[Polynomial, Polynomial]:
    terms = terms_of(formula)
    _require(len(terms) == 1)
    return terms.popitem()


def _sole_slot(formula: Polynomial) -> Slot:
    slots = [found for found in formula.atoms() if isinstance(found, Slot)]
    _require(len(slots) == 1)
    return slots[0]


def _is_tensor(term: Polynomial) -> bool:
    return any(isinstance(found, Tensor) and term == atom(found) for found in term.atoms())


def _require(condition: bool) -> None:
    if not condition:
        raise _NoMatchError
