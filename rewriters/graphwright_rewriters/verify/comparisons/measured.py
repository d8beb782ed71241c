"""Comparing a model with a lossy one: on the samples, or else on ordinary made-up inputs."""

from __future__ import annotations

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from graphwright_protos.v1.report_pb2 import OutputError, RuntimeResult, Verification
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.layout_search import PROBE_RESTRICTIONS
from graphwright_rewriters.inputs.layouts import Layout
from graphwright_rewriters.inputs.supplied import Feed
from graphwright_rewriters.inputs.trials import FEW_TRIALS, Trial, ordinary_trials
from graphwright_rewriters.inputs.values import Restriction, ValueMaker
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Check
from graphwright_rewriters.runtimes.base import Values
from graphwright_rewriters.runtimes.reference import Reference
from graphwright_rewriters.support.phrases import counted
from graphwright_rewriters.support.sample_messages import write_npz
from graphwright_rewriters.verify import accuracy
from graphwright_rewriters.verify.accuracy import Allowance, Errors
from graphwright_rewriters.verify.checks.judge import Case
from graphwright_rewriters.verify.comparisons.comparison import Comparison, Effort
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.runs.generators import ForcedRunner, is_clear, is_generator
from graphwright_rewriters.verify.verdicts import DifferentError

_MADE_UP_TRIALS = 32
# By this many trials, this many seconds will do.
_ENOUGH = (4, 1.0)
_FEW_CHOICES = 100
_FAR_OFF = 0.25
_CLAMPED = 3e38


class Measurement(Comparison):
    def __init__(self, pair: Pair, values: ValueMaker, check: Check, effort: Effort) -> None:
        super().__init__(pair, values, check, effort)
        allowance = Allowance.of(check)
        assert allowance
        self._allowance, self._compare_case = allowance, self._measure
        self._errors: defaultdict[str, defaultdict[str, Errors]] = defaultdict(
            lambda: defaultdict(Errors)
        )
        """By runtime, and there by loader."""
        self._held_back = _HeldBack(self._inputs, check, self._samples)
        side = pair.sides[0]
        self._generates = pair.runtime == Reference.name and is_generator(
            side.graph, side.needed(self._plan.outputs)
        )
        self._clear: set[str] = set()
        """The trials on which a generator has to give the same tokens in any runtime."""
        self._unequal: set[str] = set()

    @cached_property
    def _forced(self) -> list[ForcedRunner]:
        return [ForcedRunner(each.executable, each.settings) for each in self._pair.runners]

    def _measure(self, case: Case) -> None:
        runtime, answer = self._pair.runtime, self._judge.answer(case)
        if self._generates and not case.trial.has_nan:
            self._check_whole(runtime, case, outputs_of(case), answer)
            self._note_tokens(case, answer)
            try:
                expected, answer = self._follow(self._forced[1], case)
            except RunError as error:
                raise self._judge.failure(case, error, runtime) from None
            if is_clear(expected, answer):
                self._clear.add(case.trial.label)
            self._add_errors(runtime, "", case, expected, answer)
        else:
            self._add_errors(runtime, "", case, outputs_of(case), answer)
        self._evidence.add_run(case.request.outputs, case.expected)

    def _follow(self, runner: ForcedRunner, case: Case) -> tuple[Values, Values]:
        lead = self._forced[0].lead(case.request, self._seconds)
        return runner.follow(lead, case.request, self._seconds)

    def _note_tokens(self, case: Case, answer: Values) -> None:
        tokens = {n: value for n, value in outputs_of(case).items() if not is_float(value.dtype)}
        is_same = all(np.array_equal(value, answer[name]) for name, value in tokens.items())
        if case.is_usual and not (is_same or self._held_back.is_part(case.trial)):
            self._unequal.add(case.trial.label)

    def _run_trials(self) -> None:
        self._gather_cases()
        self._add_cases_with_nan(FEW_TRIALS)
        self._start_deployed(self._add)
        self._finish_deployed()

    def _gather_cases(self) -> None:
        if layouts := self._find_layouts():
            # A warm-up request is often all zeros, so a budget never rests on those alone.
            self._carried = [] if self._samples else self._carried
            self._run_samples(layouts[0])
            self._run_rows_held_back(layouts[0])
            if not (self._samples and self._cases):
                self._keep(self._run_ordinary(layouts))
            if self._unshown() and not self._evidence.result.sample_trials:
                self._keep(self._run_mild(layouts))

    def _run_rows_held_back(self, layout: Layout) -> None:
        """Those that are only a part of a sample's run. They count as no trial of their own."""
        for label, values, _ in self._held_back.parts:
            trial = self._maker.completed(label, values, layout, PROBE_RESTRICTIONS[0])
            done = self._compare(trial, self._plan.groups)
            self._cases += (case for group, case in done if group.required)

    def _run_ordinary(self, layouts: list[Layout]) -> Iterator[list[Case]]:
        start, failures = time.monotonic(), Counter[Restriction]()
        # With random ops, each trial takes a new session in every runtime.
        wanted = _ENOUGH[0] if self._pair.is_random else _MADE_UP_TRIALS if self._has_inputs else 1
        for count, index in enumerate(ordinary_trials(wanted)):
            if count >= _ENOUGH[0] and time.monotonic() - start > _ENOUGH[1]:
                return
            if done := self._try_restrictions(index, layouts[count % len(layouts)], failures):
                yield self._counted(done)

    def _add(self, runtime: str, loader: str, case: Case, answer: Values) -> None:
        """A loader cannot be made to follow the first model, so a generator may go its own way."""
        expected = outputs_of(case)
        if self._generates and case.trial.label not in self._clear:
            self._check_whole(runtime, case, expected, answer)
            self._note_tokens(case, answer)
            expected = {}
        self._add_errors(runtime, loader, case, expected, answer)

    def _check_whole(self, runtime: str, case: Case, expected: Values, answer: Values) -> None:
        for name, value in expected.items():
            rules = {"keeps_nan": runtime == Reference.name, "may_spread_nan": case.trial.has_nan}
            if detail := breakage(value, answer.get(name), **rules):
                raise DifferentError(case.trial, output=name, detail=detail, runtime=runtime)

    def _add_errors(
        self, runtime: str, loader: str, case: Case, expected: Values, answer: Values
    ) -> None:
        self._check_whole(runtime, case, expected, answer)
        if case.trial.has_nan:
            return
        self._held_back.add((runtime, loader), case.trial, expected, answer)
        if not self._held_back.is_part(case.trial):
            self._errors[runtime][loader].add(expected, answer, is_sample=case.trial.is_sample)

    def _conclude(self) -> Verification:
        errors = accuracy.worst_of(e for found in self._errors.values() for e in found.values())
        if (self._plan.gaps or self._unshown()) and not any(map(self._allowance.excess, errors)):
            return super()._conclude()
        result = self._evidence.result
        result.notes.extend(self._plan.notes)
        for name, by_loader in self._errors.items():
            entry = self._evidence.runtime(name)
            entry.outcome = RuntimeResult.OUTCOME_MEASURED
            entry.max_error = max(
                (e.max_error for e in accuracy.worst_of(by_loader.values())), default=0
            )
        needed = {
            name for name, i in self._inputs.items() if not i.has_default
        } - self._maker.held.keys()
        result.accuracy.on_real_inputs = 0 < result.sample_trials == result.trials and all(
            needed <= feed.values.keys() for feed in self._samples
        )
        held_back = accuracy.worst_of(self._held_back.errors.values())
        result.accuracy.held_back_rows = sum(self._held_back.rows.values())
        accuracy.set_errors(result, errors, held_back)
        self._judge_budget(result, errors, held_back)
        return result

    def _judge_budget(
        self, result: Verification, errors: list[OutputError], held_back: list[OutputError]
    ) -> None:
        result.verdict = Verification.VERDICT_APPROXIMATE
        result.reason = accuracy.approximation(result)
        choices = [error.choices for error in errors if error.choices]
        is_far_off = any(error.rms_relative_error > _FAR_OFF for error in errors)
        if is_far_off and self._allowance.is_boundless:
            result.notes.append("That is far off. A budget keeps sensitive weights in float.")
        if self._generates:
            result.notes.append(
                "It is a generator, so each step was measured given the first model's tokens. Left "
                f"to itself, it chose others in {counted(len(self._unequal), 'trial')} of "
                f"{result.trials}."
            )
        if self._pair.doubts:
            result.notes.append(f"The errors may be too large, since {self._pair.doubts[0]}")
        if self._allowance.min_agreement is not None and choices and min(choices) < _FEW_CHOICES:
            result.notes.append("Agreement on under 100 rows says little. Give more samples.")
        for place, part in (("", errors), (f" on {accuracy.held_back_rows(result)}", held_back)):
            for error in part:
                if detail := self._allowance.excess(error):
                    result.verdict = Verification.VERDICT_DIFFERENT
                    result.reason = f"{error.name!r} is past the budget{place}: {detail}."
                    result.difference.output, result.difference.detail = error.name, detail
                    return


class _HeldBack:
    """The runs that calibration did not see, and the errors on those alone."""

    def __init__(self, inputs: supplied.Inputs, check: Check, given: Sequence[Feed]) -> None:
        held = [feed for s in check.held_back for feed in supplied.read_sample(inputs, s)]
        runs = {_digest(feed): feed.label for feed in given} if held else {}
        labels = [runs.get(_digest(feed), feed.label) for feed in held]
        self._labels, self._whole = set(labels), set(runs.values())
        self.parts = [f for f, label in zip(held, labels, strict=True) if label not in self._whole]
        """Those that need a run of their own."""
        self.errors: defaultdict[tuple[str, str], Errors] = defaultdict(Errors)
        self.rows: dict[str, int] = {}

    def is_part(self, trial: Trial) -> bool:
        return trial.label in self._labels and trial.label not in self._whole

    def add(self, place: tuple[str, str], trial: Trial, expected: Values, answer: Values) -> None:
        """`place` is a runtime and a loader."""
        if trial.label in self._labels:
            self.errors[place].add(expected, answer, is_sample=True)
            fed, fetched = (
                {len(value) for value in values.values() if value.ndim}
                for values in (trial.inputs, expected)
            )
            self.rows[trial.label] = max(fed & fetched, default=1)


def _digest(feed: Feed) -> bytes:
    return hashlib.sha256(write_npz(dict(sorted(feed.values.items())))).digest()


def outputs_of(case: Case) -> Values:
    return {name: case.expected[name] for name in case.request.outputs if name in case.expected}


def breakage(
    expected: Array, actual: Array | None, *, keeps_nan: bool = False, may_spread_nan: bool = False
) -> str:
    """What is wrong with a value, if that is more than an error with a size.

    Optimized kernels may clamp an infinity to the largest number. For NaN they have `NanRule`.
    Bytes cannot hold NaN, so int8 spreads it over the example that has it.
    """
    if actual is None:
        return "the second model gives no such value"
    if expected.dtype != actual.dtype:
        return f"its dtype is {actual.dtype}, not {expected.dtype}"
    if expected.ndim != actual.ndim:
        return f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
    if not is_float(expected.dtype) or expected.shape != actual.shape:
        return ""
    lost = np.isfinite(expected) & ~np.isfinite(actual)
    if may_spread_nan:
        lost &= ~np.isnan(expected).any(tuple(range(1, expected.ndim)), keepdims=True)
    if lost.any():
        return "it has NaN or infinity where the first model has numbers"
    old, new = expected.real.astype(np.float64), actual.real.astype(np.float64)
    if (np.isinf(old) & ~(np.sign(old) * new >= _CLAMPED)).any():
        return "it lacks an infinity that the first model has"
    if keeps_nan and (np.isnan(old) & np.isfinite(new)).any():
        return "it has numbers where the first model has NaN"
    return ""
