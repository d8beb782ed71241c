"""The comparison that a few trials get: the second model in each runtime of its target.

A SavedModel goes through the loaders that its users call. Those can neither put state back nor be
tapped, and take only a model that is wholly on the allowlist. A session stands in for the rest.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphwright_protos.v1.report_pb2 import RuntimeResult
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.runtimes.session import DefaultSession
from graphwright_rewriters.verify.checks.judge import Case, Judge
from graphwright_rewriters.verify.checks.nans import NanRule
from graphwright_rewriters.verify.deployed.blame import Measure, SettingJudge
from graphwright_rewriters.verify.deployed.jobs import JobQueue, JobResult
from graphwright_rewriters.verify.deployed.models import FIRST, SECOND, DeployedPair, Setting
from graphwright_rewriters.verify.deployed.warm_up import replay_warm_up
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError, second_fails

_CASES = "the cases"
_OUT_OF_TIME = "To save time, some signatures were run in sessions and not through a loader."


class DeployedCheck:
    """Starts the runs that can go on in another process, for `finish` to judge."""

    def __init__(
        self,
        judge: Judge,
        models: DeployedPair,
        cases: Sequence[Case],
        settings: Sequence[Setting],
        *,
        nan_rule: NanRule | None,
        measure: Measure | None,
    ) -> None:
        """The cases with one NaN come after the usual ones, and those with empty inputs last."""
        self._judge, self._models, self._cases = judge, models, cases
        self._nan_rule, self._measure = nan_rule, measure
        self._convolves = models.pair.runners[SECOND].executable.has_op("Conv")
        self._planned = dict(part for setting in settings for part in self._plan(setting))
        self._warmed_up: set[bool] = set()
        self._rows: defaultdict[str, list[Setting]] = defaultdict(list)
        # The model server comes first, since it can stop a run that hangs.
        for setting in sorted(self._planned, key=_order):
            self._rows[setting.row].append(setting)
        self._queues: dict[str, JobQueue] = {}
        for row, members in self._rows.items():
            jobs = [models.job(SECOND, _CASES, s, self._requests(s)) for s in members]
            with _within_budget(row):
                self._queues[row] = models.start(jobs, members[0].has_onednn)

    def abandon(self) -> None:
        for queue in self._queues.values():
            queue.abandon()

    def finish(self) -> None:
        """Add to the evidence, or raise if the models differ or nothing can be said."""
        doubts: list[UnverifiableError] = []
        for row, queue in self._queues.items():
            settings, entry = self._rows[row], self._judge.evidence.runtime(row)
            cases = (case for setting in settings for case in self._planned[setting])
            entry.trials = len({id(case.trial) for case in cases if case.is_usual})
            with self._doubting(row, doubts):
                for setting, result in zip(settings, queue.results(), strict=False):
                    with self._doubting(row, doubts):
                        self._judge_result(setting, result)
        self._judge.evidence.result.notes.extend(self._models.notes)
        if doubts:
            raise doubts[0]

    def _plan(self, setting: Setting) -> Iterator[tuple[Setting, list[Case]]]:
        """The cases that the runtime takes. Unless those are all, a session takes all too."""
        models, cases, taken = self._models, self._cases_for(setting), list[Case]()
        if models.staging.seconds_left <= 0 and setting.runtime.stand_in:
            models.notes[_OUT_OF_TIME] = None
        elif staged := models.staging.staged(models.pair, SECOND, setting.runtime):
            taken = [case for case in cases if models.takes(SECOND, staged, case.request)]
        # Only a loader's first call starts from the saved state, and from the first draws.
        writes = any(case.request.written for case in cases)
        if models.pair.is_random or writes:
            del taken[1:]
        is_whole = len(taken) == len(cases) and not writes  # No loader shows what was written.
        # The error on a part of the samples is not that on all.
        if taken and (is_whole or not self._measure):
            yield setting, taken
        if not is_whole and _has_session(setting):
            yield models.in_session(setting), cases

    def _cases_for(self, setting: Setting) -> list[Case]:
        """oneDNN gives an empty convolution the shape of its input, in either model."""
        skips_empty = setting.has_onednn and self._convolves
        return [case for case in self._cases if not (skips_empty and case.trial.is_empty)]

    def _requests(self, setting: Setting) -> list[Request]:
        return [case.request for case in self._planned[setting]]

    def _judge_result(self, planned: Setting, result: JobResult) -> None:
        models, cases = self._models, self._planned[planned]
        models.staging.seconds_left -= result.load_seconds * result.is_staged
        setting, result = models.with_xla_if_due(_CASES, planned, self._requests(planned), result)
        if error := models.cannot_load(result):
            self._judge_refusal(setting, error)
            self._fall_back(planned)
            return
        self._judge.evidence.add_loader(setting.row, setting.runtime.title)
        judge = SettingJudge(self._judge, models, setting, cases)
        try:
            judge.judge_all(result, self._nan_rule, self._measure)
        except DifferentError as difference:
            difference.loader = setting.runtime.title
            raise
        if judge.blames_runtime and result.is_staged:  # So it has shown less than a session may.
            self._fall_back(planned)
        if setting.runtime.is_model_server and setting.has_onednn not in self._warmed_up:
            self._warmed_up.add(setting.has_onednn)
            replay_warm_up(models, setting)

    def _judge_refusal(self, setting: Setting, error: RunError) -> None:
        """That a loader refuses the second model is a difference if it takes the first."""
        models, title = self._models, setting.runtime.title
        if not _has_session(setting):
            self._judge.evidence.runtime(setting.row).outcome = RuntimeResult.OUTCOME_UNKNOWN
        if (SECOND, title) in models.staging.given_up:
            return
        is_costly = error.is_exhausted or (error.is_crash and models.is_large)
        if not is_costly and models.staging.staged(models.pair, FIRST, setting.runtime):
            first = models.run(FIRST, "loading", setting, [])
            if not first.load_error and (symptom := first.cost.symptom(error, 0)):
                raise second_fails(f"as it is loaded, {symptom}", runtime=title)
        models.staging.given_up.add((SECOND, title))
        models.notes[f"The second model could not be run through {title}: {error}."] = None

    def _fall_back(self, setting: Setting) -> None:
        session = self._models.in_session(setting)
        if _has_session(setting) and session not in self._planned:
            self._planned[session] = self._cases_for(session)
            result = self._models.run(SECOND, _CASES, session, self._requests(session))
            self._judge_result(session, result)

    @contextlib.contextmanager
    def _doubting(self, row: str, doubts: list[UnverifiableError]) -> Iterator[None]:
        """Another runtime may still show a difference."""
        try:
            with _within_budget(row):
                yield
        except UnverifiableError as error:
            self._judge.evidence.runtime(row).outcome = RuntimeResult.OUTCOME_UNKNOWN
            doubts.append(error)


def _order(setting: Setting) -> tuple[bool, bool]:
    return setting.has_onednn, not setting.runtime.is_model_server


def _has_session(setting: Setting) -> bool:
    return isinstance(setting.runtime, DefaultSession) or bool(setting.runtime.stand_in)


@contextlib.contextmanager
def _within_budget(row: str) -> Iterator[None]:
    try:
        yield
    except sandbox.StoppedError as error:
        raise UnverifiableError(
            f"With {row}, the check {error}. Raise the budget with `check.max_seconds` or "
            "`check.max_memory_bytes`.",
            interrupted=True,
        ) from None
