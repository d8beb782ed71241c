"""The comparison that a few trials get: the second model under TensorFlow's default settings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from graphwright_protos.v1.report_pb2 import RuntimeResult
from graphwright_rewriters.execution.runtime import RunError
from graphwright_rewriters.support import sandbox
from graphwright_rewriters.verify.judging.judge import Case, Gaps, Judge
from graphwright_rewriters.verify.judging.nans import NanRule, where_comparable
from graphwright_rewriters.verify.judging.ties import Playback
from graphwright_rewriters.verify.policy import Gap
from graphwright_rewriters.verify.runtimes.deployed import (
    DEPLOYED_RUNTIMES,
    Answer,
    Job,
    Loader,
    Run,
    Runtime,
)
from graphwright_rewriters.verify.runtimes.executable import Executable, state_owner
from graphwright_rewriters.verify.state.side import Values
from graphwright_rewriters.verify.verdicts import UnverifiableError

# Where a runtime gets both models wrong, the second is at fault only if this much further off.
_FAR_WORSE = 10


class DeployedCheck:
    """Starts the runs that can go on in another process, for `finish` to judge."""

    def __init__(
        self,
        judge: Judge,
        title: str,
        cases: Sequence[Case],
        first: Callable[[], Executable],
        second: Executable,
        loaders: Sequence[Loader],
        budget: Callable[[], sandbox.Budget],
        nan_rule: NanRule | None,
    ) -> None:
        """The cases with one NaN come after the usual ones, and those with empty inputs last."""
        self._nan_rule = nan_rule
        self._judge, self._cases, self._budget = judge, cases, budget
        self._first = functools.cache(first)
        self._job = Job(title, second, loaders, [case.request for case in cases])
        self._ordinary = sum(not (case.trial.is_empty or case.trial.has_nan) for case in cases)
        self._convolves = second.has_op("Conv")
        self._runs = {runtime: self._start(runtime, self._job) for runtime in DEPLOYED_RUNTIMES}
        self._originals: dict[tuple[Runtime, Loader], list[Answer] | str] = {}

    def abandon(self) -> None:
        for run in self._runs.values():
            run.abandon()

    def finish(self) -> None:
        """Add to the evidence, or raise if the models differ or nothing can be said."""
        for runtime, run in self._runs.items():
            entry = self._judge.evidence.runtime(runtime.name)
            entry.trials = len({id(case.trial) for case in self._cases[: self._ordinary]})
            try:
                self._judge_run(runtime, run)
            except sandbox.StoppedError as error:
                raise self._stopped(runtime, error) from None

    def _judge_run(self, runtime: Runtime, run: Run) -> None:
        try:
            answers = run.answers()
        except sandbox.CrashedError as error:
            originals = (self._original(runtime, loader) for loader in self._job.loaders)
            if not any(isinstance(original, str) for original in originals):
                raise sandbox.StoppedError(
                    f"{error} on the second model, and not on the first"
                ) from None
            self._blame_tensorflow(runtime, "it crashes TensorFlow")
            return
        for loader, found in answers.items():
            if self._nan_rule:
                run_first = functools.partial(self._run_first, runtime, loader)
                found = self._nan_rule.apply(runtime.name, self._cases, found, run_first)
            for number, answer in enumerate(found):
                if self._cases[number].trial.is_empty:
                    self._judge_empty(runtime, loader, number, answer)
                elif isinstance(answer, RunError):
                    self._judge_failure(runtime, loader, number, answer)
                else:
                    self._judge_answer(runtime, loader, number, answer)

    def _judge_empty(self, runtime: Runtime, loader: Loader, number: int, answer: Answer) -> None:
        """It counts against the second model only if the first gets all of it right."""
        case = self._cases[number]
        if self._is_right(case, answer):
            return
        originals = self._original(runtime, loader)
        found = [] if isinstance(originals, str) else originals[number : number + 1]
        if not any(self._is_right(case, original) for original in found):
            return
        if not isinstance(answer, RunError):
            self._judge_answer(runtime, loader, number, answer)
        elif not answer.is_exhausted:
            raise self._judge.failure(case, answer, runtime.name)

    def _is_right(self, case: Case, answer: Answer) -> bool:
        if isinstance(answer, RunError):
            return False
        return not self._judge.mismatches(case, where_comparable(case, answer))

    def _judge_failure(
        self, runtime: Runtime, loader: Loader, number: int, error: RunError
    ) -> None:
        if not error.is_exhausted:
            originals = self._original(runtime, loader)
            original = originals if isinstance(originals, str) else originals[number]
            if not isinstance(original, dict):
                self._check_budget(original)
                self._blame_tensorflow(runtime, f"it fails: {original}")
                return
        case = self._cases[number]
        replay = functools.partial(self._replay, runtime, loader, case)
        if not self._judge.fails_by_rounding(case, error, replay):
            raise self._judge.failure(case, error, runtime.name)

    def _judge_answer(self, runtime: Runtime, loader: Loader, number: int, answer: Values) -> None:
        judge, case = self._judge, self._cases[number]
        answer = where_comparable(case, answer)
        replay = functools.partial(self._replay, runtime, loader, case)
        if not judge.beyond_rounding(case, answer, runtime.name, replay):
            return
        originals = self._original(runtime, loader)
        if not isinstance(originals, str) and isinstance(original := originals[number], dict):
            case = judge.allowing_for(case, original)
        wrong = judge.beyond_rounding(case, answer, runtime.name)
        if not wrong or judge.is_near_tie(
            case, functools.partial(self._replay, runtime, loader, case)
        ):
            return
        if number < self._ordinary and not (wrong := self._not_shared(runtime, loader, wrong)):
            return
        if reason := judge.unsettled(case, wrong):
            # The plain comparison has agreed, so only this runtime is left in doubt.
            judge.evidence.runtime(runtime.name).outcome = RuntimeResult.OUTCOME_UNKNOWN
            self._note(runtime, f"nothing was shown. {reason}")
            return
        raise judge.difference(case, wrong, runtime.name)

    def _not_shared(self, runtime: Runtime, loader: Loader, wrong: Gaps) -> Gaps:
        """Of what the second model gets wrong, that which the first gets right in this runtime."""
        originals = self._original(runtime, loader)
        if isinstance(originals, str):
            self._blame_tensorflow(runtime, f"it fails: {originals}")
            return {}
        for case, original in zip(self._cases[: self._ordinary], originals, strict=False):
            if isinstance(original, RunError):
                self._check_budget(original)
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

    def _original(self, runtime: Runtime, loader: Loader) -> list[Answer] | str:
        """The first model's own answers in a runtime, or why there are none."""
        if (runtime, loader) not in self._originals:
            title = f"{self._job.title} of the first"
            job = self._job._replace(title=title, executable=self._first(), loaders=[loader])
            try:
                self._originals[runtime, loader] = self._start(runtime, job).answers()[loader]
            except sandbox.CrashedError:
                self._originals[runtime, loader] = "it crashes TensorFlow"
        return self._originals[runtime, loader]

    def _run_first(self, runtime: Runtime, loader: Loader, cases: list[Case]) -> list[Answer]:
        title, requests = f"{self._job.title} of the first", [case.request for case in cases]
        return self._start(runtime, Job(title, self._first(), [loader], requests)).answers()[loader]

    def _replay(
        self, runtime: Runtime, loader: Loader, case: Case, playback: Playback
    ) -> Values | None:
        requests = [case.request._replace(may_crash=False)] * 2
        job = self._job._replace(loaders=[loader], requests=requests, listeners=[None, playback])
        untouched, replayed = self._start(runtime, job).answers()[loader]
        # Taps may keep a faulty fusion from firing, and then their agreement shows nothing.
        if isinstance(replayed, RunError) or self._is_right(case, untouched):
            return None
        return where_comparable(case, replayed)

    def _start(self, runtime: Runtime, job: Job) -> Run:
        if runtime.has_onednn and self._convolves:
            # oneDNN gives an empty convolution the shape of its input, in either model.
            job = job._replace(requests=[r for r in job.requests if not r.may_crash])
        try:
            return Run(runtime, job, self._budget())
        except sandbox.StoppedError as error:
            raise self._stopped(runtime, error) from None

    def _stopped(self, runtime: Runtime, error: sandbox.StoppedError) -> UnverifiableError:
        self._judge.evidence.runtime(runtime.name).outcome = RuntimeResult.OUTCOME_UNKNOWN
        return UnverifiableError(
            f"With {runtime.name}, the check {error}. Raise the budget (--verify-seconds, "
            "--verify-memory).",
            interrupted=True,
        )

    def _check_budget(self, outcome: RunError | str) -> None:
        if isinstance(outcome, RunError) and outcome.is_exhausted:
            raise sandbox.StoppedError(f"ran out of its budget: {outcome}")

    def _blame_tensorflow(self, runtime: Runtime, symptom: str) -> None:
        self._judge.evidence.runtime(runtime.name).outcome = RuntimeResult.OUTCOME_BOTH_WRONG
        self._note(runtime, f"TensorFlow gets the first model wrong too ({symptom}).")

    def _note(self, runtime: Runtime, text: str) -> None:
        notes, start = self._judge.evidence.result.notes, f"With {runtime.name}, "
        if not any(note.startswith(start) for note in notes):
            notes.append(start + text)


def _is_far_worse(ours: Gap, theirs: Gap) -> bool:
    """A mismatch with no error is one of shapes, integers or infinities, and has no size."""
    return bool(theirs.error) and (
        not ours.error or ours.relative_error > _FAR_WORSE * theirs.relative_error
    )
