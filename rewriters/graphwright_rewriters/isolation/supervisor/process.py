"""A supervised process, as whoever started it sees it."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from typing import IO, Any, Literal

import psutil

from graphwright_rewriters.isolation.supervisor import child, fork_server
from graphwright_rewriters.isolation.supervisor.channel import Channel
from graphwright_rewriters.isolation.supervisor.child import Helper, Outcome
from graphwright_rewriters.isolation.supervisor.fork_server import Role
from graphwright_rewriters.isolation.supervisor.fork_server_main import Birth
from graphwright_rewriters.support import memory
from graphwright_rewriters.support.disk_space import temporary_space

Watch = Callable[[], None]
"""Is called now and then during a wait, and may raise to give up."""

WATCH_SECONDS = 0.05
_LAST_WORDS_BYTES = 16 << 20


class DiedError(Exception):
    """The process ended with no answer. The message is the end of its standard error."""


def keep_waiting() -> None:
    pass


class Process:
    """It starts in the background. After `submit`, call `receive` until that gives an `Outcome`."""

    def __init__(self, role: Role, *arguments: Any) -> None:
        """The arguments are for the role's setup."""
        self.fault: Literal["stopped", "crashed", "grown"] | None = None
        """Why it can take no further request."""
        self.deadline = math.inf
        self._role = role
        self._memory_bytes: int | None = None
        self._next_watch = 0.0
        self._is_overdue = False
        self._is_ready = False
        self._birth: Birth | None = None
        self._status: int | None = None
        self._helpers: list[psutil.Process] = []
        with temporary_space():
            self._stderr = _new_stderr(role)
        self._server = fork_server.running(role.environment)
        self._lifeline, their_lifeline = socket.socketpair()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._channel.send(arguments)
        with their_lifeline, theirs:
            ends = their_lifeline, theirs, self._stderr
            self._server.fork(role, [end.fileno() for end in ends])

    def wait_until_ready(self, watch: Watch = keep_waiting) -> None:
        """Raises as `receive` does, or the `GraphwrightError` of its setup."""
        if not self._is_ready:
            self.receive(watch)
            self._is_ready, self.fault = True, None
            child.tell(Helper(self._born().pid))

    def submit(
        self, *request: Any, seconds: float = math.inf, memory_bytes: int | None = None
    ) -> None:
        """The memory cap is for the process and its helpers together."""
        self.wait_until_ready()
        self.fault = "stopped"  # Unless its outcome is waited for.
        now = time.monotonic()
        self.deadline, self._next_watch = now + seconds, now + WATCH_SECONDS
        self._memory_bytes, self._is_overdue = memory_bytes, False
        if self._stderr.tell():
            self._stderr.truncate(self._stderr.seek(0))
        self.reply((fork_server.to_share(), request))

    def reply(self, message: Any) -> None:
        """Answer what the process has asked."""
        with contextlib.suppress(ConnectionError):  # `receive` reports that.
            self._channel.send(message)

    def receive(self, watch: Watch = keep_waiting) -> Any:
        """The next note, or the `Outcome` of a request that went well.

        Raises the error of one that did not, or `TimeoutError`, `MemoryError` or `DiedError`.
        """
        while isinstance(message := self._next_message(watch), Helper):
            with contextlib.suppress(psutil.Error):
                self._helpers = [*self._running_helpers(), psutil.Process(message.pid)]
            child.tell(message)
        if isinstance(message, Outcome):
            is_sound = self._is_ready and not isinstance(message.error, MemoryError)
            self.fault = "stopped" if not is_sound else "grown" if message.has_grown else None
            if message.error:
                raise message.error
        return message

    def is_alive(self) -> bool:
        return not self._channel.has_ended()

    def kill(self) -> None:
        """Any thread may call this. Its helpers end with it."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def stop(self) -> int:
        """Kill it, wait until it has gone, and give its exit status."""
        if self._status is None:
            self.kill()
            self._status = -signal.SIGKILL
            with contextlib.suppress(EOFError, ConnectionError):  # The fork server has died.
                if self._server.has_started(0):
                    self._born()
                    self._status = Channel(self._lifeline).receive()
            if self._birth:
                shutil.rmtree(self._birth.folder, ignore_errors=True)
            for end in (self._lifeline, self._channel, self._stderr):
                end.close()
        return self._status

    def _born(self) -> Birth:
        self._birth = self._birth or Channel(self._lifeline).receive()
        return self._birth

    def _next_message(self, watch: Watch) -> Any:
        self._hold_to_limits(watch)
        while not self._channel.poll(self._next_watch - time.monotonic()):
            self._hold_to_limits(watch)
        try:
            return self._channel.receive()
        except (EOFError, OSError) as error:
            self.fault = "crashed"
            servers = "" if self._is_ready else _tail(self._server.stderr)
            raise DiedError(_tail(self._stderr) or servers or str(error)) from None

    def _hold_to_limits(self, watch: Watch) -> None:
        if time.monotonic() < self._next_watch:
            return
        # It gets one more turn, since its answer may have come in time and not been asked for.
        if self._is_overdue:
            raise TimeoutError
        self._is_overdue = time.monotonic() >= self.deadline
        watch()
        if self._memory_bytes is not None:
            self._hold_to_memory(self._memory_bytes)
        self._next_watch = time.monotonic() + WATCH_SECONDS

    def _hold_to_memory(self, most_bytes: int) -> None:
        """Helpers are killed first, since the process may have an answer without them."""
        pid = self._born().pid
        if memory.held_bytes([pid]) > most_bytes:
            raise MemoryError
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
    start = max(file.tell() - _LAST_WORDS_BYTES, 0)
    return os.pread(file.fileno(), _LAST_WORDS_BYTES, start).decode(errors="replace")
