"""The comparison that every trial of a TFLite file gets."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy.random import Generator

from graphwright_rewriters.graph.arrays import is_float, scale_of
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.lite.outline import Outline
from graphwright_rewriters.runtimes.base import Values
from graphwright_rewriters.verify.checks.judge import Case, Gaps, Judge
from graphwright_rewriters.verify.checks.nans import where_comparable
from graphwright_rewriters.verify.policy import magnitudes, slice_allowance
from graphwright_rewriters.verify.runs.taps import Jump, TappedRunner, has_jumps
from graphwright_rewriters.verify.slices import SliceScales
from graphwright_rewriters.verify.verdicts import UnverifiableError

_NUDGES = 12
# In units of the dtype's precision at the operand's scale.
_NUDGE_SIZE, _HALF_NUDGE_SIZE = 32, 4
_KEPT_STATE = (
    ". It agrees in its first call, and then carries state over: call `reset_all_variables()` "
    "before each, or convert the model with `graphwright rewrite`"
)


class LiteCheck:
    def __init__(self, judge: Judge, outline: Outline) -> None:
        self._judge, self._pair, self._outline = judge, judge.pair, outline

    def compare(self, case: Case) -> None:
        """Add to the evidence, or raise if the models differ or nothing can be said."""
        judge, actual = self._judge, self._run_second(case)
        wrong = judge.beyond_rounding(case, actual, self._pair.runtime)
        if wrong and (wrong := judge.mismatches(case, self._without_ties(case, actual))):
            raise self._refusal(case, wrong)
        if case.trial.is_ordinary or not case.noise.by_output:
            judge.evidence.add_run(case.request.outputs, case.expected)

    def _run_second(self, case: Case) -> Values:
        return where_comparable(case, self._judge.answer(case))

    def _refusal(self, case: Case, wrong: Gaps) -> Exception:
        if reason := self._judge.unsettled(case, wrong):
            return UnverifiableError(reason)
        error = self._judge.difference(case, wrong, self._pair.runtime)
        self._pair.second.restart()
        if self._outline.keeps_state and not self._judge.mismatches(case, self._run_second(case)):
            error.difference.detail += _KEPT_STATE
        elif self._outline.is_quantized:
            error.difference.detail += (
                ". Its weights are quantized: `check.max_error` measures how far off it is"
            )
        return error

    def _without_ties(self, case: Case, actual: Values) -> Values:
        """LiteRT cannot be tapped. So the values that a near-tie moves in the first are excused."""
        if not (tapped := self._tapped):
            return actual
        rng, excused = np.random.default_rng(0), dict(actual)
        tapped.listener = functools.partial(_nudged, rng, case)
        with contextlib.suppress(RunError), contextlib.ExitStack() as undo:
            undo.callback(tapped.restart)
            for _ in range(_NUDGES):
                moved = tapped.run(case.request, case.seconds)
                for name in self._judge.mismatches(case, moved):
                    excused[name] = _excusing(case.expected[name], moved[name], excused[name])
                if not self._judge.mismatches(case, excused):
                    self._judge.evidence.result.near_ties += 1
                    break
        return excused

    @functools.cached_property
    def _tapped(self) -> TappedRunner | None:
        first = self._pair.runners[0]
        if not has_jumps(first.executable):
            return None
        return TappedRunner(first.executable, first.settings)


def _nudged(rng: Generator, case: Case, jump: Jump, values: Sequence[Array]) -> list[Array]:
    """Such values as 0 and 1 are exact, unless an extreme input has saturated something."""
    moved = []
    for value, is_constant in zip(values, jump.constant, strict=True):
        like = value if case.computed_in is None else np.zeros((), case.computed_in)
        units = _NUDGE_SIZE if case.computed_in is None else _HALF_NUDGE_SIZE
        size = units * float(ml_dtypes.finfo(like.dtype).eps) * scale_of(value)
        most = np.minimum(size, slice_allowance(like, magnitudes(value), SliceScales(), None))
        stays = is_constant | (case.trial.is_ordinary & (np.round(2 * value) == 2 * value))
        steps = np.where(stays, 0, rng.uniform(-most, most, value.shape))
        moved.append((value + steps).astype(value.dtype))
    return moved


def _excusing(expected: Array, moved: Array, actual: Array) -> Array:
    """The answer, with the expected value wherever the nudge made the first model's jump."""
    if not expected.shape == moved.shape == actual.shape:
        return expected if moved.shape == actual.shape else actual
    if expected.dtype != actual.dtype:
        return actual
    jumped = moved != expected
    if is_float(expected.dtype):
        jumped = np.abs(moved - expected) > np.abs(actual - expected) / 2
    return np.where(jumped, expected, actual)
