"""Checkers: the pooled processes that run a check, within a budget of time and memory.

A checker has oneDNN off, and keeps a partner of its own that has it on. A check marks the steps
that may crash or hang, and is then started again without them, or ends with a verdict.
"""

from __future__ import annotations

import contextlib
import math
import pkgutil
import resource
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from graphwright_protos.errors import GraphwrightError
from graphwright_rewriters.isolation.supervisor import (
    CrashedError,
    Environment,
    FailedError,
    MemoryLimitError,
    Pool,
    Process,
    Role,
    StoppedError,
    TimeLimitError,
    Watch,
    child,
    fork_server,
    keep_waiting,
)
from graphwright_rewriters.isolation.supervisor.process import WATCH_SECONDS
from graphwright_rewriters.support import memory

__all__ = ["CrashedError", "FailedError", "StoppedError"]

_Result = TypeVar("_Result")

_CHECKER = Role("gw-checker", f"{__name__}:_set_up", max_growth_bytes=1 << 30)
_PARTNER = _CHECKER._replace(name="gw-onednn", environment=Environment(has_onednn=True))
_START_THREADS = "graphwright_rewriters.verify.graphs:start_threads"
# Waiting this long for an answer that nobody wants is still quicker than a new process.
_PATIENCE_SECONDS = 0.2
# What the process runs raises these. Any other signal came from outside.
_OWN_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)


class Budget(NamedTuple):
    seconds: float
    memory_bytes: int


class HungError(StoppedError):
    """A step was stopped, since it took more than its time."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


class _Risk(NamedTuple):
    """What to do if the process crashes now, or is still at it after `seconds`."""

    seconds: float
    step: Hashable = None
    """The call starts again, and goes round this."""
    answers: tuple[Any, Any] | None = None
    """Or the call ends with one of these: after a crash, and after a hang."""


_Fate = CrashedError | HungError


class _Here:
    """What this process is, and in a checker, the state of the present call."""

    is_checker = False
    fatal_steps: Mapping[Hashable, _Fate] = {}
    risk: _Risk | None = None
    memory_bytes = 1
    first_footprint = memory.Footprint(0, 0)


def _new_process() -> Process:
    return Process(_PARTNER if _Here.is_checker else _CHECKER)


_pool = Pool(_new_process, sys.maxsize)


def survivable(
    step: Hashable, seconds: float = math.inf
) -> contextlib.AbstractContextManager[None]:
    """If the process crashes or hangs here, the call starts again, and the step then raises.

    Its error is a `CrashedError` or a `HungError`.
    """
    if step in _Here.fatal_steps:
        raise _Here.fatal_steps[step]
    return _running(_Risk(seconds, step))


def decisive(
    crashed: Any, hung: Any, seconds: float = math.inf
) -> contextlib.AbstractContextManager[None]:
    """If the process crashes here, or hangs, the call has its result: one of these."""
    return _running(_Risk(seconds, answers=(crashed, hung)))


@contextlib.contextmanager
def _running(risk: _Risk) -> Iterator[None]:
    if not _Here.is_checker:  # Only a `CheckerCall` looks for such marks.
        yield
        return
    outer, _Here.risk = _Here.risk, risk
    child.mark(risk)
    try:
        yield
    finally:
        _Here.risk = outer
        child.mark(outer)


def memory_share() -> float:
    """The most of its budget of memory that the present call has needed so far."""
    now, first = memory.own_footprint(), _Here.first_footprint
    return max(now.data - first.data, now.peak - first.peak) / _Here.memory_bytes


def start_fork_servers() -> list[fork_server.ForkServer]:
    """Have TensorFlow imported for checkers and for their partners, in the background."""
    return [fork_server.running(role.environment) for role in (_CHECKER, _PARTNER)]


def wait_for_fork_servers(watch: Watch = keep_waiting) -> None:
    """A clock that starts after this is charged for no import of TensorFlow."""
    for server in start_fork_servers():
        while not server.has_started(WATCH_SECONDS):
            watch()


def warm_up() -> None:
    """Start a checker now, while the caller does other work."""
    start_fork_servers()
    _pool.warm_up()


class CheckerCall(Generic[_Result]):
    """`function(*arguments)`, under way in a checker. From a checker, it is in its partner."""

    def __init__(self, budget: Budget, function: Callable[..., _Result], *arguments: Any) -> None:
        self._budget, self._task = budget, (function, arguments)
        self._fatal_steps: dict[Hashable, _Fate] = {}
        self._borrowing = contextlib.ExitStack()
        self._process: Process | None = None
        wait_for_fork_servers()
        with self._held_to_budget():
            self._begin(budget.seconds)

    def result(self) -> _Result:
        """What the function returns, or its `GraphwrightError`, or a `StoppedError`."""
        with self._held_to_budget():
            result: _Result = self._survive()
        self._release()
        return result

    def abandon(self) -> None:
        """Free the process, if the result has not been asked for."""
        if process := self._process:
            process.deadline = min(process.deadline, time.monotonic() + _PATIENCE_SECONDS)
            with contextlib.suppress(StoppedError, GraphwrightError):
                self.result()

    def _begin(self, seconds: float) -> None:
        self._process = self._borrowing.enter_context(_pool.borrowed())
        self._risk: _Risk | None = None
        self._turns = 0
        request = *self._task, self._budget.memory_bytes, self._fatal_steps
        self._process.submit(_answer, *request, seconds=seconds)

    def _watch(self) -> None:
        """It counts turns of the wait, not the clock, to leave out time that this process lost."""
        assert self._process
        if (risk := self._process.marker.get()) is not self._risk:
            self._risk, self._turns = risk, 0
        if self._risk and self._turns * WATCH_SECONDS > self._risk.seconds:
            raise HungError(self._risk.seconds)
        self._turns += 1

    def _survive(self) -> Any:
        while True:
            assert self._process
            fate: _Fate
            try:
                return self._process.result(self._watch)
            except CrashedError as crash:
                self._risk = crash.mark
                if self._risk is None or -self._process.stop() not in _OWN_SIGNALS:
                    raise
                fate = CrashedError("crashed")
            except HungError as error:
                fate = error
            assert self._risk
            if self._risk.answers:
                return self._risk.answers[isinstance(fate, HungError)]
            self._fatal_steps[self._risk.step] = fate
            time_left = self._process.deadline - time.monotonic()
            self._release()
            self._begin(time_left)

    @contextlib.contextmanager
    def _held_to_budget(self) -> Iterator[None]:
        """Errors speak of the whole budget, however often the call has started again."""
        too_much = f"needed more than its {self._budget.memory_bytes >> 20:,} MiB of memory"
        try:
            yield
        except BaseException as error:
            self._release()
            match error:
                case TimeLimitError():
                    error.args = (f"took more than its {self._budget.seconds:.3g} s",)
                case MemoryLimitError():
                    error.args = (too_much,)
                case CrashedError():
                    error.args = (f"crashed, or {too_much}",)
            raise

    def _release(self) -> None:
        self._process = None
        self._borrowing.close()


def _set_up() -> None:
    _Here.is_checker = True
    pkgutil.resolve_name(_START_THREADS)()


def _answer(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    memory_bytes: int,
    fatal_steps: Mapping[Hashable, _Fate],
) -> Any:
    _Here.fatal_steps, _Here.memory_bytes = fatal_steps, memory_bytes
    memory.reset_peak()
    held = _Here.first_footprint = memory.own_footprint()
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    # Past this, an allocation fails, and TensorFlow reports that as an ordinary error.
    limit = held.data + memory_bytes
    if ceiling == resource.RLIM_INFINITY or limit < ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))
    try:
        return function(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
