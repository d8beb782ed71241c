"""The Pareto frontier: the mixes of precisions that no other beats in both time and harm.

Layers are taken as a chain, in the order in which they run. A change of precision between
neighbours costs the time of converting, so the frontier grows by dynamic programming along it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphwright_rewriters.graph.context import Precision
from graphwright_rewriters.graph.values import Array

_MOST_POINTS = 512
_PRECISIONS = list(Precision)


@dataclass
class Cost:
    """That of one layer in one precision. Times are shares of the model's in float32."""

    entry: float = 0
    body: float = 0
    exit: float = 0
    harm: float = 0
    """The square of the error that it causes by itself. Those of several layers about add up."""


Costs = Mapping[str, Mapping[Precision, Cost]]


class Point(NamedTuple):
    time: float
    harm: float
    precisions: tuple[Precision, ...]


class _Mixes(NamedTuple):
    """Those of the layers so far, one in each row."""

    times: Array
    harms: Array
    choices: Array

    def plus(self, time: float, harm: float = 0) -> _Mixes:
        return _Mixes(self.times + time, self.harms + harm, self.choices)


def frontier(costs: Costs) -> list[Point]:
    """From the quickest mix to the most exact."""
    left = _Mixes(np.zeros(1), np.zeros(1), np.zeros((1, len(costs)), np.int8))
    inside: dict[Precision, _Mixes] = {}
    for place, own in enumerate(costs.values()):
        earlier, inside = inside, {}
        for precision, cost in own.items():
            ways = [left.plus(cost.entry), *filter(None, [earlier.get(precision)])]
            inside[precision] = _undominated(ways).plus(cost.body, cost.harm)
            inside[precision].choices[:, place] = _PRECISIONS.index(precision)
        left = _undominated([mixes.plus(own[p].exit) for p, mixes in inside.items()])
    return [
        Point(float(time), float(harm), tuple(_PRECISIONS[number] for number in choices))
        for time, harm, choices in zip(*left, strict=True)
    ]


def _undominated(parts: Sequence[_Mixes]) -> _Mixes:
    """The quickest first. Of too many, an even selection is kept."""
    times, harms, choices = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((harms, times))
    least = np.minimum.accumulate(harms[order])
    order = order[np.diff(least, prepend=np.inf) < 0]
    order = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_POINTS)).round().astype(int)]
    return _Mixes(times[order], harms[order], choices[order])
