"""Near-ties: an op that jumps is given operands that differ by rounding alone, and so steps apart.

A tape holds what each such op was given in a run of the first model. Played back into the second,
it hands an op the first's operands wherever its own are that close. If the outputs then agree,
near-ties were the whole difference. Operands are matched by value, since names do not survive.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from graphwright_rewriters.graph.arrays import scale_of
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.verify.policy import (
    NOISE_MARGIN,
    distance,
    distances,
    magnitudes,
    slice_allowance,
)
from graphwright_rewriters.verify.runs.taps import Jump
from graphwright_rewriters.verify.slices import SliceScales

# In units of the dtype's precision at the operand's scale. The user's tolerances play no part.
_ALWAYS_ROUNDING = 16
_STEP_ROUNDING = 256
_NEVER_ROUNDING = 2**11
# Loops run their iterations in nearly the same order in both models.
_MAX_LOOKS = 256


@dataclass
class _Operand:
    value: Array
    unit: float
    """One step of its dtype at its scale. 0 for a constant, which rounding does not move."""
    allowed: float
    noise: Array | None = None

    def fits_slices(self, value: Array) -> bool:
        """Whether its small rows, columns and channels are near at their own scales too."""
        errors = distances(self.value, value.reshape(self.value.shape))
        if not errors.any():
            return True
        allowed = slice_allowance(self.value, magnitudes(self.value), SliceScales(), self.noise)
        return bool((errors <= allowed).all())

    def calibrate(self, value: Array, gap: float) -> None:
        self.allowed = max(self.allowed, min(NOISE_MARGIN * gap, _NEVER_ROUNDING * self.unit))
        moved = distances(self.value, value.reshape(self.value.shape))
        self.noise = moved if self.noise is None else np.maximum(self.noise, moved)


class Tape:
    def __init__(self, *, is_of_step: bool = False) -> None:
        self.is_of_step = is_of_step
        self._rounding = _STEP_ROUNDING if is_of_step else _ALWAYS_ROUNDING
        self.records: defaultdict[Hashable, list[list[_Operand]]] = defaultdict(list)

    def record(self, jump: Jump, values: Sequence[Array]) -> Sequence[Array]:
        operands = []
        for value, is_constant in zip(values, jump.constant, strict=True):
            unit = 0 if is_constant else float(ml_dtypes.finfo(value.dtype).eps) * scale_of(value)
            operands.append(_Operand(np.array(value), unit, self._rounding * unit))
        self.records[_key(jump, values)].append(operands)
        return values


class Playback:
    """One run's use of a tape.

    With `calibrates`, the run is the first model's own with its rounding disturbed. It is kept on
    the recorded path, and how far its operands stray is then allowed to the second model.
    """

    def __init__(self, tape: Tape, *, calibrates: bool = False) -> None:
        self._tape, self._calibrates = tape, calibrates
        self._next: dict[Hashable, int] = {}

    def __call__(self, jump: Jump, values: Sequence[Array]) -> Sequence[Array]:
        key = _key(jump, values)
        records = self._tape.records.get(key, [])
        for index in _outwards(self._next.get(key, 0), len(records)):
            pairs = list(zip(records[index], values, strict=True))
            gaps = [_gap(operand.value, value) for operand, value in pairs]
            if all(map(self._is_near, records[index], values, gaps)):
                self._next[key] = index + 1
                for (operand, value), gap in zip(pairs, gaps, strict=True):
                    if self._calibrates:
                        operand.calibrate(value, gap)
                return [operand.value.reshape(value.shape) for operand, value in pairs]
        return values

    def _is_near(self, operand: _Operand, value: Array, gap: float) -> bool:
        if self._calibrates:
            return gap <= _NEVER_ROUNDING * operand.unit or (not operand.unit and gap < np.inf)
        return gap <= operand.allowed and (self._tape.is_of_step or operand.fits_slices(value))


def _key(jump: Jump, values: Sequence[Array]) -> Hashable:
    return jump.op, tuple((value.dtype.name, value.size) for value in values)


def _gap(recorded: Array, value: Array) -> float:
    old, new = recorded.ravel(), value.ravel()
    if old.dtype == np.float32 and np.isfinite(gap := np.abs(old - new).max(initial=0)):
        return float(gap)
    special = ~(np.isfinite(old) & np.isfinite(new))
    is_alike = np.array_equal(
        old[special].astype(float), new[special].astype(float), equal_nan=True
    )
    return distance(old, new) if is_alike else np.inf


def _outwards(start: int, count: int) -> Iterator[int]:
    """The indices below `count`, those nearest to `start` first."""
    for step in range(_MAX_LOOKS // 2):
        yield from (index for index in (start + step, start - step - 1) if 0 <= index < count)
