"""The policy for a lossy model: its errors are measured, and held against any budget."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphwright_protos.v1.report_pb2 import OutputError, Verification
from graphwright_rewriters.graph.arrays import is_float, scale_of
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.limits import MAX_LISTED
from graphwright_rewriters.support.phrases import counted, percent
from graphwright_rewriters.verify.policy import distances, magnitudes
from graphwright_rewriters.verify.slices import bands

STEP_SCORES = "scores at each step"
"""How the name starts of what a generator is measured by."""
_SCORES = re.compile("logit|score|prob", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|feature|pool", re.IGNORECASE)
# Fewer made-up values than this have no scale of their own, and fewer rows no share that agrees.
_FEW = 10
# A part between these shares of the whole has units of its own. A smaller one is a dead channel,
# and a larger one is small by chance, so only their RMS errors are held to their own scales.
_OWN_UNITS = (2**-24, 2**-5)


class Allowance(NamedTuple):
    """The error budget of a lossy model."""

    max_error: float
    min_agreement: float | None

    @classmethod
    def of(cls, check: Check) -> Allowance | None:
        """None asks for equality up to rounding."""
        return cls.or_boundless(check) if check.has_budget else None

    @classmethod
    def or_boundless(cls, check: Check) -> Allowance:
        return cls(math.inf if check.max_error is None else check.max_error, check.min_agreement)

    @property
    def is_boundless(self) -> bool:
        return self.max_error == math.inf and not self.min_agreement

    def excess(self, error: OutputError) -> str:
        """How an output is past the budget, if it is."""
        allowed = f"and the budget is {percent(self.max_error)}"
        if error.max_relative_error > self.max_error:
            return f"it is off by {percent(error.max_relative_error)} of its scale, {allowed}"
        if error.rms_relative_error > self.max_error:
            return f"its RMS error is {percent(error.rms_relative_error)}, {allowed}"
        least = self.min_agreement
        if least and error.HasField("agreement") and error.agreement < least:
            found = f"{percent(error.agreement)} of {counted(error.choices, 'row')}"
            return f"its top choice agrees in {found}, and the budget is {percent(least)}"
        return ""


class _Agreement(NamedTuple):
    choices: int
    agreed: int


@dataclass
class _OutputErrors:
    """The worst figures so far, and what is too little to judge by itself."""

    error: OutputError = field(default_factory=OutputError)
    is_exact: bool = False
    agreements: list[_Agreement] = field(default_factory=list)
    pooled_choices: int = 0
    pooled_agreed: int = 0
    pooled_values: list[tuple[Array, Array]] = field(default_factory=list)

    def add_choices(self, choices: int, agreed: int, *, is_sample: bool) -> None:
        if self.is_exact and is_sample and choices:
            self.error.max_relative_error = max(self.error.max_relative_error, 1 - agreed / choices)
        if is_sample and choices >= _FEW:
            self.agreements.append(_Agreement(choices, agreed))
        else:
            self.pooled_choices += choices
            self.pooled_agreed += agreed

    def result(self, name: str) -> OutputError:
        error = OutputError(name=name)
        error.MergeFrom(self.error)
        if self.pooled_values:
            _add_floats(error, *map(np.concatenate, zip(*self.pooled_values, strict=True)))
        pooled = _Agreement(self.pooled_choices, self.pooled_agreed)
        if parts := [part for part in (*self.agreements, pooled) if part.choices]:
            error.choices, agreed = min(parts, key=lambda part: part.agreed / part.choices)
            error.agreement = agreed / error.choices
            if self.is_exact:
                error.max_relative_error = max(error.max_relative_error, 1 - error.agreement)
        if error.changed_shape:
            error.max_relative_error = max(error.max_relative_error, 1)
        return error


class Errors:
    """Those of one model in one runtime. Each figure is that of the run in which it is worst."""

    def __init__(self) -> None:
        self._outputs: defaultdict[str, _OutputErrors] = defaultdict(_OutputErrors)

    def add(
        self, expected: Mapping[str, Array], actual: Mapping[str, Array], *, is_sample: bool
    ) -> None:
        """Each expected value has an actual one, of its dtype and finite where it is."""
        for name, old in expected.items():
            output, new = self._outputs[name], actual[name]
            output.is_exact = not is_float(old.dtype)
            choices = old.size if output.is_exact else _rows_of_scores(name, old)
            if old.shape != new.shape:
                output.error.changed_shape, agreed = True, 0
            elif output.is_exact:
                agreed = int(np.count_nonzero(old == new))
            else:
                agreed = _same_top_choices(old, new) if choices else 0
                if is_sample or old.size >= _FEW:
                    _add_floats(output.error, old, new, is_whole=name.startswith(STEP_SCORES))
                else:
                    output.pooled_values.append((old.reshape(-1), new.reshape(-1)))
            output.add_choices(choices, agreed, is_sample=is_sample)

    def by_output(self) -> list[OutputError]:
        return [output.result(name) for name, output in self._outputs.items()]


def _add_floats(
    error: OutputError, expected: Array, actual: Array, *, is_whole: bool = False
) -> None:
    whole = scale_of(magnitudes(expected))
    for sizes, errors in _parts(expected, distances(expected, actual).astype(float), is_whole):
        if largest := float(errors.max(initial=0)):
            # Where all that was expected is 0, any error is the whole of the value.
            scale = scale_of(sizes)
            norm = float(np.linalg.norm(errors))
            rms = norm / (float(np.linalg.norm(np.minimum(sizes, scale))) or norm)
            error.max_error = max(error.max_error, largest)
            has_units = _OWN_UNITS[0] * whole <= scale <= _OWN_UNITS[1] * whole
            share = largest / ((scale if has_units else whole) or largest)
            error.max_relative_error = max(error.max_relative_error, share)
            error.rms_relative_error = max(error.rms_relative_error, rms)


def _parts(expected: Array, errors: Array, is_whole: bool) -> Iterator[tuple[Array, Array]]:
    """The magnitudes and errors of the whole, and of each part that has a scale of its own.

    Probabilities have none: an unlikely class is measured against the row that it is in. Nor have a
    generator's scores, whose errors count alike however near to 0 a step's happen to lie.
    """
    sizes = magnitudes(expected).astype(float)
    yield sizes, errors
    for axis, indices in () if is_whole or _is_softmax(expected) else bands(sizes):
        yield sizes.take(indices, axis), errors.take(indices, axis)


def _same_top_choices(expected: Array, actual: Array) -> int:
    rows, ours = (
        np.nan_to_num(value.astype(float), nan=-np.inf).reshape(-1, expected.shape[-1])
        for value in (expected, actual)
    )
    chosen = np.take_along_axis(rows, ours.argmax(axis=1, keepdims=True), axis=1)[:, 0]
    return int(np.count_nonzero(chosen == rows.max(axis=1)))


def _is_softmax(value: Array) -> bool:
    if not value.size or not value.ndim or value.dtype.kind == "c":
        return False
    return bool(value.min() >= 0 and np.allclose(value.sum(-1), 1, atol=1e-2))


def _rows_of_scores(name: str, value: Array) -> int:
    """0 for a value that does not look like scores."""
    if not value.size or not value.ndim or value.shape[-1] < 2 or value.dtype.kind == "c":
        return 0
    if (
        _is_softmax(value)
        or _SCORES.search(name)
        or (value.ndim == 2 and not _FEATURES.search(name))
    ):
        return int(value.size // value.shape[-1])
    return 0


def worst_of(runtimes: Iterable[Errors]) -> list[OutputError]:
    worst: dict[str, OutputError] = {}
    for error in (error for errors in runtimes for error in errors.by_output()):
        known = worst.setdefault(error.name, error)
        for name in ("max_error", "max_relative_error", "rms_relative_error"):
            setattr(known, name, max(getattr(known, name), getattr(error, name)))
        known.changed_shape |= error.changed_shape
        if error.HasField("agreement") and error.agreement < known.agreement:
            known.agreement, known.choices = error.agreement, error.choices
    return list(worst.values())


def set_errors(
    verdict: Verification, errors: Iterable[OutputError], held_back: Iterable[OutputError]
) -> None:
    ranked, held_back = (
        sorted(part, key=lambda error: -error.max_relative_error) for part in (errors, held_back)
    )
    verdict.accuracy.outputs.extend(ranked[:MAX_LISTED])
    verdict.accuracy.held_back.extend(held_back[:MAX_LISTED])
    verdict.max_error = max((error.max_error for error in ranked), default=0)
    verdict.max_relative_error = max((error.max_relative_error for error in ranked), default=0)


def approximation(verdict: Verification) -> str:
    """The reason of an approximate verdict."""
    if verdict.accuracy.on_real_inputs:
        inputs, advice = counted(verdict.sample_trials, "real sample"), ""
    else:
        made_up = "partly made-up" if verdict.sample_trials else "made-up"
        inputs = f"{counted(verdict.trials, 'set')} of {made_up} inputs"
        advice = " Real ones may fare otherwise: measure those with `check.samples`."
    largest, rms = _largest(verdict.accuracy.outputs)
    reason = (
        f"On {inputs}, the largest error was {largest} of an output's scale, and the largest RMS "
        f"error {rms}."
    )
    if verdict.accuracy.held_back:
        largest, rms = _largest(verdict.accuracy.held_back)
        reason += f" On {held_back_rows(verdict)}, they were {largest} and {rms}."
    return reason + advice


def held_back_rows(verdict: Verification) -> str:
    return f"the {counted(verdict.accuracy.held_back_rows, 'row')} held back from calibration"


def _largest(errors: Sequence[OutputError]) -> tuple[str, str]:
    return (
        percent(max((error.max_relative_error for error in errors), default=0)),
        percent(max((error.rms_relative_error for error in errors), default=0)),
    )
