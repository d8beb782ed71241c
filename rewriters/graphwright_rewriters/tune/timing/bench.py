"""Timers, each a new process with one model, and rounds in which several take turns."""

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
)
from graphwright_rewriters.options import Options
from graphwright_rewriters.tune.timing import stopwatch
from graphwright_rewriters.tune.timing.deployments import Deployment
from graphwright_rewriters.tune.timing.figures import Record
from graphwright_rewriters.tune.timing.machine import LoadMeter

_Result = TypeVar("_Result")

TURNS = 4
BUILDER = Role("gw-builder")


class OutOfTimeError(Exception):
    """The bench's deadline has passed."""


class RunFailedError(Exception):
    """A model failed, crashed or hung. The message completes the sentence "It ..."."""

    def __init__(self, subject: Subject, problem: str) -> None:
        super().__init__(problem)
        self.subject = subject


class Subject(NamedTuple):
    name: str
    deployment: Deployment


class Timer:
    def __init__(self, bench: Bench, subject: Subject, process: Process) -> None:
        self._bench, self._subject, self._process = bench, subject, process
        start = self._ask(stopwatch.load, subject.deployment)
        self.record = Record(subject.deployment.runtime.title, start)

    def take_turn(self) -> None:
        self.record.turns.append(self._bench.meter.around(lambda: self._ask(stopwatch.take_turn)))

    def trace(self) -> None:
        """Before any turn. Later, TensorFlow leaves out the ops that it has found cheap."""
        self.record.ops, self.record.nodes = self._ask(stopwatch.trace)

    def _ask(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        bench = self._bench
        try:
            return self._process.call(
                function, *arguments, seconds=bench.patience, watch=bench.watch
            )
        except LimitError:
            raise  # A full disk is no fault of the model.
        except (StoppedError, GraphwrightError) as error:
            raise RunFailedError(self._subject, str(error)) from None


class Bench:
    """Whatever waits on it raises `OutOfTimeError` once its `deadline` has passed."""

    def __init__(self, options: Options, default_seconds: float, watch: Watch) -> None:
        self.seconds = options.max_seconds or default_seconds
        self.end = self.deadline = time.monotonic() + self.seconds
        self.patience = math.inf
        """The seconds after which one step of one model is taken to hang."""
        self.meter = LoadMeter()
        self._callers_watch = watch
        self._runtimes: dict[str, None] = {}
        self._environment = Environment(options.onednn, is_stock=True)
        fork_server.running(self._environment)

    @property
    def time_left(self) -> float:
        return self.deadline - time.monotonic()

    def watch(self) -> None:
        self._callers_watch()
        if self.time_left <= 0:
            raise OutOfTimeError

    def apart(
        self, function: Callable[..., _Result], *arguments: Any, may_hang: bool = True
    ) -> _Result:
        """Call a function that opens a model, in a process that can be lost."""
        seconds = self.patience if may_hang else math.inf
        with Process(BUILDER) as process:
            return process.call(function, *arguments, seconds=seconds, watch=self.watch)

    def machine(self) -> Machine:
        return self.meter.describe(self._runtimes)

    @contextlib.contextmanager
    def timer(self, subject: Subject, *, has_onednn: bool | None = None) -> Iterator[Timer]:
        """With `has_onednn`, it has that setting in place of the caller's own."""
        is_usual = has_onednn is None
        environment = self._environment if is_usual else Environment(has_onednn, is_stock=True)
        with Process(Role("gw-timer", environment=environment)) as process:
            timer = Timer(self, subject, process)
            if is_usual:
                self._runtimes[timer.record.start.runtime] = None
            yield timer

    def add_round(
        self,
        subjects: Sequence[Subject],
        records: Sequence[list[Record]],
        *,
        has_onednn: bool | None = None,
        traces: bool = False,
    ) -> None:
        """Load each anew, have them take turns, and add to each one's records, or to none."""
        # Whichever comes first may be the luckier, so that changes from round to round.
        order = list(enumerate(subjects))[:: -1 if len(records[0]) % 2 else 1]
        with contextlib.ExitStack() as stack:
            timers = {
                n: stack.enter_context(self.timer(s, has_onednn=has_onednn)) for n, s in order
            }
            for timer in timers.values() if traces else ():
                timer.trace()
            for timer in list(timers.values()) * TURNS:
                timer.take_turn()
        for number, timer in timers.items():
            records[number].append(timer.record)
