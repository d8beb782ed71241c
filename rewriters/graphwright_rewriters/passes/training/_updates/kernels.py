"""The kernel that does what some formulas say, if there is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.passes.training._polynomials import Polynomial, atom, number
from graphwright_rewriters.passes.training._updates.forms import (
    ONE,
    ZERO,
    NoMatchError,
    Recurrence,
    average,
    fraction,
    is_tensor,
    recurrence,
    require,
    root_plus_epsilon,
    sole_slot,
    sole_term,
)
from graphwright_rewriters.passes.training._updates.formulas import (
    OLD,
    WRITE_OPS,
    Formulas,
    Larger,
    Slot,
    atoms_in,
    terms_of,
)
from graphwright_rewriters.rewriting import Declined

DESCENT = "ResourceApplyGradientDescent"
# A kernel takes the decay, and works out 1 - decay for itself. That may be off by this share.
_RATE_ERROR = 2**-14
# At these sizes a CPU kernel hands its work to other threads, and waking them costs the gain.
_SLOW_ADAM_SIZES = range(1 << 9, 1 << 17)
_SLOW_SIZES = range(3 << 14, 1 << 17)
_TOO_SLOW = "at this size the kernel is slower on a CPU"


class SparseRows(NamedTuple):
    """Rows to add to a slot, times a factor."""

    slot: Slot
    ids: Tensor
    values: Tensor
    factor: Polynomial
    decaying_write: Node | None
    """The slot's other write. With none, the rows are summed by id, and negative ids dropped."""


@dataclass
class Kernel:
    """A fused optimizer kernel, and the operands with which it does an update."""

    name: str
    op: str
    slots: Sequence[Slot]
    operands: Sequence[Polynomial]
    """The inputs after the slots: scalars, and the gradient."""
    attrs: dict[str, Any] = field(default_factory=dict)
    gradient_index: int = -1
    rows: Sequence[SparseRows] = ()
    """They are added before the kernel runs."""
    sums: Sequence[Recurrence] = ()
    """Sums and moving averages, each of which is brought up to date before the kernel runs."""

    def all_slots(self) -> list[Slot]:
        return list(dict.fromkeys([*self.slots, *(found.slot for found in self.sums)]))

    def slot_writes(self) -> list[Node]:
        earlier = filter(None, (rows.decaying_write for rows in self.rows))
        return [*(slot.write for slot in self.all_slots()), *earlier]

    def sources(self) -> set[Node]:
        """The nodes whose values it takes."""
        formulas = [*self.operands, *(rows.factor for rows in self.rows)]
        formulas += (part for found in self.sums for part in (found.weight, found.term))
        parts = [getattr(part, "tensor", part) for f in formulas for part in atoms_in(f)]
        parts += (tensor for rows in self.rows for tensor in (rows.ids, rows.values))
        return {tensor.node for tensor in parts if isinstance(tensor, Tensor)}


def find_kernel(formulas: Formulas, *, for_cpu: bool) -> Kernel | Declined:
    size = (element_count(formulas.shape) or 0) if for_cpu else 0
    reasons: list[str] = []
    for recognise in (_descent, _momentum, _adam, _adam_on_rows, _rmsprop, _adagrad, _in_parts):
        try:
            kernel = recognise(formulas)
        except NoMatchError as error:
            reasons += error.args
            continue
        if size not in _slow_sizes(kernel):
            return kernel
        reasons.append(_TOO_SLOW)
    return Declined(reasons[0] if reasons else "no kernel of TensorFlow's has its algebra")


def _slow_sizes(kernel: Kernel) -> range:
    if kernel.op == "ResourceApplyAdam" and not any(rows.decaying_write for rows in kernel.rows):
        return _SLOW_ADAM_SIZES
    return _SLOW_SIZES if "RMSProp" in kernel.op or kernel.attrs.get("use_nesterov") else range(0)


def _descent(formulas: Formulas) -> Kernel:
    """change = -rate * g"""
    g, factor = sole_term(formulas.change)
    require(is_tensor(g))
    return Kernel("gradient descent", DESCENT, [], [-factor, g])


def _momentum(formulas: Formulas) -> Kernel:
    """m = decay * m + weight * g, and the change is in step with m, or with its next value."""
    m, decay, weight, g = recurrence(formulas, sole_slot(formulas.change))
    require(is_tensor(g))
    for is_nesterov, direction in ((False, atom(m)), (True, decay * atom(m) + weight * g)):
        attrs = {"use_nesterov": is_nesterov}
        if formulas.change == direction:
            operands = [-weight, g, decay]
            return Kernel("momentum", "ResourceApplyKerasMomentum", [m], operands, attrs, 1)
        factor = terms_of(formulas.change).get(g if is_nesterov else atom(m), ZERO)
        if weight == ONE and formulas.change.is_close(factor * direction, 0):
            return Kernel("momentum", "ResourceApplyMomentum", [m], [-factor, g, decay], attrs, 1)
    raise NoMatchError


def _adam(formulas: Formulas) -> Kernel:
    """change = -rate * m / (sqrt(v) + epsilon), where m and v are averages of g and its square."""
    kernel = _adam_without_decays(formulas)
    m, v = (average(formulas, slot) for slot in kernel.slots[:2])
    require(is_tensor(m.term) and v.term == m.term**2)
    return _with_decays(kernel, [_decay_for(part.weight, formulas) for part in (m, v)], m.term)


def _adam_on_rows(formulas: Formulas) -> Kernel:
    """Both slots decay and gain some rows. So the rows go in first, and the gradient is zero.

    Keras 3 squares each row of an embedding's gradient before it sums those of one id, so the
    kernel's own square of the whole gradient would be another update.
    """
    kernel = _adam_without_decays(formulas)
    decays, kernel.rows = zip(*(_rows(formulas, slot) for slot in kernel.slots[:2]), strict=True)
    return _with_decays(kernel, decays, ZERO)


def _adam_without_decays(formulas: Formulas) -> Kernel:
    change = fraction(formulas.change)
    m, (v, rate, epsilon) = sole_slot(change.numerator), root_plus_epsilon(change)
    value = formulas.value_of(v)
    for other in atoms_in(value):
        if isinstance(other, Slot) and value == atom(Larger(frozenset([atom(OLD), atom(other)]))):
            return Kernel("Adam", "ResourceApplyAdamWithAmsgrad", [m, other, v], [rate, epsilon])
    return Kernel("Adam", "ResourceApplyAdam", [m, v], [rate, epsilon])


def _with_decays(kernel: Kernel, decays: Sequence[Polynomial], g: Polynomial) -> Kernel:
    """The rate has the correction for bias in it, so powers of zero turn the kernel's own off."""
    rate, epsilon = kernel.operands
    kernel.operands = [ZERO, ZERO, rate, *decays, epsilon, g]
    return kernel


def _rows(formulas: Formulas, slot: Slot) -> tuple[Polynomial, SparseRows]:
    """A slot's decay, and the rows that give it its new value if they are added before that."""
    facts, before = formulas.facts, None
    if slot.write.op in WRITE_OPS:
        _, decay, weight, term = recurrence(formulas, slot)
        require(is_tensor(term))
        [total] = term.atoms()
        require(total.node.op == "UnsortedSegmentSum" and facts.is_plain(total.node))
        values, ids, _ = total.node.inputs
        require(facts.shape(total) == formulas.shape and len(facts.shape(ids) or ()) == 1)
    else:
        before = formulas.order.last_write(slot.write)
        if before is None or not formulas.is_slot(before):
            raise NoMatchError
        term, decay = sole_term(formulas.value_of(Slot(before)))
        require(term == atom(OLD))
        (_, ids, values), weight = slot.write.inputs, ONE
    require(0.5 <= (decay.as_number() or 0) < 1)
    decay = _decay_for(ONE - decay, formulas)
    return decay, SparseRows(slot, ids, values, weight / decay, before)


def _rmsprop(formulas: Formulas) -> Kernel:
    """m = momentum * m + rate * g / sqrt(v - mean ** 2 + epsilon), and change = -m"""
    m, momentum, weight, step = recurrence(formulas, sole_slot(formulas.change))
    rate, g, divisor, power = fraction(-weight * step)
    require(formulas.change == -atom(m) and is_tensor(g) and power == -0.5)
    terms = terms_of(divisor)
    epsilon = terms.pop(ONE, ZERO)
    v = sole_slot(next((term for term, factor in terms.items() if factor == ONE), ZERO))
    squares = average(formulas, v)
    require(terms.pop(atom(v), None) is not None and squares.term == g**2)
    operands = [rate, _decay_for(squares.weight, formulas), momentum, epsilon, g]
    if not terms:
        return Kernel("RMSprop", "ResourceApplyRMSProp", [v, m], operands)
    mean = average(formulas, sole_slot(next(iter(terms))))
    require(terms == {atom(mean.slot, 2): -ONE} and (mean.weight, mean.term) == (squares.weight, g))
    return Kernel("RMSprop", "ResourceApplyCenteredRMSProp", [mean.slot, v, m], operands)


def _adagrad(formulas: Formulas) -> Kernel:
    """change = -rate * g / (sqrt(v) + epsilon), where v is the sum of the squares of g."""
    change = fraction(formulas.change)
    g, (v, rate, epsilon) = change.numerator, root_plus_epsilon(change)
    require(is_tensor(g) and formulas.value_of(v) == atom(OLD) + g**2)
    return Kernel("Adagrad", "ResourceApplyAdagradV2", [v], [rate, epsilon, g])


def _in_parts(formulas: Formulas) -> Kernel:
    """A fraction of sums and averages, in a small kernel for each and one for the variable."""
    change = fraction(formulas.change)
    slots = (found for found in atoms_in(formulas.change) if isinstance(found, Slot))
    sums = [recurrence(formulas, slot) for slot in sorted(slots, key=lambda s: s.write.serial)]
    averages = [average(formulas, s.slot) for s in sums if (s.decay, s.weight) != (ONE, ONE)]
    require(bool(sums) and all(is_tensor(s.term) or is_tensor(s.term, 2) for s in sums))
    require(not any(isinstance(found, Larger) for found in atoms_in(formulas.change)))
    name = "Adam" if not is_tensor(change.numerator) else "RMSprop" if averages else "Adagrad"
    if change.power == -0.5:
        step = change.numerator * change.divisor**-0.5
        return Kernel(name, DESCENT, [], [change.rate, step], sums=sums)
    v, rate, epsilon = root_plus_epsilon(change)
    operands, attrs = [rate, epsilon, change.numerator], {"update_slots": False}
    return Kernel(name, "ResourceApplyAdagradV2", [v], operands, attrs, sums=sums)


def _decay_for(weight: Polynomial, formulas: Formulas) -> Polynomial:
    rate = weight.as_number()
    if rate is None:
        return ONE - weight
    decay = float(np.float32(1 - rate)) if formulas.write.attr("dtype") == DT_FLOAT else 1 - rate
    if abs(1 - decay - rate) > _RATE_ERROR * abs(rate):
        raise NoMatchError("its decay is so near to 1 that the kernel would round it to another")
    return number(decay)
