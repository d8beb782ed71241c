"""Loading a model in a runtime and making some requests, so that a crash or a hang is an answer."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorflow.core.protobuf.config_pb2 import ConfigProto

from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes import turns
from graphwright_rewriters.runtimes.base import Binding, BoundRunner, FileRuntime, Request, Runner
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.runtimes.session import DefaultSession
from graphwright_rewriters.verify.checks.judge import Answer
from graphwright_rewriters.verify.runs.cost import Cost, with_grace
from graphwright_rewriters.verify.runs.taps import Listener, TappedRunner

# The rest is kept back, to see how long the first model takes where the second never ends.
_SHARE_OF_TIME = 0.8
# A session can still stand in for a loader that takes longer.
_SHARE_FOR_FILES = 0.5


class StagedModel(NamedTuple):
    """A model's sanitized files on disk, and the way into them."""

    folder: Path
    binding: Binding


class Job(NamedTuple):
    title: str
    """Tells it from the other jobs of a check."""
    runtime: FileRuntime
    program: Executable | StagedModel
    requests: Sequence[Request]
    listeners: Sequence[Listener | None] = ()
    """One for each request, if the ops that jump are to be tapped. Only an executable's can be."""


class JobResult(NamedTuple):
    answers: list[Answer]
    """They end early at a crash or a hang."""
    cost: Cost
    is_staged: bool
    load_seconds: float
    load_error: RunError | None = None

    @property
    def errors(self) -> list[RunError]:
        return [answer for answer in self.answers if isinstance(answer, RunError)]


class JobQueue:
    """Jobs that run in turn. With oneDNN that is in another process, and at once if small."""

    def __init__(
        self, jobs: Sequence[Job], budget: sandbox.Budget, *, has_onednn: bool, is_large: bool
    ) -> None:
        self._budget, self._has_onednn, self._is_large = budget, has_onednn, is_large
        self._deadline = time.monotonic() + budget.seconds
        self._work = functools.partial(_run_all, jobs, self._deadline, is_large)
        self._call = (
            sandbox.CheckerCall(budget, self._work) if has_onednn and not is_large else None
        )

    def results(self) -> list[JobResult]:
        """They end early at a job that hangs."""
        if self._is_large:
            turns.close_all()
        if not self._has_onednn:
            return self._work()
        if not self._call:
            budget = self._budget._replace(seconds=max(self._deadline - time.monotonic(), 0.1))
            self._call = sandbox.CheckerCall(budget, self._work)
        return self._call.result()

    def abandon(self) -> None:
        if self._call:
            self._call.abandon()


def _run_all(jobs: Sequence[Job], deadline: float, is_large: bool) -> list[JobResult]:
    results = []
    for job in jobs:
        results.append(result := _run(job, deadline))
        if is_large:
            turns.close_all()
        if not result.load_error and any(error.timed_out for error in result.errors):
            break
    return results


def _run(job: Job, deadline: float) -> JobResult:
    program, start = job.program, time.monotonic()
    is_staged = isinstance(program, StagedModel)
    outputs = (
        program.binding.outputs
        if isinstance(program, StagedModel)
        else program.outputs | program.targets
    )
    step = job.title, job.runtime.title, str(job.runtime.target), *outputs
    try:
        with _guarded(step, deadline, _SHARE_FOR_FILES if is_staged else _SHARE_OF_TIME):
            runner = _load(job)
    except RunError as error:
        return JobResult([error] * len(job.requests), Cost(), is_staged, 0, error)
    loaded = time.monotonic()
    answers = list(_answers(job, runner, step, deadline))
    runner.restart()
    return JobResult(answers, Cost.of(time.monotonic() - loaded), is_staged, loaded - start)


def _load(job: Job) -> Runner:
    runtime, program = job.runtime, job.program
    if isinstance(program, StagedModel):
        runner = BoundRunner(functools.partial(runtime.load, program.folder), program.binding)
        runner.loaded()
        return runner
    assert isinstance(runtime, DefaultSession)
    if job.listeners:
        return TappedRunner(runtime.prepared(program), ConfigProto())
    return runtime.load(program)


def _answers(job: Job, runner: Runner, step: Hashable, deadline: float) -> Iterator[Answer]:
    is_random = isinstance(job.program, Executable) and job.program.is_random
    for number, request in enumerate(job.requests):
        if isinstance(runner, TappedRunner):
            runner.listener = job.listeners[number]
        try:
            with _guarded((step, number), deadline, _SHARE_OF_TIME) as seconds:
                answer = runner.run(request, seconds)
                # Memory that a kernel has spoiled may crash the process only as it is freed.
                if is_random or number + 1 == len(job.requests):
                    runner.restart()
            yield answer
        except RunError as error:
            yield error
            if error.is_crash or error.timed_out:
                return
            if is_random:
                runner.restart()


@contextlib.contextmanager
def _guarded(step: Hashable, deadline: float, share: float) -> Iterator[float]:
    """Gives the seconds that the step may take. A crash or a hang becomes a `RunError`."""
    seconds = max(share * (deadline - time.monotonic()), 0.01)
    try:
        with sandbox.survivable(step, with_grace(seconds)):
            yield seconds
    except sandbox.CrashedError:
        raise RunError.crash() from None
    except sandbox.HungError as hung:
        raise _after(RunError.hang(), hung.seconds) from None
    except RunError as error:
        raise _after(error, seconds) from None


def _after(error: RunError, seconds: float) -> RunError:
    error.waited = seconds
    return error
