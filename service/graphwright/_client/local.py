"""The backend that works on this machine, in processes that the caller can afford to lose."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading

from graphwright._client.backend import Backend, Progress, ignore_progress
from graphwright._transport.parcels import Parcel
from graphwright._workers.worker import Worker, finish
from graphwright_protos.errors import LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

# Each worker holds a TensorFlow of its own, so further threads wait their turn.
_MAX_WORKERS = 4


class _Workers:
    """Importing TensorFlow takes seconds, so a worker is kept for the next call."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked copy of this process must neither share nor stop its parent's workers."""
        self._idle: list[Worker] = []
        self.places = threading.BoundedSemaphore(_MAX_WORKERS)

    def take(self, *, will_verify: bool) -> Worker:
        with contextlib.suppress(IndexError):
            while not (worker := self._idle.pop()).is_alive():
                worker.stop()
            return worker
        return Worker("first" if will_verify else "on demand")

    def put_back(self, worker: Worker) -> None:
        if worker.fault:
            worker.stop()
        else:
            self._idle.append(worker)

    def stop(self) -> None:
        while self._idle:
            self._idle.pop().stop()


_workers = _Workers()
atexit.register(_workers.stop)
os.register_at_fork(after_in_child=_workers.forget)


class LocalBackend(Backend):
    def __init__(self, *, will_verify: bool = False) -> None:
        """A worker starts now, and imports TensorFlow while the caller reads its files."""
        self._will_verify = will_verify
        with _workers.places:
            _workers.put_back(_workers.take(will_verify=will_verify))

    def _call(self, rpc: str, request: Parcel, progress: Progress | None = None) -> Parcel:
        with _workers.places:
            worker = _workers.take(will_verify=self._will_verify)
            try:
                work = worker.answer(request, find_op=_callers_op)
                return finish(work, progress or ignore_progress)
            except MemoryError:
                message = "The request needs more memory than this machine has free."
                raise LimitError(ErrorReason.MEMORY_EXCEEDED, message) from None
            finally:
                _workers.put_back(worker)


def _callers_op(name: str) -> bytes | None:
    """The definition of a custom op that this process has loaded. Such an op never has to run."""
    registry = sys.modules.get("tensorflow.python.framework.op_def_registry")
    definition = registry and registry.get(name)
    return definition.SerializeToString() if definition else None
