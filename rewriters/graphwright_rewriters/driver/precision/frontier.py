"""The frontier: for each price of error, the mix of precisions that costs least.

Layers are taken as a chain, in the order in which they run. A change of precision between
neighbours costs the time of converting, so the cheapest mix is a shortest path.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphwright_rewriters.graph.context import Precision

_PRICES = 120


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


def frontier(costs: Costs) -> list[Point]:
    """From the quickest mix to the most exact."""
    harms = [cost.harm for own in costs.values() for cost in own.values() if cost.harm]
    prices = list(np.geomspace(1e-3 / sum(harms), 10 / min(harms), _PRICES)) if harms else []
    return sorted({cheapest(costs, price) for price in (0, *prices)})


def cheapest(costs: Costs, price: float) -> Point:
    paths = [(Point(0, 0, ()), Cost())]

    def total(point: Point) -> float:
        return point.time + price * point.harm

    for own in costs.values():
        paths = [
            (min((_extended(*path, precision, cost) for path in paths), key=total), cost)
            for precision, cost in own.items()
        ]
    return min((point._replace(time=point.time + last.exit) for point, last in paths), key=total)


def _extended(point: Point, last: Cost, precision: Precision, cost: Cost) -> Point:
    converting = 0 if point.precisions[-1:] == (precision,) else last.exit + cost.entry
    time = point.time + converting + cost.body
    return Point(time, point.harm + cost.harm, (*point.precisions, precision))
