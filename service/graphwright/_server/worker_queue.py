"""The queue for the workers of a server or a batch, and the limits and metrics of their work."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator

from graphwright._server import metrics
from graphwright._server.settings import PoolSettings
from graphwright._transport.envelope import Envelope
from graphwright._workers.worker import (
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


class AbandonedError(Exception):
    """The caller has gone, or its deadline has passed."""


def queue_full() -> LimitError:
    return LimitError(ErrorReason.QUEUE_FULL, "The server's queue is full. Try again shortly.")


class WorkerQueue:
    def __init__(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._places = threading.BoundedSemaphore(settings.workers + settings.queue)
        self._pool = Pool(
            lambda: Worker(settings.plugins, settings.op_libraries),
            settings.workers,
            _log_replacement,
        )

    def start(self) -> None:
        """Wait until every worker can take a request."""
        for worker in self._pool.warm_up(self._settings.workers):
            worker.wait_until_ready()

    def is_busy(self) -> bool:
        return self._pool.is_busy()

    def close(self) -> None:
        self._pool.close()

    def run(
        self,
        request: Envelope,
        is_wanted: Callable[[], bool],
        *,
        tells_stages: bool = False,
        should_finish: Callable[[], bool] = lambda: False,
    ) -> Work:
        """Work whose worker is killed from outside starts again."""

        def watch() -> None:
            if not is_wanted():
                raise AbandonedError

        seconds = self._settings.max_seconds
        if not self._places.acquire(blocking=False):
            raise queue_full()
        with contextlib.ExitStack() as held:
            held.callback(self._places.release)
            with metrics.QUEUED.track_inprogress():
                held.enter_context(quiet_cores(request, watch))
            cut_budget(request, lambda budget: min(budget, _TIMED_SHARE * seconds))
            # A request that is timed would pass its budget.
            restarts = _RESTARTS if timing_of(request.head) is None else 0
            while True:
                with self._worker(watch) as worker:
                    if needs_checkers(request):
                        sandbox.wait_for_fork_servers(watch)
                    try:
                        work = worker.answer(
                            request,
                            watch,
                            tells_stages=tells_stages,
                            should_finish=should_finish,
                            seconds=seconds,
                            memory_bytes=self._settings.worker_memory_bytes,
                        )
                        return (yield from work)
                    except InternalError:
                        was_killed = worker.fault == "crashed" and worker.stop() in _KILLED
                        if not (was_killed and restarts) or self._pool.is_closed:
                            raise
                restarts -= 1

    @contextlib.contextmanager
    def _worker(self, watch: Watch) -> Iterator[Worker]:
        with contextlib.ExitStack() as held:
            with metrics.QUEUED.track_inprogress():
                worker = held.enter_context(self._pool.borrowed(watch))
            with metrics.RUNNING.track_inprogress():
                yield worker


def _log_replacement(cause: str, status: int) -> None:
    metrics.REPLACED.labels(cause).inc()
    _log.info("worker replaced", extra={"fields": {"cause": cause, "status": status}})
