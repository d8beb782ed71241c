"""Judging the second model's answers in one runtime, which may get the first model wrong too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from graphwright_protos.v1.report_pb2 import RuntimeResult
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Values
from graphwright_rewriters.runtimes.executable import state_owner
from graphwright_rewriters.verify.checks.judge import Answer, Case, Gaps, Judge
from graphwright_rewriters.verify.checks.nans import NanRule, where_comparable
from graphwright_rewriters.verify.checks.ties import Playback
from graphwright_rewriters.verify.deployed.jobs import JobResult
from graphwright_rewriters.verify.deployed.models import SECOND, DeployedPair, Setting
from graphwright_rewriters.verify.policy import Gap
from graphwright_rewriters.verify.runs.cost import Cost
from graphwright_rewriters.verify.verdicts import UnverifiableError

# Where a runtime gets both models wrong, the second is at fault only if this much further off.
_FAR_WORSE = 10

Measure = Callable[[str, str, Case, Values], None]
"""Takes a lossy model's answer by its row and loader, in place of the judgement up to rounding."""


class SettingJudge:
    """The first model is run only where there is a disagreement to explain."""

    def __init__(
        self, judge: Judge, models: DeployedPair, setting: Setting, cases: Sequence[Case]
    ) -> None:
        self._judge, self._models, self._setting, self._cases = judge, models, setting, cases
        self._row = setting.row
        self.blames_runtime = False

    def judge_all(self, result: JobResult, nans: NanRule | None, measure: Measure | None) -> None:
        answers, doubts = _with_state(self._cases, result), []
        if nans:
            answers = nans.apply(self._row, self._cases, answers, self._first_on_nans)
        for number, (case, answer) in enumerate(zip(self._cases, answers, strict=False)):
            try:
                if case.trial.is_empty:
                    self._judge_empty(number, answer)
                elif isinstance(answer, RunError):
                    self._judge_failure(number, answer)
                elif measure:
                    measure(self._row, self._setting.runtime.title, case, answer)
                else:
                    self._judge_answer(number, answer)
            except UnverifiableError as error:
                doubts.append(error)
        if doubts:
            raise doubts[0]

    def _judge_empty(self, number: int, answer: Answer) -> None:
        """It counts against the second model only if the first gets all of it right."""
        case = self._cases[number]
        if self._is_right(case, answer):
            return
        if isinstance(answer, RunError):
            original, cost = self._first_alone(number)
            if self._is_right(case, original) and cost.symptom(answer, answer.waited):
                raise self._judge.failure(replace(case, cost=cost), answer, self._row)
        elif self._is_right(case, self._originals[number]):
            self._judge_answer(number, answer)

    def _is_right(self, case: Case, answer: Answer) -> bool:
        return not isinstance(answer, RunError) and not self._mismatches(case, answer)

    def _mismatches(self, case: Case, answer: Values) -> Gaps:
        return self._judge.mismatches(case, where_comparable(case, answer))

    def _judge_failure(self, number: int, error: RunError) -> None:
        case = self._cases[number]
        if error.is_exhausted or error.is_crash:
            original, cost = self._first_alone(number)
            case = replace(case, cost=cost)
        else:
            original = self._originals[number]
        if isinstance(original, RunError):
            _check_budget(original)
            self._blame_runtime(f"it fails: {original}")
        elif not self._judge.fails_by_rounding(case, error, functools.partial(self._replay, case)):
            raise self._judge.failure(case, error, self._row)

    def _judge_answer(self, number: int, answer: Values) -> None:
        judge, case = self._judge, self._cases[number]
        answer = where_comparable(case, answer)
        replay = functools.partial(self._replay, case, answer=answer)
        if not judge.beyond_rounding(case, answer, self._row, replay):
            return
        if isinstance(original := self._originals[number], dict):
            case = judge.allowing_for(case, original)
        wrong = judge.beyond_rounding(case, answer, self._row)
        replay = functools.partial(self._replay, case, answer=answer)
        if not wrong or judge.is_near_tie(case, replay):
            return
        if case.is_usual and not (wrong := self._not_shared(number, wrong)):
            return
        if reason := judge.unsettled(case, wrong):
            # The plain comparison has agreed, so only this runtime is left in doubt.
            judge.evidence.excuse(
                self._row, RuntimeResult.OUTCOME_UNKNOWN, f"nothing was shown. {reason}"
            )
            return
        raise judge.difference(case, wrong, self._row)

    def _not_shared(self, place: int, wrong: Gaps) -> Gaps:
        """Of what the second model gets wrong, that which the first gets right in this runtime."""
        for number, case in enumerate(case for case in self._cases if case.is_usual):
            if isinstance(original := self._originals[number], RunError):
                # Failing on one input is no excuse for a wrong answer to another.
                if number != place:
                    continue
                _check_budget(original)
                shared, symptom = set(wrong) & set(case.request.outputs), f"it fails: {original}"
            else:
                theirs = self._mismatches(case, original)
                names = [n for n in wrong if n in theirs and not _is_far_worse(wrong[n], theirs[n])]
                shared = set(names)
                symptom = "".join(
                    f"{state_owner(n) or n!r}: {theirs[n].mismatch}" for n in names[:1]
                )
            if shared:
                self._blame_runtime(symptom)
                wrong = {name: gap for name, gap in wrong.items() if name not in shared}
        return wrong

    def _run_first(self, purpose: str, cases: Sequence[Case]) -> tuple[list[Answer], Cost]:
        """A crash or a hang stands for the later answers too."""
        result = self._models.run_first(purpose, self._setting, [case.request for case in cases])
        answers = _with_state(cases, result)
        return answers + answers[-1:] * (len(cases) - len(answers)), result.cost

    @functools.cached_property
    def _originals(self) -> list[Answer]:
        return self._run_first("the cases", self._cases)[0]

    def _first_alone(self, number: int) -> tuple[Answer, Cost]:
        (answer,), cost = self._run_first(f"case {number}", [self._cases[number]])
        return answer, cost

    def _first_on_nans(self, cases: list[Case]) -> list[Answer]:
        answers, _ = self._run_first("NaN", cases)
        if isinstance(last := answers[-1], RunError) and last.is_crash:
            self._blame_runtime(f"it fails: {last}")
        return answers

    def _replay(
        self, case: Case, playback: Playback, answer: Values | None = None
    ) -> Values | None:
        """In a session, which has to go wrong wherever the `answer` to be explained has."""
        requests, listeners = [case.request] * 2, [None, playback]
        answers = self._models.run(SECOND, "replay", self._setting, requests, listeners).answers
        untouched, replayed = answers[0], answers[-1]
        # Taps may keep a faulty fusion from firing, and then their agreement shows nothing.
        if isinstance(replayed, RunError) or self._is_right(case, untouched):
            return None
        if answer and self._setting.runtime.stand_in and not isinstance(untouched, RunError):
            wrong, reproduced = (self._mismatches(case, found) for found in (answer, untouched))
            if wrong.keys() - reproduced.keys():
                return None
        return where_comparable(case, replayed)

    def _blame_runtime(self, symptom: str) -> None:
        self.blames_runtime = True
        culprit = "TensorFlow" if self._setting.runtime.may_use_onednn else "the runtime"
        text = f"{culprit} gets the first model wrong too ({symptom})."
        self._judge.evidence.excuse(self._row, RuntimeResult.OUTCOME_BOTH_WRONG, text)


def _with_state(cases: Sequence[Case], result: JobResult) -> list[Answer]:
    """A loader does not show what a call has written, so that is left to the session's run."""
    answers = list(result.answers)
    for number, (case, answer) in enumerate(zip(cases, answers, strict=False)):
        if result.is_staged and not isinstance(answer, RunError):
            answers[number] = {k: v for k, v in case.expected.items() if state_owner(k)} | answer
    return answers


def _check_budget(error: RunError) -> None:
    if error.is_exhausted:
        raise sandbox.StoppedError(f"ran out of its budget: {error}")


def _is_far_worse(ours: Gap, theirs: Gap) -> bool:
    """A mismatch with no error is one of shapes, integers or infinities, and has no size."""
    return bool(theirs.error) and (
        not ours.error or ours.relative_error > _FAR_WORSE * theirs.relative_error
    )
