"""A worker process, as whoever started it sees it. TensorFlow may abort there, and no harm done."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, Literal

import psutil

from graphwright._transport.parcels import Parcel, file_names
from graphwright._workers.pipe import MAX_GROWTH_BYTES, CheckersQuery, Failure, OpQuery, Pipe
from graphwright_protos.errors import GraphwrightError, InternalError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

Work = Generator[str, None, Parcel]
"""Yields the stages that a request passes, and returns its response."""

POLL_SECONDS = 0.05
_FAILED_CHECK = re.compile(r"^F\d{4} [^\]]*\] (.{1,300})", re.MULTILINE)

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())


def finish(work: Work, progress: Callable[[str], None] = lambda stage: None) -> Parcel:
    """The response. `progress` is told each stage on the way."""
    try:
        while True:
            progress(next(work))
    except StopIteration as end:
        response: Parcel = end.value
        return response


def child_environment() -> dict[str, str]:
    """For a process that opens models: it gets the caller's modules, and no secret or GPU."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GRAPHWRIGHT_")}
    return environment | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "CUDA_VISIBLE_DEVICES": "-1",
        "JAX_PLATFORMS": "cpu",
    }


class Worker:
    def __init__(
        self, checker: Literal["first", "next", "on demand"], op_libraries: Sequence[Path] = ()
    ) -> None:
        """`checker` says when it starts the process that verifies, beside its own start."""
        ours, theirs = socket.socketpair()
        self._folder = Path(tempfile.mkdtemp(prefix="graphwright-"))
        self._stderr = self._folder / "stderr"
        arguments = [theirs.fileno(), os.getpid(), self._folder, checker, *op_libraries]
        with theirs, self._stderr.open("ab") as stderr:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "graphwright._workers.main", *map(str, arguments)],
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,  # Its group holds what it starts, to be stopped with it.
            )
        self._pipe = Pipe(ours)
        self._idle_bytes = 0
        self._has_checkers = False
        self.fault: Literal["stopped", "crashed", "grown"] | None = None
        """Why it can take no further request."""

    def wait_until_ready(self, check: Callable[[], None] = lambda: None) -> None:
        if self._idle_bytes:
            return
        try:
            greeting = self._next_message(check)
        except (EOFError, OSError):
            self.fault = "crashed"
            cause = self._last_words().strip().rpartition("\n")[2]
            message = f"The process that loads TensorFlow could not start: {cause:.300}"
            raise InternalError(ErrorReason.WORKER_CRASHED, message) from None
        if isinstance(greeting, GraphwrightError):
            self.fault = "stopped"
            raise greeting
        self._idle_bytes = self.memory_bytes()

    def wait_for_checkers(self, check: Callable[[], None]) -> None:
        if not self._has_checkers:
            self.fault = "stopped"
            with contextlib.suppress(EOFError, OSError):  # The next request reports a crash.
                self._pipe.send(CheckersQuery())
                self._next_message(check)
            self.fault, self._has_checkers = None, True

    def answer(
        self,
        request: Parcel,
        check: Callable[[], None] = lambda: None,
        find_op: Callable[[str], bytes | None] = lambda name: None,
    ) -> Work:
        """The request's files are let go once the worker has them.

        `check` is called while it works, and may raise to give up. `find_op` gives the `OpDef` of
        an op that the worker does not know.
        """
        self.wait_until_ready()
        self.fault, stage = "stopped", ""
        try:
            self._stderr.write_bytes(b"")
            self._pipe.send(request)
            request.models.clear()
            while isinstance(message := self._next_message(check), str | OpQuery):
                if isinstance(message, OpQuery):
                    self._pipe.send(find_op(message.name))
                else:
                    yield (stage := message)
        except (EOFError, OSError):
            self.fault = "crashed"
            raise self._crash_error(request, stage) from None
        if isinstance(message, MemoryError):
            raise message
        # It may still hold the files that it has just sent.
        sent = sum(map(len, message.contents())) if isinstance(message, Parcel) else 0
        growth = self.memory_bytes() - sent - self._idle_bytes
        self.fault = "grown" if growth > MAX_GROWTH_BYTES else None
        if isinstance(message, Failure):
            _log.error("fault", extra={"fields": {"traceback": message.traceback}})
            text = f"Graphwright failed with {message.summary}, which is a fault of its own."
            raise InternalError(ErrorReason.INTERNAL_ERROR, text)
        if isinstance(message, GraphwrightError):
            raise message
        response: Parcel = message
        return response

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def memory_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss)
        return 0

    def stop_checkers_over(self, allowed_bytes: int) -> None:
        """The check then ends as not verified, and the rewrite is not lost."""
        with contextlib.suppress(psutil.Error):
            checkers = psutil.Process(self._process.pid).children(recursive=True)
            # What they share is TensorFlow's code, which the worker's own figure counts.
            usages = (checker.memory_info() for checker in checkers)
            if sum(usage.rss - getattr(usage, "shared", 0) for usage in usages) > allowed_bytes:
                for checker in checkers:
                    checker.kill()

    def stop(self) -> int:
        """Stop it with all that it started, and give its exit status."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._pipe.close()
        status = self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        return status

    def _next_message(self, check: Callable[[], None]) -> Any:
        while not self._pipe.poll(POLL_SECONDS):
            check()
        return self._pipe.receive()

    def _last_words(self) -> str:
        with contextlib.suppress(OSError):
            return self._stderr.read_text(errors="replace")
        return ""

    def _crash_error(self, request: Parcel, stage: str) -> InternalError:
        subject = " and ".join(_main_file(names) for names in file_names(request.head) if names)
        place = f" in the stage {stage}" if stage else ""
        found = _FAILED_CHECK.search(self._last_words())
        cause = f' TensorFlow said: "{found[1].strip()}".' if found else ""
        return InternalError(
            ErrorReason.WORKER_CRASHED,
            f"The worker crashed on {subject or 'this request'}{place}.{cause} TensorFlow and XLA "
            "abort on some malformed models, so see whether they run this one, and if not, export "
            "it again. Otherwise the machine may be out of memory.",
        )


def _main_file(names: list[str]) -> str:
    return next((name for name in names if name.startswith("saved_model.")), names[0])
