"""The policy for a lossy model: its errors are measured, and held against any budget."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphwright_protos.v1.report_pb2 import OutputError, Verification
from graphwright_protos.v1.rewriter_pb2 import CheckOptions
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.support.limits import MAX_LISTED
from graphwright_rewriters.support.wording import counted, percent
from graphwright_rewriters.verify.policy import is_float, scale_of

_SCORES = re.compile("logit|score|prob", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|feature|pool", re.IGNORECASE)


class Allowance(NamedTuple):
    max_error: float
    min_agreement: float | None

    @classmethod
    def of(cls, check: CheckOptions) -> Allowance | None:
        """None asks for equality up to rounding."""
        if not check.HasField("max_error") and not check.HasField("min_agreement"):
            return None
        return cls(
            check.max_error if check.HasField("max_error") else math.inf,
            check.min_agreement if check.HasField("min_agreement") else None,
        )

    def excess(self, error: OutputError) -> str:
        """How an output is past the budget, if it is."""
        if error.max_relative_error > self.max_error:
            found, allowed = percent(error.max_relative_error), percent(self.max_error)
            return f"it is off by {found} of its scale, and the budget is {allowed}"
        least = self.min_agreement
        if least and error.HasField("agreement") and error.agreement < least:
            found = f"{percent(error.agreement)} of {counted(error.choices, 'row')}"
            return f"its top choice agrees in {found}, and the budget is {percent(least)}"
        return ""


def without_budget(check: CheckOptions) -> CheckOptions:
    strict = CheckOptions()
    strict.CopyFrom(check)
    strict.ClearField("max_error")
    strict.ClearField("min_agreement")
    return strict


@dataclass
class _Sums:
    largest_error: float = 0
    scale: float = 0
    squared_errors: float = 0
    squared_values: float = 0
    choices: int = 0
    agreed: int = 0
    is_exact: bool = False
    was_reshaped: bool = False


class Errors:
    """Those of one model in one runtime, over any number of runs."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, _Sums] = defaultdict(_Sums)

    def add(self, expected: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        """Each expected value has an actual one, of its dtype and finite where it is."""
        for name, old in expected.items():
            sums, new = self._sums[name], actual[name]
            sums.is_exact = not is_float(old.dtype)
            if old.shape != new.shape:
                sums.was_reshaped = True
                sums.choices += old.size if sums.is_exact else _rows_of_scores(name, old)
            elif sums.is_exact:
                sums.choices += old.size
                sums.agreed += int(np.count_nonzero(old == new))
            else:
                _add_floats(sums, name, old, new)

    def by_output(self) -> list[OutputError]:
        return [_error_of(name, sums) for name, sums in self._sums.items()]


def _add_floats(sums: _Sums, name: str, expected: Array, actual: Array) -> None:
    wide, finite = (
        np.complex128 if expected.dtype.kind == "c" else np.float64,
        np.isfinite(expected),
    )
    old, new = (np.where(finite, value.astype(wide), 0) for value in (expected, actual))
    errors, scale = np.abs(old - new), scale_of(expected)
    sums.largest_error = max(sums.largest_error, float(errors.max(initial=0)))
    sums.scale = max(sums.scale, scale)
    sums.squared_errors += float(np.square(errors).sum())
    sums.squared_values += float(np.square(np.minimum(np.abs(old), scale)).sum())
    if _rows_of_scores(name, old):
        rows, ours = (
            np.nan_to_num(value.astype(float), nan=-np.inf).reshape(-1, old.shape[-1])
            for value in (expected, actual)
        )
        chosen = np.take_along_axis(rows, ours.argmax(axis=1, keepdims=True), axis=1)[:, 0]
        sums.choices += len(rows)
        sums.agreed += int(np.count_nonzero(chosen == rows.max(axis=1)))


def _rows_of_scores(name: str, value: Array) -> int:
    """0 for a value that does not look like scores."""
    if not value.size or not value.ndim or value.shape[-1] < 2 or value.dtype.kind == "c":
        return 0
    is_softmax = value.min() >= 0 and np.allclose(value.sum(-1), 1, atol=1e-2)
    if is_softmax or _SCORES.search(name) or (value.ndim == 2 and not _FEATURES.search(name)):
        return int(value.size // value.shape[-1])
    return 0


def _error_of(name: str, sums: _Sums) -> OutputError:
    error = OutputError(name=name, max_error=sums.largest_error, choices=sums.choices)
    if sums.choices:
        error.agreement = sums.agreed / sums.choices
    if sums.is_exact:
        error.max_relative_error = 1 - error.agreement if sums.choices else 0
    elif sums.largest_error:
        # Where all that was expected is 0, any error is the whole of the value.
        error.max_relative_error = sums.largest_error / (sums.scale or sums.largest_error)
        squares = sums.squared_values or sums.squared_errors
        error.rms_relative_error = math.sqrt(sums.squared_errors / squares) if squares else 0
    if sums.was_reshaped:
        error.changed_shape = True
        error.max_relative_error = max(error.max_relative_error, 1)
    return error


def worst_of(runtimes: Iterable[Errors]) -> list[OutputError]:
    worst: dict[str, OutputError] = {}
    for error in (error for errors in runtimes for error in errors.by_output()):
        known = worst.setdefault(error.name, error)
        for field in ("max_error", "max_relative_error", "rms_relative_error"):
            setattr(known, field, max(getattr(known, field), getattr(error, field)))
        known.changed_shape |= error.changed_shape
        if error.HasField("agreement") and known.HasField("agreement"):
            known.agreement = min(known.agreement, error.agreement)
    return list(worst.values())


def set_errors(verdict: Verification, errors: Iterable[OutputError]) -> None:
    ranked = sorted(errors, key=lambda error: -error.max_relative_error)
    verdict.accuracy.outputs.extend(ranked[:MAX_LISTED])
    verdict.max_error = max((error.max_error for error in ranked), default=0)
    verdict.max_relative_error = max((error.max_relative_error for error in ranked), default=0)


def approximation(verdict: Verification) -> str:
    """The reason of an approximate verdict."""
    if verdict.accuracy.on_real_inputs:
        inputs, advice = counted(verdict.sample_trials, "real sample"), ""
    else:
        made_up = "partly made-up" if verdict.sample_trials else "made-up"
        inputs = f"{counted(verdict.trials, 'set')} of {made_up} inputs"
        advice = " Real ones may fare otherwise: measure those with --sample."
    largest = percent(verdict.max_relative_error)
    return f"On {inputs}, the largest error was {largest} of an output's scale.{advice}"
