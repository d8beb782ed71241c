"""Running either model of a pair in a runtime: through its real loader, or else in a session."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphwright_rewriters.analysis.host_needs import host_needs
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import FileRuntime, Request
from graphwright_rewriters.runtimes.session import DefaultSession, ShapedSession
from graphwright_rewriters.targets import Feature
from graphwright_rewriters.verify.deployed.jobs import Job, JobQueue, JobResult, StagedModel
from graphwright_rewriters.verify.deployed.staging import Staging
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.runs.taps import Listener
from graphwright_rewriters.verify.verdicts import DifferentError

MODEL_SERVER = "the model server's way of loading"
FIRST, SECOND = 0, 1

_XLA_IS_OFF = (
    "needs XLA, which TensorFlow Serving switches off unless it is started with "
    "--xla_cpu_compilation_enabled=true"
)
_ASSIGNED_CONSTANTS = (
    "To save memory, TensorFlow was given the largest tables and matrices as variables. Loading "
    "them as the constants that they are takes over ten times their size."
)


class Setting(NamedTuple):
    """A runtime, in a process with oneDNN on or off."""

    runtime: FileRuntime
    has_onednn: bool

    @property
    def row(self) -> str:
        return self.runtime.row(self.has_onednn)


class DeployedPair:
    """A `purpose` tells some requests from the others that a model is given."""

    def __init__(self, pair: Pair, staging: Staging, budget: Callable[[], sandbox.Budget]) -> None:
        self.pair, self.staging, self._budget = pair, staging, budget
        self.is_large = pair.runners[SECOND].executable.is_large
        self.notes: dict[str, None] = {}

    def takes(self, index: int, staged: StagedModel, request: Request) -> bool:
        """A signature may need an input that a trial leaves out, or lack one that it feeds."""
        binding, fed = staged.binding, self.pair.sides[index].fed
        if binding.needs_all_inputs and not binding.inputs.keys() <= request.inputs.keys():
            return False
        # An input that has been pinned is a constant, and the check holds it at that value.
        others = fed.keys() & request.inputs.keys() - binding.inputs.keys()
        return all(fed[label].node.op == "Const" for label in others)

    def in_session(self, setting: Setting) -> Setting:
        """The session that is most like it, or that it is."""
        runtime = setting.runtime
        session = runtime if isinstance(runtime, DefaultSession) else runtime.stand_in
        is_shaped = isinstance(session, ShapedSession)
        if not session or (is_shaped and not self.pair.as_deployed(SECOND).shaped_inputs()):
            session = DefaultSession(runtime.target)
        return setting._replace(runtime=session)

    def job(
        self,
        index: int,
        purpose: str,
        setting: Setting,
        requests: Sequence[Request],
        listeners: Sequence[Listener | None] = (),
    ) -> Job:
        title = f"{self.pair.title} of model {index}: {purpose}"
        staged = None if listeners else self.staging.staged(self.pair, index, setting.runtime)
        if staged and all(self.takes(index, staged, request) for request in requests):
            return Job(title, setting.runtime, staged, requests)
        executable = self.pair.as_deployed(index)
        if index == SECOND and executable.assigned_constants:
            self.notes[_ASSIGNED_CONSTANTS] = None
        return Job(title, self.in_session(setting).runtime, executable, requests, listeners)

    def start(self, jobs: Sequence[Job], has_onednn: bool) -> JobQueue:
        is_large = self.is_large or self.pair.runners[FIRST].executable.is_large
        return JobQueue(jobs, self._budget(), has_onednn=has_onednn, is_large=is_large)

    def run(
        self,
        index: int,
        purpose: str,
        setting: Setting,
        requests: Sequence[Request],
        listeners: Sequence[Listener | None] = (),
    ) -> JobResult:
        job = self.job(index, purpose, setting, requests, listeners)
        return self.start([job], setting.has_onednn).results()[0]

    def run_first(self, purpose: str, setting: Setting, requests: Sequence[Request]) -> JobResult:
        """A loader that refuses the first model, or lacks memory for it, excuses nothing."""
        result = self.run(FIRST, purpose, setting, requests)
        if not self.cannot_load(result):
            return result
        self.staging.given_up.add((FIRST, setting.runtime.title))
        return self.run(FIRST, purpose, setting, requests)

    def cannot_load(self, result: JobResult) -> RunError | None:
        """A loader holds more copies of the weights than a session, also in its first run."""
        costly = (
            error
            for error in result.errors
            if (error.is_exhausted and not error.timed_out) or (error.is_crash and self.is_large)
        )
        return (result.load_error or next(costly, None)) if result.is_staged else None

    def with_xla_if_due(
        self, purpose: str, setting: Setting, requests: Sequence[Request], result: JobResult
    ) -> tuple[Setting, JobResult]:
        """If the second model needs XLA as the first does, the model server has it after all."""
        runtime = setting.runtime
        if runtime.is_model_server and runtime.target.has(Feature.XLA):
            needs = host_needs(self.pair.sides[SECOND].graph)
            if any(need.feature == Feature.XLA for need in needs):
                self.notes[f"As asked, the result {_XLA_IS_OFF}."] = None
        found = zip(requests, result.answers, strict=False)
        needy = [r for r, answer in found if isinstance(answer, RunError) and answer.needs_xla]
        if not needy:
            return setting, result
        if not self.run_first("XLA", setting, needy[:1]).errors:
            raise DifferentError(detail=f"only the second {_XLA_IS_OFF}", runtime=MODEL_SERVER)
        self.notes[f"The second model {_XLA_IS_OFF}. The first fails without it too."] = None
        setting = setting._replace(runtime=replace(runtime, target=runtime.target.with_xla()))
        return setting, self.run(SECOND, purpose, setting, requests)
