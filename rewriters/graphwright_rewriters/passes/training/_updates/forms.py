"""Taking formulas apart into the forms of which optimizers are made."""

from __future__ import annotations

from typing import NamedTuple

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.passes.training._polynomials import Polynomial, atom, number
from graphwright_rewriters.passes.training._updates.formulas import (
    OLD,
    Formulas,
    Scalar,
    Slot,
    terms_of,
)
from graphwright_rewriters.rewriting import op

ONE, ZERO = number(1), Polynomial()
# A decay and its complement are rounded apart, each by up to half of this.
_ROUNDING = 2**-23
_COMPLEMENT = op("Sub", "one", "decay")


class NoMatchError(Exception):
    """Its argument, if it has one, says more than that the algebra is another."""


class Recurrence(NamedTuple):
    """slot = decay * slot + weight * term"""

    slot: Slot
    decay: Polynomial
    weight: Polynomial
    term: Polynomial


class Fraction(NamedTuple):
    """change = -rate * numerator * divisor ** power, where the power is negative."""

    rate: Polynomial
    numerator: Polynomial
    divisor: Polynomial
    power: float


def recurrence(formulas: Formulas, slot: Slot) -> Recurrence:
    terms = terms_of(formulas.value_of(slot))
    decay = terms.pop(atom(OLD), ZERO)
    require(bool(decay) and len(terms) == 1)
    [(term, weight)] = terms.items()
    return Recurrence(slot, decay, weight, term)


def average(formulas: Formulas, slot: Slot) -> Recurrence:
    """One whose decay and weight add up to 1."""
    found = recurrence(formulas, slot)
    total = _opened(found.decay, formulas) + _opened(found.weight, formulas)
    require(total.is_close(ONE, _ROUNDING))
    return found


def fraction(change: Polynomial) -> Fraction:
    term, factor = sole_term(change)
    [monomial] = term.terms
    require(len(monomial) == 2)
    (base, power), (numerator, own) = sorted(monomial, key=lambda item: item[1])
    require(own == 1 and power in (-1, -0.5))
    divisor = base if isinstance(base, Polynomial) else atom(base)
    return Fraction(-factor, atom(numerator), divisor, power)


def root_plus_epsilon(found: Fraction) -> tuple[Slot, Polynomial, Polynomial]:
    """The slot, the rate and epsilon, of a fraction over `sqrt(slot) + epsilon`."""
    terms, slot = terms_of(found.divisor), sole_slot(found.divisor)
    require(found.power == -1 and terms.keys() == {atom(slot, 0.5), ONE})
    weight = terms[atom(slot, 0.5)]
    # A scalar that the graph did not divide by may be zero.
    require(len(weight.terms) == 1 and all(p < 0 for term in weight.terms for _, p in term))
    return slot, found.rate / weight, terms[ONE] / weight


def sole_term(formula: Polynomial) -> tuple[Polynomial, Polynomial]:
    terms = terms_of(formula)
    require(len(terms) == 1)
    return terms.popitem()


def sole_slot(formula: Polynomial) -> Slot:
    slots = [found for found in formula.atoms() if isinstance(found, Slot)]
    require(len(slots) == 1)
    return slots[0]


def is_tensor(term: Polynomial, power: int = 1) -> bool:
    return any(isinstance(found, Tensor) and term == atom(found, power) for found in term.atoms())


def require(condition: bool) -> None:
    if not condition:
        raise NoMatchError


def _opened(factor: Polynomial, formulas: Formulas) -> Polynomial:
    """A scalar that is `1 - decay` as that difference."""
    [found, *others] = factor.atoms() or [None]
    if others or not isinstance(found, Scalar) or factor != atom(found):
        return factor
    match = formulas.view.find(_COMPLEMENT, found.tensor.node)
    if not match or formulas.scalar(match.one) != ONE:
        return factor
    return ONE - formulas.scalar(match.decay)
