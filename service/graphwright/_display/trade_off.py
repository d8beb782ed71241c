"""Gain against error, for a search with a budget: the rows of a table, and a scatter plot."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphwright._display.figures import candidate_row
from graphwright_protos.v1.report_pb2 import Aim, Candidate, Tuning
from graphwright_rewriters.support.phrases import percent

WIDTH, HEIGHT = 720, 320
LEFT, RIGHT, TOP, BOTTOM = 56, 700, 24, 276
"""The edges of the plot's area."""

_LINE_HEIGHT = 15
_MOST_TICKS = 6
_HEADROOM = 1.1
_LEAST_ERROR = 1e-4
_AIMS = {
    Aim.AIM_START: ("First result", "times sooner"),
    Aim.AIM_MEMORY: ("Memory", "times less"),
}
_RAN = (Candidate.STATUS_WON, Candidate.STATUS_LOST, Candidate.STATUS_DROPPED)


class Row(NamedTuple):
    name: str
    status: str
    gain: str
    largest_error: str
    rms_error: str
    agreement: str


class Tick(NamedTuple):
    place: float
    text: str


class Point(NamedTuple):
    x: float
    y: float
    label: str
    label_y: float
    row: Row

    @property
    def is_labelled_left(self) -> bool:
        return self.x > LEFT + 0.7 * (RIGHT - LEFT)


class Plot(NamedTuple):
    points: list[Point]
    errors: list[Tick]
    gains: list[Tick]
    gain_title: str
    budget: Tick | None


def title(tuning: Tuning) -> str:
    return f"{_aim(tuning)[0]} against error"


def budget(tuning: Tuning) -> str:
    bounds = [f"an error of at most {percent(tuning.max_error)}"] * _bounds_error(tuning)
    if tuning.HasField("min_agreement"):
        bounds.append(f"an agreement of at least {percent(tuning.min_agreement)}")
    return f"The budget is {' and '.join(bounds) or 'boundless'}."


def rows(tuning: Tuning) -> list[Row]:
    """There are none unless a lossy candidate has been measured."""
    return list(map(_row, _compared(tuning)))


def plot(tuning: Tuning) -> Plot:
    """A candidate that is past the budget is never timed, so it has no point."""
    timed = [c for c in _compared(tuning) if c.gain]
    allowed = [tuning.max_error] * _bounds_error(tuning)
    most_error = _HEADROOM * max(*map(_error, timed), *allowed, _LEAST_ERROR)
    most_gain = _HEADROOM * max(candidate.gain for candidate in timed)

    def x_of(error: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * error / most_error, 1)

    def y_of(gain: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * gain / most_gain, 1)

    points, label_y = [], -math.inf
    for candidate in sorted(timed, key=lambda candidate: -candidate.gain):
        y = y_of(candidate.gain)
        label_y = max(y, label_y + _LINE_HEIGHT)  # The labels of close points stay apart.
        label = candidate.name.rpartition(", with ")[2] if _is_lossy(candidate) else candidate.name
        points.append(Point(x_of(_error(candidate)), y, label, label_y, _row(candidate)))
    return Plot(
        points,
        [Tick(x_of(error), percent(error)) for error in _ticks(most_error)],
        [Tick(y_of(gain), f"{gain:g}") for gain in _ticks(most_gain)],
        f"{_aim(tuning)[1].capitalize()} than the original",
        next((Tick(x_of(error), f"budget {percent(error)}") for error in allowed), None),
    )


def _compared(tuning: Tuning) -> list[Candidate]:
    """The original, the best exact candidate, and the lossy ones."""
    if not (lossy := list(filter(_is_lossy, tuning.candidates))):
        return []
    original, *others = tuning.candidates
    exact = [c for c in others if c.status in _RAN and not _is_lossy(c)]
    exact.sort(key=lambda c: (c.status != Candidate.STATUS_WON, -c.gain))
    return [original, *exact[:1], *lossy]


def _row(candidate: Candidate) -> Row:
    cells, outputs = candidate_row(candidate), candidate.verification.accuracy.outputs
    if not outputs:
        return Row(cells.name, cells.status, cells.gain, "exact", "", "")
    agreements = [output.agreement for output in outputs if output.HasField("agreement")]
    return Row(
        *(cells.name, cells.status, cells.gain or "not timed"),
        percent(max(output.max_relative_error for output in outputs)),
        percent(max(output.rms_relative_error for output in outputs)),
        percent(min(agreements)) if agreements else "",
    )


def _is_lossy(candidate: Candidate) -> bool:
    return bool(candidate.verification.accuracy.outputs)


def _error(candidate: Candidate) -> float:
    """The figure that `max_error` bounds."""
    outputs = candidate.verification.accuracy.outputs
    return max((max(o.max_relative_error, o.rms_relative_error) for o in outputs), default=0)


def _bounds_error(tuning: Tuning) -> bool:
    return tuning.HasField("max_error") and math.isfinite(tuning.max_error)


def _aim(tuning: Tuning) -> tuple[str, str]:
    return _AIMS.get(tuning.aim, ("Speed", "times quicker"))


def _ticks(most: float) -> list[float]:
    """Round numbers, from 0 on."""
    unit = 10.0 ** math.floor(math.log10(most / _MOST_TICKS))
    step = next(unit * factor for factor in (1, 2, 5, 10) if most / (unit * factor) <= _MOST_TICKS)
    return [number * step for number in range(int(most / step) + 1)]
