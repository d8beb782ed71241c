"""Two loaded models, made ready to be asked the same questions through one entry."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.inputs.usage import UsageAnalysis
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Check
from graphwright_rewriters.runtimes.base import Reloader, Request, Values
from graphwright_rewriters.runtimes.corert import CoreRT
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.runtimes.reference import Reference, SessionRunner, plain_settings
from graphwright_rewriters.verify.interface.plan import Group, make_plan
from graphwright_rewriters.verify.interface.signatures import Entry
from graphwright_rewriters.verify.policy import has_nan
from graphwright_rewriters.verify.runs.baseline import Baseline
from graphwright_rewriters.verify.runs.cost import Cost
from graphwright_rewriters.verify.runs.executable import executable_of
from graphwright_rewriters.verify.runs.lowered import ProgramRunner
from graphwright_rewriters.verify.state.loaded_graph import LoadedModel
from graphwright_rewriters.verify.state.side import Side
from graphwright_rewriters.verify.state.variables import make_positive, start_alike
from graphwright_rewriters.verify.verdicts import (
    DifferentError,
    FatalFailure,
    UnverifiableError,
    second_fails,
)

_LEAST_IMPORT_SECONDS = 10


class Pair:
    def __init__(
        self,
        models: tuple[LoadedModel, LoadedModel],
        program: Program | None,
        entry: Entry,
        usages: UsageAnalysis,
        check: Check,
        seconds: float,
        seeding_doubts: list[str],
    ) -> None:
        """With a program, the second model is the graph that it was lowered from."""
        first, second = Side(models[0], entry.first.inputs), Side(models[1], entry.second.inputs)
        self.sides, self.entry, self.title = (first, second), entry, entry.title
        self.state: Values = {}
        """Where the last of some consecutive steps left the variables."""
        self.is_lowered = program is not None
        self.plan = plan = make_plan(first, second, entry, usages, check)
        if program:
            if plan.gaps or plan.notes:
                raise UnverifiableError([*plan.gaps, *plan.notes][0])
            plan.groups = [Group(plan.outputs, required=True)]
        start = start_alike(first, second, plan.outputs, np.random.default_rng(check.seed))
        self._guessed, self._deployed = start.guessed, dict[int, Executable]()
        executables = [executable_of(side, plan.outputs, plan.inputs) for side in self.sides]
        self.runners = self._open(executables, program, seconds)
        self.second: Reloader = self.runners[1]
        """What answers for the second model in every trial."""
        self.runtime = CoreRT.name if program else Reference.name
        """That in which it does."""
        self.is_random = any(runner.executable.is_random for runner in self.runners)
        self.doubts = (seeding_doubts if executables[1].is_random else []) + start.doubts
        """Why the two may not have started alike, so that a difference shows nothing."""
        may_loop = any(target.usage.steers_loop for target in plan.inputs.values())
        self.reference = Baseline(self.runners[0], entry.title, seconds, may_loop=may_loop)
        self._may_try_inlining = bool(first.graph.functions)
        if entry.may_fail_elsewhere:
            self._may_try_inlining = False
            self._use_settings(inline_calls=True)

    def _open(
        self, executables: list[Executable], program: Program | None, seconds: float
    ) -> tuple[SessionRunner, SessionRunner]:
        """Importing takes one core, and for a large model a second or so. So both go at once.

        If that crashes, they go in turn, which shows whose fault it is.
        """
        start, patience = time.monotonic(), max(seconds / 2, _LEAST_IMPORT_SECONDS)
        with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as risks:
            opening = None
            with contextlib.suppress(sandbox.CrashedError):
                risks.enter_context(sandbox.survivable((self.title, "open", *self.plan.outputs)))
                opening = thread.submit(self._open_second, executables[1], program)
            first = _open_first(executables[0])
            cost = Cost.of(time.monotonic() - start)
            failure = FatalFailure.of(second_fails("as it is loaded, "), self.title)
            with cost.watching(failure, patience):
                opening = opening or thread.submit(self._open_second, executables[1], program)
                return first, opening.result()

    def _open_second(self, executable: Executable, program: Program | None) -> SessionRunner:
        try:
            if program:
                return ProgramRunner(executable, self.sides[1], program)
            return Reference().load(executable)
        except RunError as error:
            if error.is_exhausted:
                reason = f"The second model needs more than `check.max_memory_bytes`: {error}."
                raise UnverifiableError(reason, interrupted=True) from None
            raise DifferentError(
                detail=f"TensorFlow does not accept the second: {error}",
                first_node=error.node_name or "",
            ) from None

    def restart(self) -> None:
        for runner in (self.runners[0], self.second):
            runner.restart()

    def as_deployed(self, index: int) -> Executable:
        """The first or the second model, with the attributes that change how it loads."""
        if index not in self._deployed:
            side, plan = self.sides[index], self.plan
            self._deployed[index] = executable_of(side, plan.outputs, plan.inputs, as_deployed=True)
        return self._deployed[index]

    def request(self, group: Group, trial: Trial) -> Request:
        first, second = self.sides
        written = first.written(group.outputs) | second.written(group.outputs)
        if self.is_lowered:  # What a program writes cannot be told from its graph.
            written |= {variable.name for variable in second.variables.values()}
        return Request(trial.inputs, group.outputs, written, trial.is_empty, self.state)

    def expect(self, group: Group, request: Request, *, is_doubtful: bool = False) -> Values | None:
        """The reference's answer, if it has one. A doubtful request may well have none."""
        if self.is_lowered and self.is_random:
            self.runners[0].restart()  # A program draws from the beginning in every run.
        values = self.reference.answer(
            request, is_required=group.required and not is_doubtful, may_hang=is_doubtful
        )
        if values is None and self.is_random:
            self.restart()  # Or the first would be some draws ahead.
        return values

    def probe(self, group: Group, trial: Trial) -> Values | None:
        """The reference's outputs. Where it gives none or NaN, it may be set up in another way."""
        request = self.request(group, trial)
        values = self.expect(group, request)
        if values is None and self._may_try_inlining and not self.reference.slowest_run:
            values = self._expect_inlined(group, request)
        if values and self._guessed and any(map(has_nan, values.values())):
            make_positive(self._guessed)
            self._guessed = []
            self.restart()
            values = self.expect(group, request)
        return values and {name: values[name] for name in group.outputs if name in values}

    def _expect_inlined(self, group: Group, request: Request) -> Values | None:
        """A call computes all its results. Stock TensorFlow drops unused ones, which may fail."""
        self._may_try_inlining = False
        self._use_settings(inline_calls=True)
        values = self.expect(group, request)
        if values is None:
            self._use_settings(inline_calls=False)
        else:
            self.plan.notes.append(
                "The first model runs only with its calls inlined, so both were."
            )
        return values

    def _use_settings(self, *, inline_calls: bool) -> None:
        self.restart()
        for runner in self.runners:
            runner.settings = plain_settings(inline_calls=inline_calls)


def _open_first(executable: Executable) -> SessionRunner:
    try:
        return Reference().load(executable)
    except RunError as error:
        reason = f"TensorFlow does not accept the first model: {error}."
        raise UnverifiableError(reason, interrupted=error.is_exhausted) from None
