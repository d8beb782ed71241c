"""Sums of products of powers. Two spellings of one formula come out as the same polynomial."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

Monomial: TypeAlias = frozenset[tuple[Any, float]]
"""Atoms, each with its power. An atom is anything hashable that stands for a value."""

ONE: Monomial = frozenset()
# Past this it is no formula that a pass knows, and products of sums would grow without bound.
MAX_TERMS = 48
_OWN_ROUNDING = 2**-50


class Polynomial:
    """Immutable, so that one can be an atom of another, as under a root."""

    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        sums: defaultdict[Monomial, float] = defaultdict(float)
        for monomial, number in terms:
            sums[monomial] += number
        self.terms = {monomial: number for monomial, number in sums.items() if number}

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Polynomial:
        return self * number(-1)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial(
            (_product(left, right), a * b)
            for left, a in self.terms.items()
            for right, b in other.terms.items()
        )

    def __truediv__(self, other: Polynomial) -> Polynomial:
        return self * other**-1

    def __pow__(self, power: float) -> Polynomial:
        if power == 2:
            return self * self
        if len(self.terms) == 1:
            [(monomial, factor)] = self.terms.items()
            # The root of a square is not what was squared.
            keeps_sign = factor > 0 and all(own % 2 for _, own in monomial)
            if (keeps_sign or power % 1 == 0) and 1e-60 < abs(factor) < 1e60:
                return Polynomial([(frozenset((a, p * power) for a, p in monomial), factor**power)])
        return atom(self, power)

    def atoms(self) -> set[Any]:
        return {found for monomial in self.terms for found, _ in monomial}

    def as_number(self) -> float | None:
        return self.terms.get(ONE, 0.0) if self.terms.keys() <= {ONE} else None

    def by(self, is_unknown: Callable[[Any], bool]) -> dict[Polynomial, Polynomial]:
        """Each product of unknowns, with its coefficient in the other atoms."""
        found: defaultdict[Polynomial, Polynomial] = defaultdict(Polynomial)
        for monomial, factor in self.terms.items():
            unknowns = frozenset(item for item in monomial if is_unknown(item[0]))
            found[Polynomial([(unknowns, 1)])] += Polynomial([(monomial - unknowns, factor)])
        return dict(found)

    def is_close(self, other: Polynomial, share: float) -> bool:
        """Whether each term is off by at most a share of the other's. None may be extra."""
        least = _OWN_ROUNDING * max(map(abs, other.terms.values()), default=0)
        gaps = (self - other).terms.items()
        return all(abs(gap) <= least + share * abs(other.terms.get(at, 0)) for at, gap in gaps)


def number(value: float) -> Polynomial:
    return Polynomial([(ONE, value)])


def atom(name: Hashable, power: float = 1) -> Polynomial:
    return Polynomial([(frozenset([(name, power)]), 1)])


ARITHMETIC: dict[str, Callable[..., Polynomial]] = {
    "Identity": lambda x: x,
    "Neg": Polynomial.__neg__,
    "Add": Polynomial.__add__,
    "AddV2": Polynomial.__add__,
    "Sub": Polynomial.__sub__,
    "Mul": Polynomial.__mul__,
    "RealDiv": Polynomial.__truediv__,
    "Square": lambda x: x**2,
    "SquaredDifference": lambda x, y: (x - y) ** 2,
    "Sqrt": lambda x: x**0.5,
    "Rsqrt": lambda x: x**-0.5,
    "Reciprocal": lambda x: x**-1,
    "SqrtGrad": lambda y, dy: number(0.5) * dy / y,
    "RsqrtGrad": lambda y, dy: number(-0.5) * dy * y * y * y,
}
"""What each of these ops makes of its inputs."""


def _product(left: Monomial, right: Monomial) -> Monomial:
    if not (left and right):
        return left or right
    powers = dict(left)
    for found, power in right:
        powers[found] = powers.get(found, 0) + power
    return frozenset(item for item in powers.items() if item[1])
