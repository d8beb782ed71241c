"""Warm worker processes. One that crashes, overruns or is no longer wanted is replaced."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable

from graphwright._server import metrics
from graphwright._server.settings import PoolSettings
from graphwright._transport.parcels import Parcel
from graphwright._workers.worker import POLL_SECONDS, Work, Worker
from graphwright_protos.errors import LimitError
from graphwright_protos.v1.rewriter_pb2 import (
    VERIFY_MODE_OFF,
    ErrorReason,
    RewriteRequest,
    VerifyRequest,
)

# The start of a new worker's checkers could use up a shorter limit. That worker would then be
# replaced in its turn, and so every request after one overrun would fail.
_LONG_LIMIT_SECONDS = 120

_log = logging.getLogger(__name__)


class AbandonedError(Exception):
    """The caller has gone, or its deadline has passed."""


def queue_full() -> LimitError:
    return LimitError(ErrorReason.QUEUE_FULL, "The server's queue is full. Try again shortly.")


def _verifies(request: Parcel) -> bool:
    head = request.head
    return isinstance(head, VerifyRequest) or (
        isinstance(head, RewriteRequest) and head.options.verify != VERIFY_MODE_OFF
    )


class Pool:
    def __init__(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._places = threading.BoundedSemaphore(settings.workers + settings.queue)
        self._idle: queue.Queue[Worker] = queue.Queue()
        self._workers = {self._new_worker() for _ in range(settings.workers)}
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> None:
        """Wait until every worker can take a request."""
        for worker in self._workers:
            worker.wait_until_ready()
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

    def _take(self, check: Callable[[], None]) -> Worker:
        while True:
            check()
            with contextlib.suppress(queue.Empty):
                worker = self._idle.get(timeout=POLL_SECONDS)
                if worker.is_alive():
                    return worker
                self._replace(worker, "crashed")

    def _run_on(self, worker: Worker, request: Parcel, check: Callable[[], None]) -> Work:
        def check_limits() -> None:
            check()
            if time.monotonic() > deadline:
                message = f"The work took more than the limit of {self._settings.max_seconds:g} s."
                raise LimitError(ErrorReason.LIMIT_EXCEEDED, message)
            spare_bytes = self._settings.worker_memory_bytes - worker.memory_bytes()
            if spare_bytes < 0:
                raise self._out_of_memory()
            worker.stop_checkers_over(spare_bytes)

        try:
            worker.wait_until_ready(check)
            if self._settings.max_seconds < _LONG_LIMIT_SECONDS and _verifies(request):
                worker.wait_for_checkers(check)
            deadline = time.monotonic() + self._settings.max_seconds
            return (yield from worker.answer(request, check_limits))
        except MemoryError:
            raise self._out_of_memory() from None
        finally:
            if worker.fault:
                self._replace(worker, worker.fault)
            else:
                self._idle.put(worker)

    def _new_worker(self) -> Worker:
        return Worker("next", self._settings.op_libraries)

    def _out_of_memory(self) -> LimitError:
        limit = self._settings.worker_memory_bytes >> 20
        message = f"The request needs more than a worker's {limit:,} MiB of memory."
        return LimitError(ErrorReason.MEMORY_EXCEEDED, message)

    def _replace(self, worker: Worker, cause: str) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._workers.remove(worker)
            status = worker.stop()
            self._workers.add(fresh := self._new_worker())
        self._idle.put(fresh)
        metrics.REPLACED.labels(cause).inc()
        _log.info("worker replaced", extra={"fields": {"cause": cause, "status": status}})
