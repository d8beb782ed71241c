"""The timing harness: timers, each a new process with one model, and rounds of their turns."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from graphwright_protos.errors import GraphwrightError, LimitError
from graphwright_protos.v1.report_pb2 import Machine
from graphwright_rewriters.isolation.supervisor import (
    Environment,
    Process,
    Role,
    StoppedError,
    Watch,
    fork_server,
    keep_waiting,
)
from graphwright_rewriters.options import Options
from graphwright_rewriters.tune.timing import stopwatch
from graphwright_rewriters.tune.timing.deployments import Deployment
from graphwright_rewriters.tune.timing.machine import LoadMeter
from graphwright_rewriters.tune.timing.stats import Record

_Result = TypeVar("_Result")

TURNS = 4
BUILDER = Role("gw-builder")


class OutOfTimeError(Exception):
    """The harness's deadline has passed."""


class RunFailedError(Exception):
    """A model failed, crashed or hung. The message completes the sentence "It ..."."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


class TimedModel(NamedTuple):
    name: str
    deployment: Deployment


class Harness:
    """Whatever waits on it raises `OutOfTimeError` once its `deadline` has passed."""

    def __init__(self, options: Options, default_seconds: float, watch: Watch) -> None:
        self.seconds = options.max_seconds or default_seconds
        self.end = self.deadline = time.monotonic() + self.seconds
        self.patience = math.inf
        """The seconds after which one step of one model is taken to hang."""
        self.callers_watch = watch
        self.meter = LoadMeter()
        self.runtimes: dict[str, None] = {}
        self.environment = Environment(options.onednn, is_stock=True)
        fork_server.running(self.environment)

    @property
    def until_deadline(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def until_end(self) -> float:
        return self.end - time.monotonic()

    def watch(self) -> None:
        self.callers_watch()
        if self.until_deadline <= 0:
            raise OutOfTimeError

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """What has not been done by then is left undone."""
        self.deadline = time.monotonic() + seconds
        with contextlib.suppress(OutOfTimeError):
            yield

    def call(
        self,
        function: Callable[..., _Result],
        *arguments: Any,
        may_hang: bool = True,
        meanwhile: Callable[[], None] = keep_waiting,
    ) -> _Result:
        """Call a function that opens a model, in a process that can be lost."""
        with Process(BUILDER) as process:
            process.wait_until_ready(self.watch)
            process.submit(function, *arguments, seconds=self.patience if may_hang else math.inf)
            meanwhile()
            result: _Result = process.result(self.watch)
            return result

    def machine(self) -> Machine:
        return self.meter.describe(self.runtimes)


class Timer:
    """Its record holds all that has been measured, also after time has run out."""

    def __init__(self, harness: Harness, model: TimedModel, has_onednn: bool | None = None) -> None:
        """With `has_onednn`, it has that setting in place of the caller's own."""
        self._harness, self._model, self._is_usual = harness, model, has_onednn is None
        own = harness.environment if self._is_usual else Environment(has_onednn, is_stock=True)
        self._process = Process(Role("gw-timer", environment=own))
        self._has_begun = False
        self.record = Record(model.deployment.runtime.title)

    def close(self) -> None:
        self._process.stop()

    def begin_load(self, among: int = 1) -> None:
        """It loads in the background, as one of so many that share the cores."""
        if not self._has_begun:
            self._has_begun, seconds = True, among * self._harness.patience
            with self._blaming_model():
                self._process.wait_until_ready(self._harness.watch)
                self._process.submit(stopwatch.load, self._model.deployment, seconds=seconds)

    def load(self) -> None:
        self.begin_load()
        with self._blaming_model():
            self._note_startup(self._process.result(self._harness.watch, self._note_startup))

    def take_turn(self) -> None:
        turn = self._harness.meter.around(lambda: self._ask(stopwatch.take_turn))
        self.record.turns.append(turn)

    def trace(self) -> None:
        """Before any turn. Later, TensorFlow leaves out the ops that it has found cheap."""
        self.record.ops, self.record.nodes = self._ask(stopwatch.trace)

    def trace_loops(self) -> None:
        """Again, in another process, if the model has any."""
        if (deployment := self._model.deployment).with_loops:
            harness = self._harness
            role = Role("gw-timer", environment=harness.environment)
            with Process(role) as process, self._blaming_model():
                process.wait_until_ready(harness.watch)
                process.submit(stopwatch.trace_loops, deployment, seconds=harness.patience)
                self.record.ops, self.record.nodes = process.result(harness.watch)

    def _note_startup(self, startup: stopwatch.Startup) -> None:
        self.record.start = startup
        if self._is_usual:
            self._harness.runtimes[startup.runtime] = None

    def _ask(self, function: Callable[[], _Result]) -> _Result:
        harness = self._harness
        with self._blaming_model():
            return self._process.call(function, seconds=harness.patience, watch=harness.watch)

    @contextlib.contextmanager
    def _blaming_model(self) -> Iterator[None]:
        try:
            yield
        except LimitError:
            raise  # A full disk is no fault of the model.
        except (StoppedError, GraphwrightError) as error:
            raise RunFailedError(self._model.name, str(error)) from None


class Round(contextlib.ExitStack):
    """One observation of some models: each is loaded in a new process, and they take turns."""

    def __init__(
        self,
        harness: Harness,
        models: Sequence[TimedModel],
        number: int,
        has_onednn: bool | None = None,
    ) -> None:
        super().__init__()
        self._timers: list[Timer] = []
        self.records: dict[str, Record] = {}
        # Whichever comes first may be the luckier, so that changes from round to round.
        for model in models[:: -1 if number % 2 else 1]:
            self._timers.append(timer := Timer(harness, model, has_onednn))
            self.callback(timer.close)
            self.records[model.name] = timer.record

    def load_in_parallel(self) -> None:
        """It does not wait for them. The times of their starts then say nothing."""
        for timer in self._timers:
            timer.begin_load(among=len(self._timers) + 1)

    def run(self, *, traces: bool = False) -> None:
        for timer in self._timers:
            timer.load()
        for timer in self._timers if traces else ():
            timer.trace()
        for timer in self._timers * TURNS:
            timer.take_turn()

    def trace_loops(self) -> None:
        for timer in self._timers:
            timer.trace_loops()
