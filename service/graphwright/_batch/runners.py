"""The three ways to run a batch. Each gives outcomes as they come, with few tasks in hand."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from graphwright._batch.task import ModelTask, Outcome, record_failure, run_task
from graphwright._batch.threads import in_threads
from graphwright._client.backend import Backend
from graphwright._client.channel import Connection
from graphwright._client.remote import RemoteBackend
from graphwright._server.capacity import sizes_within_limits
from graphwright._server.settings import PoolSettings
from graphwright._server.worker_queue import WorkerQueue
from graphwright._transport.envelope import Envelope
from graphwright._workers.versions import require_supported_tensorflow
from graphwright._workers.worker import SILENT, Caller
from graphwright_protos.errors import (
    InternalError,
    UnavailableError,
    invalid_option,
)
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.supervisor import finish
from graphwright_rewriters.support.plugins import Plugin, installed_plugins

_DASK_TASKS_IN_HAND = 512
_LOOPBACK = "127.0.0.1"

_dask_thread = threading.local()


class _PoolBackend(Backend):
    def __init__(self, workers: int, sharers: int, seconds: float, plugins: list[Plugin]) -> None:
        """`sharers` is the number of all the workers on this machine, which share its memory."""
        require_supported_tensorflow()
        sizes = sizes_within_limits(workers=sharers, request_mib=0, cache_mib=0)
        settings = PoolSettings(
            workers=workers,
            queue=workers,
            max_seconds=seconds,
            worker_memory_bytes=sizes.worker_mib << 20,
            op_libraries=[],
            plugins=[*installed_plugins(), *plugins],
        )
        self.pool, self.stopping, self.plugins = WorkerQueue(settings), threading.Event(), plugins
        self.pool.start()

    def _call(self, request: Envelope, caller: Caller = SILENT) -> Envelope:
        caller = caller._replace(is_waiting=lambda: not self.stopping.is_set())
        return finish(self.pool.run(request, caller))


def run_locally(
    tasks: Iterable[ModelTask], workers: int, seconds: float, plugins: list[Plugin]
) -> Iterator[Outcome]:
    tasks, ahead = itertools.tee(tasks)
    if any(task.order.options.verify != "off" for task in itertools.islice(ahead, 1)):
        sandbox.start_fork_servers()  # They import TensorFlow side by side, and not in turn.
    del ahead  # It would keep every task.
    backend = _PoolBackend(workers, workers, seconds, plugins)
    with contextlib.closing(backend.pool):
        run = functools.partial(run_task, backend=backend, seconds=seconds)
        # A second thread for each worker reads the next model while that one works.
        yield from in_threads(run, tasks, 2 * workers, backend.stopping.set)


def run_on_server(
    tasks: Iterable[ModelTask], address: str, workers: int, seconds: float
) -> Iterator[Outcome]:
    with contextlib.closing(RemoteBackend(address, Connection(timeout=seconds))) as backend:
        backend.limits()  # Without a server, the job fails once and not model by model.
        run = functools.partial(run_task, backend=backend, seconds=seconds)
        yield from in_threads(run, tasks, workers, backend.close)


def run_on_dask(
    tasks: Iterable[ModelTask], address: str, workers: int, seconds: float, plugins: list[Plugin]
) -> Iterator[Outcome]:
    with _dask_client(address, workers) as client:
        from distributed import KilledWorker, as_completed

        processes = workers if address == "local" else 1
        waiting, in_hand, pending = iter(tasks), {}, as_completed(loop=client.loop)

        def submit(count: int) -> None:
            for task in itertools.islice(waiting, count):
                # Dask looks inside a tuple, so the task goes as a bound argument.
                future = client.submit(
                    functools.partial(_run_on_dask_worker, task, processes, seconds, plugins),
                    pure=False,
                )
                in_hand[future.key] = task
                pending.add(future)

        submit(_DASK_TASKS_IN_HAND)
        for future in pending:
            task = in_hand.pop(future.key)
            try:
                yield future.result()
            except KilledWorker:
                message = "Every Dask worker that took it died."
                yield record_failure(task, InternalError(ErrorReason.WORKER_CRASHED, message))
            submit(1)


def _run_on_dask_worker(
    task: ModelTask, processes: int, seconds: float, plugins: list[Plugin]
) -> Outcome:
    """The rewriting is done in a process beside Dask's worker, which a crash or a hang spares.

    `processes` is how many Dask workers are known to share its machine.
    """
    from distributed import get_worker

    if getattr(_dask_thread, "settings", None) != (seconds, plugins):
        if hasattr(_dask_thread, "backend"):
            _dask_thread.backend.pool.close()
        sharers = processes * get_worker().state.nthreads
        _dask_thread.backend = _PoolBackend(1, sharers, seconds, plugins)
        _dask_thread.settings = seconds, plugins
    return run_task(task, _dask_thread.backend, seconds)


@contextlib.contextmanager
def _dask_client(address: str, workers: int) -> Iterator[Any]:
    try:
        import distributed
    except ImportError:
        raise invalid_option(
            "--dask needs the dask extra. Run `pip install '.[dask]'` in Graphwright's folder.",
        ) from None
    with contextlib.ExitStack() as stack:
        scheduler: Any = address
        if address == "local":
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host=_LOOPBACK,
                dashboard_address=f"{_LOOPBACK}:0",
                worker_dashboard_address=f"{_LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
            scheduler = stack.enter_context(cluster)
        try:
            client = distributed.Client(scheduler, set_as_default=False)
        except (OSError, ValueError) as error:
            message = f"No answer from a Dask scheduler at {address}: {error}"
            raise UnavailableError(ErrorReason.SERVER_UNAVAILABLE, message) from None
        yield stack.enter_context(client)
