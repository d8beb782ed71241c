"""The rule for NaN under default settings, where some of TensorFlow's kernels drop it.

The second model must keep each NaN that the first keeps in the same runtime. Where the first
drops it there, any value may stand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from graphwright_rewriters.graph.arrays import is_float, scale_of
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Values
from graphwright_rewriters.verify.checks.judge import Answer, Case, Gaps, Judge
from graphwright_rewriters.verify.policy import Gap, default_shares
from graphwright_rewriters.verify.verdicts import UnverifiableError


class NanRule:
    def __init__(self, judge: Judge, *, pools_by_max: bool) -> None:
        """What max pooling makes of a NaN depends on its kernel, so then only lost ones count."""
        self._judge, self._pools_by_max = judge, pools_by_max

    def apply(
        self,
        runtime: str,
        cases: Sequence[Case],
        answers: Sequence[Answer],
        run_first: Callable[[list[Case]], Sequence[Answer]],
    ) -> list[Answer]:
        """Raise if a NaN is lost. Gives the answers, less what a trial's NaN leaves open.

        The first model is run only on the cases that leave a doubt.
        """
        settled = list(answers)
        doubtful = [n for n, answer in enumerate(answers) if self._is_doubtful(cases[n], answer)]
        originals = run_first([cases[number] for number in doubtful]) if doubtful else []
        for number, original in zip(doubtful, originals, strict=True):
            settled[number] = self._settled(runtime, cases[number], answers[number], original)
        return settled

    def _is_doubtful(self, case: Case, answer: Answer) -> bool:
        if isinstance(answer, RunError):
            return case.trial.has_nan
        if case.trial.is_empty:
            return False
        is_off = case.trial.has_nan and self._judge.mismatches(case, answer)
        return bool(is_off or lost_nans(case, answer))

    def _settled(self, runtime: str, case: Case, answer: Answer, original: Answer) -> Answer:
        if isinstance(original, RunError) and original.is_exhausted:
            reason = f"With {runtime}, the first model cannot be run within the budget: {original}."
            raise UnverifiableError(
                f"{reason} Raise `check.max_seconds` or `check.max_memory_bytes`.", interrupted=True
            )
        if isinstance(original, RunError):
            return case.expected if case.trial.has_nan else answer
        if isinstance(answer, RunError):
            return answer
        if lost := lost_nans(case, answer, original):
            if doubt := self._judge.unsettled(case, lost):
                raise UnverifiableError(doubt)
            raise self._judge.difference(case, lost, runtime)
        if not case.trial.has_nan:
            return answer
        return case.expected if self._pools_by_max else _where_right(case, answer, original)


def lost_nans(case: Case, answer: Values, original: Values | None = None) -> Gaps:
    """The values that lack a NaN of the reference, or only one that the `original` has too."""
    lost = {}
    for name, expected in _comparable(case, answer):
        places = _nans(expected) & ~_nans(answer[name])
        if original is not None:
            theirs = original.get(name)
            places &= theirs is not None and theirs.shape == expected.shape and _nans(theirs)
        if places.any():
            index = np.unravel_index(places.argmax(), places.shape)
            lost[name] = Gap(
                f"it has numbers where the first model has NaN, such as {answer[name][index]!s} at "
                f"{list(map(int, index))}"
            )
    return lost


def where_comparable(case: Case, answer: Values) -> Values:
    """The answer, with NaN wherever the reference has it."""
    return answer | {
        name: np.where(places, expected, answer[name])
        for name, expected in _comparable(case, answer)
        if (places := _nans(expected)).any()
    }


def _where_right(case: Case, answer: Values, original: Values) -> Values:
    """The answer, with the reference's value wherever a dropped NaN has moved the `original`.

    A choice that is made from such values, such as an arg-max, may be right by luck alone.
    """
    has_dropped = bool(lost_nans(case, original))
    excused = {}
    for name, expected in case.expected.items():
        ours, theirs = answer.get(name), original.get(name)
        if ours is None or theirs is None or ours.dtype != expected.dtype:
            continue
        if not is_float(expected.dtype) or theirs.shape != expected.shape:
            if has_dropped or not np.array_equal(theirs, expected):
                excused[name] = expected
        elif ours.shape == expected.shape:
            allowed = default_shares(expected)[0] * scale_of(expected)
            excused[name] = np.where(np.abs(theirs - expected) <= allowed, ours, expected)
    return answer | excused


def _comparable(case: Case, answer: Values) -> Iterator[tuple[str, Array]]:
    for name, expected in case.expected.items():
        found = answer.get(name)
        if found is not None and (found.shape, found.dtype) == (expected.shape, expected.dtype):
            yield name, expected


def _nans(value: Array) -> Array:
    return np.asarray(np.isnan(value) if is_float(value.dtype) else np.zeros(value.shape, bool))
