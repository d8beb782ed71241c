"""The handle on a supervised process, and on the call that it is working on."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Generator
from typing import IO, Any, Literal, Self, TypeVar

import psutil

from graphwright_rewriters.isolation.supervisor import child, fork_server
from graphwright_rewriters.isolation.supervisor.channel import Channel
from graphwright_rewriters.isolation.supervisor.child import Helper, Question, Reply
from graphwright_rewriters.isolation.supervisor.errors import (
    CrashedError,
    MemoryLimitError,
    StartError,
    TimeLimitError,
)
from graphwright_rewriters.isolation.supervisor.fork_server import Role
from graphwright_rewriters.isolation.supervisor.fork_server_main import Forked
from graphwright_rewriters.isolation.supervisor.marker import Marker
from graphwright_rewriters.support import memory
from graphwright_rewriters.support.disk_space import temporary_space

_Result = TypeVar("_Result")

Watch = Callable[[], None]
"""Is called now and then during a wait, and may raise to give up."""

WATCH_SECONDS = 0.05
_STDERR_TAIL_BYTES = 16 << 20


def keep_waiting() -> None:
    pass


def _ignore(note: Any) -> None:
    pass


def finish(
    notes: Generator[Any, None, _Result], on_note: Callable[[Any], None] = _ignore
) -> _Result:
    """What the generator returns, once `on_note` has had all that it yields."""
    with contextlib.closing(notes):
        while True:
            try:
                note = next(notes)
            except StopIteration as end:
                result: _Result = end.value
                return result
            on_note(note)


class Process:
    """It starts in the background, takes one call at a time, and stops with its `with` block."""

    def __init__(self, role: Role, *arguments: Any) -> None:
        """The arguments are for the role's setup."""
        self.fault: Literal["stopped", "crashed", "grown"] | None = None
        """Why it can take no further call."""
        self.deadline = self._seconds = math.inf
        self._memory_bytes: int | None = None
        self._next_watch = 0.0
        self._is_overdue = False
        self._is_ready = False
        self._forked: Forked | None = None
        self._status: int | None = None
        self._helpers: list[psutil.Process] = []
        with temporary_space():
            self._stderr, self.marker = _new_stderr(role), Marker()
            self.marker.set(None)
        self._server = fork_server.running(role.environment)
        self._lifeline, their_lifeline = Channel.pair()
        self._channel, theirs = Channel.pair()
        with their_lifeline, theirs:
            ends = their_lifeline, theirs, self._stderr, self.marker.file
            self._server.fork(role, [end.fileno() for end in ends])
        self._send(arguments)  # Any sooner, a large message would wait for a reader for ever.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def wait_until_ready(self, watch: Watch = keep_waiting) -> None:
        """Raises a `StartError`, or the `GraphwrightError` of its setup."""
        if not self._is_ready:
            self.result(watch)
            self._is_ready, self.fault = True, None
            child.tell(Helper(self._identity().pid))

    def call(
        self,
        function: Callable[..., _Result] | str,
        *arguments: Any,
        seconds: float = math.inf,
        watch: Watch = keep_waiting,
        on_note: Callable[[Any], None] = _ignore,
    ) -> _Result:
        """What the function returns, or its `GraphwrightError`, or a `StoppedError`.

        A caller that must not import the function names it, as `module:function`.
        """
        self.wait_until_ready(watch)
        self.submit(function, *arguments, seconds=seconds)
        result: _Result = self.result(watch, on_note)
        return result

    def submit(
        self,
        function: Callable[..., Any] | str,
        *arguments: Any,
        seconds: float = math.inf,
        memory_bytes: int | None = None,
    ) -> None:
        """The first half of `call`. The memory cap is for the process and its helpers together."""
        self.wait_until_ready()
        self.fault = "stopped"  # Unless its result is waited for.
        now = time.monotonic()
        self.deadline, self._next_watch = now + seconds, now + WATCH_SECONDS
        self._seconds, self._memory_bytes, self._is_overdue = seconds, memory_bytes, False
        if self._stderr.tell():
            self._stderr.truncate(self._stderr.seek(0))
        self.marker.set(None)
        self._send((fork_server.to_share(), function, arguments))

    def result(self, watch: Watch = keep_waiting, on_note: Callable[[Any], None] = _ignore) -> Any:
        """The second half of `call`."""
        return finish(self.notes(watch), on_note)

    def notes(
        self, watch: Watch = keep_waiting, answer: Callable[[Any], Any] = _ignore
    ) -> Generator[Any, None, Any]:
        """Yields what the call tells, has `answer` reply to what it asks, and gives its result."""
        while True:
            match message := self._next_message(watch):
                case Helper(pid):
                    with contextlib.suppress(psutil.Error):
                        self._helpers = [*self._running_helpers(), psutil.Process(pid)]
                    child.tell(message)
                case Question(content):
                    self._send(answer(content))
                case Reply(error=MemoryError()):
                    raise self._out_of_memory()
                case Reply(value, error, has_grown):
                    self.fault = "stopped" if not self._is_ready else "grown" if has_grown else None
                    if error:
                        raise error
                    return value
                case _:
                    yield message

    def is_alive(self) -> bool:
        return not self._channel.has_ended()

    def kill(self) -> None:
        """Any thread may call this. Its helpers end with it."""
        self._lifeline.hang_up()

    def stop(self) -> int:
        """Kill it, wait until it has gone, and give its exit status."""
        if self._status is None:
            self.kill()
            self._status = -signal.SIGKILL
            with contextlib.suppress(EOFError, ConnectionError):  # The fork server has died.
                if self._server.has_started(0):
                    self._identity()
                    self._status = self._lifeline.receive()
            if self._forked:
                shutil.rmtree(self._forked.folder, ignore_errors=True)
            for end in (self._lifeline, self._channel, self._stderr, self.marker.file):
                end.close()
        return self._status

    def _identity(self) -> Forked:
        self._forked = self._forked or self._lifeline.receive()
        return self._forked

    def _send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # The wait for a result reports that.
            self._channel.send(message)

    def _next_message(self, watch: Watch) -> Any:
        self._hold_to_limits(watch)
        while not self._channel.poll(self._next_watch - time.monotonic()):
            # A process that it has forked may keep the channel open after its death.
            if self._forked and self._lifeline.poll(0) and not self._channel.poll(0):
                raise self._crash("")
            self._hold_to_limits(watch)
        try:
            return self._channel.receive()
        except (EOFError, OSError) as error:
            raise self._crash(str(error)) from None

    def _crash(self, cause: str) -> CrashedError:
        self.fault = "crashed"
        error = (CrashedError if self._is_ready else StartError)("crashed, or ran out of memory")
        servers = "" if self._is_ready else _tail(self._server.stderr)
        error.stderr = _tail(self._stderr) or servers or cause
        error.mark = self.marker.get()
        return error

    def _out_of_memory(self) -> MemoryLimitError:
        self.fault = "stopped"
        return MemoryLimitError("ran out of memory")

    def _hold_to_limits(self, watch: Watch) -> None:
        if time.monotonic() < self._next_watch:
            return
        # It gets one more turn, since its result may have come in time and not been asked for.
        if self._is_overdue:
            raise TimeLimitError(f"took more than its {self._seconds:.3g} s")
        self._is_overdue = time.monotonic() >= self.deadline
        watch()
        if self._memory_bytes is not None:
            self._hold_to_memory(self._memory_bytes)
        self._next_watch = time.monotonic() + WATCH_SECONDS

    def _hold_to_memory(self, most_bytes: int) -> None:
        """Helpers are killed first, since the process may have a result without them."""
        pid = self._identity().pid
        if memory.held_bytes([pid]) > most_bytes:
            raise self._out_of_memory()
        helpers = self._running_helpers()
        if helpers and memory.held_bytes([pid, *(h.pid for h in helpers)]) > most_bytes:
            for helper in helpers:
                with contextlib.suppress(psutil.Error):
                    helper.kill()

    def _running_helpers(self) -> list[psutil.Process]:
        return [helper for helper in self._helpers if helper.is_running()]


def _new_stderr(role: Role) -> IO[bytes]:
    if role.keeps_stderr:
        return tempfile.TemporaryFile(buffering=0)
    return open(os.devnull, "r+b", buffering=0)  # noqa: PTH123


def _tail(file: IO[bytes] | None) -> str:
    if file is None:
        return ""
    start = max(file.tell() - _STDERR_TAIL_BYTES, 0)
    return os.pread(file.fileno(), _STDERR_TAIL_BYTES, start).decode(errors="replace")
