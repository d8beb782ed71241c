"""The queue for the workers of a server or a batch, and the limits and metrics of their work."""

from __future__ import annotations

import contextlib
import functools
import logging
import signal
import threading
from collections.abc import Iterator

from graphwright._server import metrics
from graphwright._server.settings import PoolSettings
from graphwright._transport.envelope import Envelope
from graphwright._workers.worker import (
    Caller,
    Work,
    Worker,
    cut_budget,
    needs_checkers,
    quiet_cores,
    timing_of,
)
from graphwright_protos.errors import InternalError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.supervisor import Pool, Watch

# A search that is told of the limit ends with a result, where one that hits it has none.
_TIMED_SHARE = 0.9
# No model can make a worker end in these ways.
_KILLED = (-signal.SIGKILL, -signal.SIGTERM)
# Few, since the kernel may be killing it for the memory that this very request takes.
_RESTARTS = 2

_log = logging.getLogger(__name__)


def queue_full() -> LimitError:
    return LimitError(ErrorReason.QUEUE_FULL, "The server's queue is full. Try again shortly.")


class WorkerQueue(Pool[Worker]):
    def __init__(self, settings: PoolSettings) -> None:
        start = functools.partial(Worker, settings.plugins, settings.op_libraries)
        super().__init__(start, settings.workers, _log_replacement)
        self._settings = settings
        self._room = threading.BoundedSemaphore(settings.workers + settings.queue)

    def start(self) -> None:
        """Wait until every worker can take a request."""
        for worker in self.warm_up(self._settings.workers):
            worker.wait_until_ready()

    def run(self, request: Envelope, caller: Caller) -> Work:
        """Work whose worker is killed from outside starts again."""
        seconds, cap = self._settings.max_seconds, self._settings.worker_memory_bytes
        if not self._room.acquire(blocking=False):
            raise queue_full()
        with contextlib.ExitStack() as held:
            held.callback(self._room.release)
            with metrics.QUEUED.track_inprogress():
                held.enter_context(quiet_cores(request, caller.watch))
            cut_budget(request, lambda budget: min(budget, _TIMED_SHARE * seconds))
            # A request that is timed would pass its budget.
            restarts = _RESTARTS if timing_of(request.head) is None else 0
            while True:
                with self._worker(caller.watch) as worker:
                    if needs_checkers(request):
                        sandbox.wait_for_fork_servers(caller.watch)
                    try:
                        return (yield from worker.answer(request, caller, seconds, cap))
                    except InternalError:
                        was_killed = worker.fault == "crashed" and worker.stop() in _KILLED
                        if not (was_killed and restarts) or self.is_closed:
                            raise
                restarts -= 1

    @contextlib.contextmanager
    def _worker(self, watch: Watch) -> Iterator[Worker]:
        with contextlib.ExitStack() as held:
            with metrics.QUEUED.track_inprogress():
                worker = held.enter_context(self.borrowed(watch))
            with metrics.RUNNING.track_inprogress():
                yield worker


def _log_replacement(cause: str, status: int) -> None:
    metrics.REPLACED.labels(cause).inc()
    _log.info("worker replaced", extra={"fields": {"cause": cause, "status": status}})
