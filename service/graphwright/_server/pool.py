"""Warm worker processes. One that crashes, overruns or is no longer wanted is replaced."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

import psutil

from graphwright._server import metrics
from graphwright._server.pipe import Pipe
from graphwright._server.settings import PoolSettings
from graphwright._transfer import Parcel
from graphwright_protos.errors import GraphwrightError, InternalError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

Work = Generator[str, None, Parcel]
"""Yields the stages that a request passes, and returns its response."""

_POLL_SECONDS = 0.05
# Freed memory does not all go back to the system, so a worker that has grown this much is replaced.
_MAX_GROWTH_BYTES = 512 << 20

_log = logging.getLogger(__name__)


class AbandonedError(Exception):
    """The caller has gone, or its deadline has passed."""


def finish(work: Work) -> Parcel:
    """The response, for a caller that has no use for the stages."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        response: Parcel = end.value
        return response


def queue_full() -> LimitError:
    return LimitError(ErrorReason.QUEUE_FULL, "The server's queue is full. Try again shortly.")


class _Worker:
    def __init__(self, settings: PoolSettings) -> None:
        ours, theirs = socket.socketpair()
        self._folder = tempfile.mkdtemp(prefix="graphwright-")
        arguments = [theirs.fileno(), os.getpid(), self._folder, *settings.op_libraries]
        # Graphs run there, so the server's secrets stay here.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("GRAPHWRIGHT_")}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "graphwright._server.worker", *map(str, arguments)],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Its group holds what it starts, to be stopped with it.
            )
        self.pipe = Pipe(ours)
        self.idle_bytes = 0

    def wait_until_ready(self, check: Callable[[], None]) -> None:
        if not self.idle_bytes:
            while not self.pipe.poll(_POLL_SECONDS):
                check()
            if isinstance(greeting := self.pipe.receive(), GraphwrightError):
                raise greeting
            self.idle_bytes = self.memory_bytes()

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
        self.pipe.close()
        status = self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        return status


class Pool:
    def __init__(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._places = threading.BoundedSemaphore(settings.workers + settings.queue)
        self._idle: queue.Queue[_Worker] = queue.Queue()
        self._workers = {_Worker(settings) for _ in range(settings.workers)}
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> None:
        """Wait until every worker can take a request."""
        for worker in self._workers:
            worker.wait_until_ready(lambda: None)
            self._idle.put(worker)

    def is_busy(self) -> bool:
        return self._idle.qsize() < self._settings.workers

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._workers:
                self._workers.pop().stop()

    def run(self, request: Parcel, is_wanted: Callable[[], bool]) -> Work:
        """Have a worker answer. The request's files are let go once the worker has them."""

        def check() -> None:
            if not is_wanted():
                raise AbandonedError

        if not self._places.acquire(blocking=False):
            raise queue_full()
        try:
            with metrics.QUEUED.track_inprogress():
                worker = self._take(check)
            with metrics.RUNNING.track_inprogress():
                return (yield from self._run_on(worker, request, check))
        finally:
            self._places.release()

    def _take(self, check: Callable[[], None]) -> _Worker:
        while True:
            check()
            with contextlib.suppress(queue.Empty):
                worker = self._idle.get(timeout=_POLL_SECONDS)
                if worker.is_alive():
                    return worker
                self._replace(worker, "crashed")

    def _run_on(self, worker: _Worker, request: Parcel, check: Callable[[], None]) -> Work:
        fault: str | None = None
        try:
            worker.wait_until_ready(check)
            fault = "stopped"
            deadline = time.monotonic() + self._settings.max_seconds
            worker.pipe.send(request)
            request.models.clear()
            while isinstance(message := self._next_message(worker, check, deadline), str):
                yield message
            if isinstance(message, MemoryError):
                raise self._out_of_memory()
            fault = (
                "grown" if worker.memory_bytes() > worker.idle_bytes + _MAX_GROWTH_BYTES else None
            )
        except (EOFError, OSError):
            fault = "crashed"
            raise InternalError(
                ErrorReason.WORKER_CRASHED,
                "The worker crashed on this request, and has been replaced. TensorFlow and XLA "
                "abort on some malformed models.",
            ) from None
        finally:
            if fault:
                self._replace(worker, fault)
            else:
                self._idle.put(worker)
        if isinstance(message, Parcel):
            return message
        if isinstance(message, GraphwrightError):
            raise message
        _log.error("fault", extra={"fields": {"traceback": message.args[1]}})
        text = f"Graphwright failed with {message.args[0]}. The server's log has more."
        raise InternalError(ErrorReason.INTERNAL_ERROR, text)

    def _next_message(self, worker: _Worker, check: Callable[[], None], deadline: float) -> Any:
        while not worker.pipe.poll(_POLL_SECONDS):
            check()
            if time.monotonic() > deadline:
                message = f"The work took more than the limit of {self._settings.max_seconds:g} s."
                raise LimitError(ErrorReason.LIMIT_EXCEEDED, message)
            spare_bytes = self._settings.worker_memory_bytes - worker.memory_bytes()
            if spare_bytes < 0:
                raise self._out_of_memory()
            worker.stop_checkers_over(spare_bytes)
        return worker.pipe.receive()

    def _out_of_memory(self) -> LimitError:
        limit = self._settings.worker_memory_bytes >> 20
        message = f"The request needs more than a worker's {limit:,} MiB of memory."
        return LimitError(ErrorReason.MEMORY_EXCEEDED, message)

    def _replace(self, worker: _Worker, cause: str) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._workers.remove(worker)
            status = worker.stop()
            self._workers.add(fresh := _Worker(self._settings))
        self._idle.put(fresh)
        metrics.REPLACED.labels(cause).inc()
        _log.info("worker replaced", extra={"fields": {"cause": cause, "status": status}})
