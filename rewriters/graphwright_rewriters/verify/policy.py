"""The policy "equal up to rounding": a tolerance that follows a value's dtype and scale."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from graphwright_rewriters.graph.arrays import (
    OUTLIER_BITS,
    element_scales,
    is_float,
    is_identical,
    scale_of,
)
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.options import Check
from graphwright_rewriters.verify.slices import SliceScales, spread

# By the bits of the mantissa: the error allowed as a share of a value, and of its tensor's scale.
_SHARES = {52: (1e-9, 1e-10), 23: (1e-4, 1e-5), 10: (1e-2, 2e-3), 7: (4e-2, 2e-2)}
_COARSEST_SHARES = (0.25, 0.125)
# Noise is the largest of a few draws, and another way to round may be off by some times that.
NOISE_MARGIN = 4
# At ordinary inputs, noise excuses at most this many times the default `rtol` of an output's scale.
_MOST_NOISE = 10
# A gradient is a sum over the whole batch, which each kernel takes in an order of its own.
_STEP_MARGIN = 50
# A row, column or channel may be off by this many times the default `rtol` of its own scale,
_SLICE_MARGIN = 10
# by this many times its own noise, of which there are fewer draws than of a whole tensor's,
_SLICE_NOISE_MARGIN = 16
# and by this many steps at 1, since that is how functions such as `1 - tanh(x)` round.
_SLICE_STEPS = 4
ELEMENTS_AT_ONCE = 1 << 15


class Gap(NamedTuple):
    """How far apart two values are."""

    mismatch: str = ""
    """How they differ by more than is allowed. Empty if they agree."""
    error: float = 0
    relative_error: float = 0


class Slack(NamedTuple):
    """How far rounding alone moves an output of the first model, on one set of inputs."""

    noise: float = 0
    """Infinite where it changes integers, strings or the shape."""
    is_ordinary: bool = True
    """At ordinary inputs, a large error is a difference whatever amplified it."""
    computed_in: np.dtype[Any] | None = None
    """A coarser dtype that the value went through, whose tolerances it then has."""
    slices: SliceScales | None = None
    """With these, each row, column and channel is also held to its own scale."""
    noise_by_value: Array | None = None


_NO_SLACK = Slack()


@dataclass(frozen=True)
class Tolerance:
    """The relative and absolute error allowed. What is None follows the dtype and the scale."""

    rtol: float | None = None
    atol: float | None = None
    is_step: bool = False

    @classmethod
    def of(cls, options: Check) -> Tolerance:
        return cls(options.rtol, options.atol, options.as_step)

    def gap(
        self,
        expected: Array,
        actual: Array,
        usual_scale: float = 0,
        start: Array | None = None,
        slack: Slack = _NO_SLACK,
    ) -> Gap:
        """Compare two values. `usual_scale` keeps a sum that cancels from being held to more.

        For a variable, `start` is its value before the run, and the tolerance follows the update.
        """
        gap = self._gap_at_one_scale(expected, actual, usual_scale, start, slack)
        if gap.mismatch or not gap.error or not slack.slices or self.atol is not None:
            return gap
        # In a chaotic net, rounding can move a value to any place, and a few draws reach few.
        is_chaotic = not slack.is_ordinary and NOISE_MARGIN * slack.noise >= scale_of(expected) > 0
        if is_chaotic or slack.noise == math.inf:
            return gap
        if gap.error <= _least_allowed(expected, usual_scale):
            return gap
        coarsest = expected if slack.computed_in is None else np.zeros((), slack.computed_in)
        errors, sizes = distances(expected, actual), magnitudes(expected, start)
        allowed = slice_allowance(coarsest, sizes, slack.slices, slack.noise_by_value, usual_scale)
        allowed = allowed + (self.rtol or 0) * sizes
        if start is not None:
            allowed = allowed + 2 * float(_finfo(expected).eps) * magnitudes(expected)
        return _judged(gap, expected, actual, errors, allowed)

    def _gap_at_one_scale(
        self, expected: Array, actual: Array, usual_scale: float, start: Array | None, slack: Slack
    ) -> Gap:
        if expected.dtype != actual.dtype:
            return Gap(f"its dtype is {actual.dtype}, not {expected.dtype}")
        is_exact = expected.shape != actual.shape or not is_float(expected.dtype)
        if is_exact and slack.noise == math.inf and not slack.is_ordinary:
            return Gap()
        if expected.shape != actual.shape:
            return Gap(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")
        if is_identical(expected, actual):
            return Gap()
        if not is_float(expected.dtype):
            return Gap(_describe(expected, actual, np.asarray(expected != actual)))
        if start is not None and (start.shape != expected.shape or self.atol is not None):
            start = None
        if expected.size > ELEMENTS_AT_ONCE and (
            agreement := self._agreement_in_parts(expected, actual, usual_scale, start, slack)
        ):
            return agreement
        return self._float_gap(expected, actual, usual_scale, start, slack)

    def _agreement_in_parts(
        self, expected: Array, actual: Array, usual_scale: float, start: Array | None, slack: Slack
    ) -> Gap | None:
        """Parts that fit the cache are several times quicker. They share the scale of the whole."""
        cuts = range(ELEMENTS_AT_ONCE, expected.size, ELEMENTS_AT_ONCE)
        olds, news = (np.split(value.ravel(), cuts) for value in (expected, actual))
        starts = [None] * len(olds) if start is None else np.split(start.ravel(), cuts)
        scale = max(float(sizes.max()) for sizes in map(magnitudes, olds, starts))
        if scale >= 2**OUTLIER_BITS:
            return None
        gaps = [
            self._float_gap(old, new, max(scale, usual_scale), first, slack)
            for old, new, first in zip(olds, news, starts, strict=True)
        ]
        if any(gap.mismatch for gap in gaps):
            return None
        return Gap("", max(gap.error for gap in gaps), max(gap.relative_error for gap in gaps))

    def _float_gap(
        self, expected: Array, actual: Array, usual_scale: float, start: Array | None, slack: Slack
    ) -> Gap:
        old, errors = _widened(expected), _differences(expected, actual)
        if not np.isfinite(errors.max()):
            new = _widened(actual)
            finite = np.isfinite(old) & np.isfinite(new)
            if (unmatched := ~(finite | (old == new) | (np.isnan(old) & np.isnan(new)))).any():
                return Gap(_describe(expected, actual, unmatched))
            old, errors = np.where(finite, old, 0), np.where(finite, errors, 0)
        default_rtol, scale_share = default_shares(expected)
        if slack.computed_in is not None:
            coarser = default_shares(np.zeros((), slack.computed_in))
            default_rtol, scale_share = max((default_rtol, scale_share), coarser)
        values = sizes = np.abs(old)
        storage = 0.0
        if start is not None:
            sizes, storage = magnitudes(expected, start), 2 * float(_finfo(expected).eps)
            scale_share *= _STEP_MARGIN if self.is_step and slack.computed_in is None else 1
        scales = np.maximum(element_scales(sizes), max(usual_scale, float(_finfo(expected).tiny)))
        allowed = scale_share * scales if self.atol is None else self.atol
        if not slack.is_ordinary:
            allowed += NOISE_MARGIN * slack.noise
        elif self.atol is None:
            allowed += np.minimum(NOISE_MARGIN * slack.noise, _MOST_NOISE * default_rtol * scales)
        gap = Gap("", float(errors.max()), float((errors / np.maximum(scales, values)).max()))
        if gap.error <= np.min(allowed):
            return gap
        rtol = default_rtol if self.rtol is None else self.rtol
        return _judged(gap, expected, actual, errors, allowed + rtol * sizes + storage * values)


def slice_allowance(
    like: Array, sizes: Array, slices: SliceScales, noise: Array | None, usual_scale: float = 0
) -> Array:
    """How far each value, of a dtype `like` this, may be off beside the others of its slices."""
    allowed = _SLICE_MARGIN * default_shares(like)[0] * slices.around(sizes)
    if noise is not None and noise.shape == sizes.shape:
        allowed = allowed + _SLICE_NOISE_MARGIN * spread(noise)
    return allowed + _least_allowed(like, max(usual_scale, float(sizes.max(initial=0))))


def _least_allowed(like: Array, scale: float) -> float:
    return _SLICE_STEPS * float(_finfo(like).eps) * min(scale, 1)


def magnitudes(value: Array, start: Array | None = None) -> Array:
    """Those of a float's finite values, or with `start` of their changes. The rest are 0."""
    if start is None or start.shape != value.shape:
        start = np.zeros((), value.dtype)
    return distances(value, start)


def distances(first: Array, second: Array) -> Array:
    """The gap between each two floats, or 0 where that is not finite."""
    gaps = _differences(first, second)
    return gaps if np.isfinite(gaps.max(initial=0)) else np.where(np.isfinite(gaps), gaps, 0)


def _differences(first: Array, second: Array) -> Array:
    first = _widened(first)
    return np.asarray(np.abs(first - second.astype(first.dtype, copy=False)))


def _widened(value: Array) -> Array:
    """Float32 is enough, since the difference of two floats that are close is exact."""
    return value if value.itemsize >= 4 else value.astype(np.float32)


def update_scales(
    kinds: Mapping[str, Hashable], starts: Mapping[str, Array], ends: Mapping[str, Array]
) -> dict[str, float]:
    """The scale of each update of a step.

    A small gradient is mostly a sum that cancels, and so is rounded as the large ones of its kind.
    """
    largest: defaultdict[Hashable, float] = defaultdict(float)
    for key, kind in kinds.items():
        start, end = starts[key], ends[key]
        if start.shape == end.shape and is_float(end.dtype):
            moved = float(np.abs(end - start).max(initial=0))
            largest[kind] = max(largest[kind], moved if math.isfinite(moved) else 0)
    return {key: largest[kind] for key, kind in kinds.items()}


def is_rounding(expected: Array, gap: float) -> bool:
    """Whether a gap is small enough to count as noise in a value."""
    if not is_float(expected.dtype):
        return False
    return NOISE_MARGIN * gap <= _MOST_NOISE * default_shares(expected)[0] * scale_of(expected)


def default_shares(value: Array) -> tuple[float, float]:
    """The error allowed in a float, as a share of itself and as a share of its tensor's scale."""
    return _SHARES.get(_finfo(value).nmant, _COARSEST_SHARES)


def distance(first: Array, second: Array) -> float:
    """The largest gap between finite floats. Infinite for any other values that are not equal."""
    if first.shape != second.shape or not is_float(first.dtype):
        return 0 if is_identical(first, second) else math.inf
    wide = np.complex128 if first.dtype.kind == "c" else np.float64
    gaps = np.abs(first.astype(wide) - second.astype(wide))
    return float(np.max(gaps, initial=0, where=np.isfinite(gaps)))


def has_nan(value: Array) -> bool:
    return is_float(value.dtype) and bool(np.isnan(value).any())


def _finfo(value: Array) -> Any:
    return ml_dtypes.finfo(value.dtype)


def _judged(gap: Gap, expected: Array, actual: Array, errors: Array, allowed: Array) -> Gap:
    if (wrong := errors > allowed).any():
        return gap._replace(mismatch=_describe(expected, actual, np.where(wrong, errors, 0)))
    return gap


def _describe(expected: Array, actual: Array, badness: Array) -> str:
    worst = np.unravel_index(np.argmax(badness), badness.shape)
    old, new = (f"{value[worst]!s:.80}" for value in (expected, actual))
    if not expected.ndim:
        return f"it is {new}, not {old}"
    return (
        f"{np.count_nonzero(badness):,} of {expected.size:,} values are off, and the one at "
        f"{list(map(int, worst))} is {new}, not {old}"
    )
