"""A pool of processes that are kept for the next call. One that has a fault is replaced."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from graphwright_rewriters.isolation.supervisor.process import Process, Watch, keep_waiting

_Process = TypeVar("_Process", bound=Process)

# Only a caller that has gone waits this long, and a full queue has many threads to wake.
_WATCH_SECONDS = 0.25

_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()
_semaphores: weakref.WeakSet[FairSemaphore] = weakref.WeakSet()


class FairSemaphore:
    """Lets `size` threads in at once, in the order in which they came."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._forget()
        _semaphores.add(self)

    @contextlib.contextmanager
    def held(self, watch: Watch = keep_waiting) -> Iterator[None]:
        turn, lock, line = threading.Event(), self._lock, self._line
        try:
            with lock:
                line.append(turn)
                if len(line) <= self._size:
                    turn.set()
            while not turn.wait(_WATCH_SECONDS):
                watch()
            watch()
            yield
        finally:
            with lock:
                line.remove(turn)
                if len(line) >= self._size:
                    line[self._size - 1].set()

    def _forget(self) -> None:
        # The collector may close a generator that holds a place, in a thread that has the lock.
        self._lock = threading.RLock()
        self._line: list[threading.Event] = []


class Pool(Generic[_Process]):
    def __init__(
        self,
        start: Callable[[], _Process],
        size: int,
        on_replace: Callable[[str, int], None] = lambda fault, status: None,
    ) -> None:
        """Processes start as they are needed. `on_replace` is told each fault and exit status."""
        self._start, self._places, self._on_replace = start, FairSemaphore(size), on_replace
        self.is_closed = False
        self._forget()
        _pools.add(self)

    def warm_up(self, count: int = 1) -> list[_Process]:
        """Start processes until there are this many, and give those that are new."""
        with self._lock:
            fresh = [self._start() for _ in range(count - len(self._idle) - len(self._busy))]
            self._idle += fresh
            return fresh

    def is_busy(self) -> bool:
        return bool(self._busy)

    @contextlib.contextmanager
    def borrowed(self, watch: Watch = keep_waiting) -> Iterator[_Process]:
        """A process, which may still be starting."""
        with self._places.held(watch):
            process = self._take()
            try:
                yield process
            finally:
                self._put_back(process)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            for process in self._busy:
                process.kill()
            while self._idle:
                self._idle.pop().stop()

    def _take(self) -> _Process:
        with self._lock:
            process = self._idle.pop() if self._idle else self._start()
            if not process.is_alive():
                self._on_replace("crashed", process.stop())
                process = self._start()
            self._busy.add(process)
            return process

    def _put_back(self, process: _Process) -> None:
        if process.fault and not self.is_closed:
            self._on_replace(process.fault, process.stop())
        with self._lock:
            self._busy.discard(process)
            if self.is_closed:
                process.stop()
            else:
                self._idle.append(self._start() if process.fault else process)

    def _forget(self) -> None:
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._lock = threading.RLock()


@atexit.register
def _close_all() -> None:
    for pool in _pools:
        pool.close()


def _forget_all() -> None:
    """A forked copy has neither the threads that hold places, nor a right to these processes."""
    for semaphore in _semaphores:
        semaphore._forget()
    for pool in _pools:
        pool._forget()


os.register_at_fork(after_in_child=_forget_all)
