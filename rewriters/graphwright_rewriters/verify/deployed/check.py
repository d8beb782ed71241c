"""The comparison that a few trials get: the second model under TensorFlow's default settings."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from graphwright_protos.v1.report_pb2 import RuntimeResult
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.runtimes.executable import state_owner
from graphwright_rewriters.verify.checks.judge import Case, Gaps, Judge
from graphwright_rewriters.verify.checks.nans import NanRule, where_comparable
from graphwright_rewriters.verify.checks.ties import Playback
from graphwright_rewriters.verify.deployed.jobs import (
    Answer,
    Loader,
    Run,
    Runtime,
)
from graphwright_rewriters.verify.deployed.models import Deployment
from graphwright_rewriters.verify.deployed.warm_up import WarmUp
from graphwright_rewriters.verify.policy import Gap
from graphwright_rewriters.verify.runs.cost import Cost
from graphwright_rewriters.verify.state.side import Values
from graphwright_rewriters.verify.verdicts import UnverifiableError

# Where a runtime gets both models wrong, the second is at fault only if this much further off.
_FAR_WORSE = 10
_CASES = "the cases"


Measure = Callable[[str, Loader, Case, Values], None]
"""Takes a lossy model's answer in a runtime, in place of the judgement up to rounding."""


class DeployedCheck:
    """Starts the runs that can go on in another process, for `finish` to judge."""

    def __init__(
        self,
        judge: Judge,
        deployment: Deployment,
        cases: Sequence[Case],
        loaders: Mapping[Runtime, Sequence[Loader]],
        *,
        nan_rule: NanRule | None,
        warm_up: WarmUp | None,
        measure: Measure | None,
    ) -> None:
        """The cases with one NaN come after the usual ones, and those with empty inputs last."""
        self._nan_rule = nan_rule
        self._judge, self._deployment, self._cases = judge, deployment, cases
        self._loaders, self._warm_up, self._measure = loaders, warm_up, measure
        self._ordinary = sum(not (case.trial.is_empty or case.trial.has_nan) for case in cases)
        self._convolves = deployment.second.has_op("Conv")
        self._originals: dict[tuple[Runtime, Loader], list[Answer]] = {}
        self._runs: dict[Runtime, Run] = {}
        for runtime, wanted in loaders.items():
            with self._within_budget(runtime):
                requests = self._requests(runtime)
                self._runs[runtime] = deployment.start_second(_CASES, runtime, wanted, requests)

    def abandon(self) -> None:
        for run in self._runs.values():
            run.abandon()

    def finish(self) -> None:
        """Add to the evidence, or raise if the models differ or nothing can be said."""
        doubts = []
        for runtime, run in self._runs.items():
            entry = self._judge.evidence.runtime(runtime.name)
            entry.trials = len({id(case.trial) for case in self._cases[: self._ordinary]})
            try:
                with self._within_budget(runtime):
                    self._judge_run(runtime, run)
            except UnverifiableError as error:
                entry.outcome = RuntimeResult.OUTCOME_UNKNOWN
                doubts.append(error)  # Another runtime may still show a difference.
        self._judge.evidence.result.notes.extend(self._deployment.notes)
        if doubts:
            raise doubts[0]

    def _judge_run(self, runtime: Runtime, run: Run) -> None:
        requests, doubts = self._requests(runtime), []
        answers = self._deployment.with_xla_if_due(_CASES, runtime, requests, run.result())
        for loader, found in answers.items():
            if self._nan_rule:
                run_first = functools.partial(self._first_on_nans, runtime, loader)
                found = self._nan_rule.apply(runtime.name, self._cases, found, run_first)
            for number, answer in enumerate(found):
                try:
                    self._judge_case(runtime, loader, number, answer)
                except UnverifiableError as error:
                    doubts.append(error)
        if doubts:
            raise doubts[0]
        if self._warm_up and Loader.SERVER in self._loaders[runtime]:
            self._warm_up.replay(self._deployment, runtime)

    def _judge_case(self, runtime: Runtime, loader: Loader, number: int, answer: Answer) -> None:
        case = self._cases[number]
        if case.trial.is_empty:
            self._judge_empty(runtime, loader, number, answer)
        elif isinstance(answer, RunError):
            self._judge_failure(runtime, loader, number, answer)
        elif self._measure:
            self._measure(runtime.name, loader, case, answer)
        else:
            self._judge_answer(runtime, loader, number, answer)

    def _judge_empty(self, runtime: Runtime, loader: Loader, number: int, answer: Answer) -> None:
        """It counts against the second model only if the first gets all of it right."""
        case = self._cases[number]
        if self._is_right(case, answer):
            return
        if isinstance(answer, RunError):
            original, cost = self._first_alone(runtime, loader, number)
            if self._is_right(case, original) and cost.symptom(answer, answer.waited):
                raise self._judge.failure(replace(case, cost=cost), answer, runtime.name)
        elif self._is_right(case, self._original(runtime, loader, number)):
            self._judge_answer(runtime, loader, number, answer)

    def _is_right(self, case: Case, answer: Answer) -> bool:
        if isinstance(answer, RunError):
            return False
        return not self._judge.mismatches(case, where_comparable(case, answer))

    def _judge_failure(
        self, runtime: Runtime, loader: Loader, number: int, error: RunError
    ) -> None:
        case = self._cases[number]
        if error.is_exhausted or error.is_crash:
            original, cost = self._first_alone(runtime, loader, number)
            case = replace(case, cost=cost)
        else:
            original = self._original(runtime, loader, number)
        if isinstance(original, RunError):
            _check_budget(original)
            self._blame_tensorflow(runtime, f"it fails: {original}")
            return
        replay = functools.partial(self._replay, runtime, loader, case)
        if not self._judge.fails_by_rounding(case, error, replay):
            raise self._judge.failure(case, error, runtime.name)

    def _judge_answer(self, runtime: Runtime, loader: Loader, number: int, answer: Values) -> None:
        judge, case = self._judge, self._cases[number]
        answer = where_comparable(case, answer)
        replay = functools.partial(self._replay, runtime, loader, case)
        if not judge.beyond_rounding(case, answer, runtime.name, replay):
            return
        if isinstance(original := self._original(runtime, loader, number), dict):
            case = judge.allowing_for(case, original)
        wrong = judge.beyond_rounding(case, answer, runtime.name)
        if not wrong or judge.is_near_tie(
            case, functools.partial(self._replay, runtime, loader, case)
        ):
            return
        if number < self._ordinary and not (
            wrong := self._not_shared(runtime, loader, number, wrong)
        ):
            return
        if reason := judge.unsettled(case, wrong):
            # The plain comparison has agreed, so only this runtime is left in doubt.
            judge.evidence.runtime(runtime.name).outcome = RuntimeResult.OUTCOME_UNKNOWN
            self._note(runtime, f"nothing was shown. {reason}")
            return
        raise judge.difference(case, wrong, runtime.name)

    def _not_shared(self, runtime: Runtime, loader: Loader, place: int, wrong: Gaps) -> Gaps:
        """Of what the second model gets wrong, that which the first gets right in this runtime."""
        for number, case in enumerate(self._cases[: self._ordinary]):
            if isinstance(original := self._original(runtime, loader, number), RunError):
                if (
                    number != place
                ):  # Failing on one input is no excuse for a wrong answer to another.
                    continue
                _check_budget(original)
                shared, symptom = set(wrong) & set(case.request.outputs), f"it fails: {original}"
            else:
                theirs = self._judge.mismatches(case, where_comparable(case, original))
                names = [n for n in wrong if n in theirs and not _is_far_worse(wrong[n], theirs[n])]
                shared = set(names)
                symptom = "".join(
                    f"{state_owner(n) or n!r}: {theirs[n].mismatch}" for n in names[:1]
                )
            if shared:
                self._blame_tensorflow(runtime, symptom)
                wrong = {name: gap for name, gap in wrong.items() if name not in shared}
        return wrong

    def _original(self, runtime: Runtime, loader: Loader, number: int) -> Answer:
        """The first model's own answer in a runtime. A crash or a hang stands for later ones."""
        if (runtime, loader) not in self._originals:
            found, _ = self._deployment.run_first(_CASES, runtime, loader, self._requests(runtime))
            self._originals[runtime, loader] = found
        return self._originals[runtime, loader][: number + 1][-1]

    def _first_alone(self, runtime: Runtime, loader: Loader, number: int) -> tuple[Answer, Cost]:
        requests = [self._cases[number].request]
        (answer,), cost = self._deployment.run_first(f"case {number}", runtime, loader, requests)
        return answer, cost

    def _first_on_nans(self, runtime: Runtime, loader: Loader, cases: list[Case]) -> list[Answer]:
        requests = [case.request for case in cases]
        answers, _ = self._deployment.run_first("NaN", runtime, loader, requests)
        if isinstance(last := answers[-1], RunError) and last.is_crash:
            self._blame_tensorflow(runtime, f"it fails: {last}")
        return answers + [last] * (len(cases) - len(answers))

    def _replay(
        self, runtime: Runtime, loader: Loader, case: Case, playback: Playback
    ) -> Values | None:
        requests, listeners = [case.request] * 2, [None, playback]
        run = self._deployment.start_second("replay", runtime, [loader], requests, listeners)
        answers = run.result().answers[loader]
        untouched, replayed = answers[0], answers[-1]
        # Taps may keep a faulty fusion from firing, and then their agreement shows nothing.
        if isinstance(replayed, RunError) or self._is_right(case, untouched):
            return None
        return where_comparable(case, replayed)

    def _requests(self, runtime: Runtime) -> list[Request]:
        """oneDNN gives an empty convolution the shape of its input, in either model."""
        skips_empty = runtime.has_onednn and self._convolves
        return [case.request for case in self._cases if not (skips_empty and case.trial.is_empty)]

    @contextlib.contextmanager
    def _within_budget(self, runtime: Runtime) -> Iterator[None]:
        try:
            yield
        except sandbox.StoppedError as error:
            raise UnverifiableError(
                f"With {runtime.name}, the check {error}. Raise the budget with "
                "`check.max_seconds` or `check.max_memory_bytes`.",
                interrupted=True,
            ) from None

    def _blame_tensorflow(self, runtime: Runtime, symptom: str) -> None:
        self._judge.evidence.runtime(runtime.name).outcome = RuntimeResult.OUTCOME_BOTH_WRONG
        self._note(runtime, f"TensorFlow gets the first model wrong too ({symptom}).")

    def _note(self, runtime: Runtime, text: str) -> None:
        notes, start = self._judge.evidence.result.notes, f"With {runtime.name}, "
        if not any(note.startswith(start) for note in notes):
            notes.append(start + text)


def _check_budget(error: RunError) -> None:
    if error.is_exhausted:
        raise sandbox.StoppedError(f"ran out of its budget: {error}")


def _is_far_worse(ours: Gap, theirs: Gap) -> bool:
    """A mismatch with no error is one of shapes, integers or infinities, and has no size."""
    return bool(theirs.error) and (
        not ours.error or ours.relative_error > _FAR_WORSE * theirs.relative_error
    )
