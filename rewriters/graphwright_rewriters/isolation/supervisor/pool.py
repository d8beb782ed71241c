"""Processes that are kept for the next request. One that has a fault is replaced."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from graphwright_rewriters.isolation.supervisor.process import (
    WATCH_SECONDS,
    Process,
    Watch,
    keep_waiting,
)

_Process = TypeVar("_Process", bound=Process)


class Pool(Generic[_Process]):
    def __init__(
        self,
        start: Callable[[], _Process],
        size: int,
        on_replace: Callable[[str, int], None] = lambda fault, status: None,
    ) -> None:
        """Processes start as they are needed. `on_replace` is told each fault and exit status."""
        self._start, self._size, self._on_replace = start, size, on_replace
        self._is_closed = False
        self._forget()
        _pools.add(self)

    def warm_up(self, count: int = 1) -> list[_Process]:
        """Start processes until there are this many, and give those that are new."""
        with self._changed:
            fresh = [self._start() for _ in range(count - len(self._idle) - len(self._busy))]
            self._idle += fresh
            return fresh

    def is_busy(self) -> bool:
        return bool(self._busy)

    def take(self, watch: Watch = keep_waiting) -> _Process:
        """A process, which may still be starting. Each must be put back."""
        with self._changed:
            watch()
            while len(self._busy) >= self._size:
                self._changed.wait(WATCH_SECONDS)
                watch()
            process = self._idle.pop() if self._idle else self._start()
            if not process.is_alive():
                self._on_replace("crashed", process.stop())
                process = self._start()
            self._busy.add(process)
            return process

    def put_back(self, process: _Process) -> None:
        if process.fault and not self._is_closed:
            self._on_replace(process.fault, process.stop())
        with self._changed:
            self._busy.discard(process)
            self._changed.notify()
            if self._is_closed:
                process.stop()
            else:
                self._idle.append(self._start() if process.fault else process)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[_Process]:
        process = self.take()
        try:
            yield process
        finally:
            self.put_back(process)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for process in self._busy:
                process.kill()
            while self._idle:
                self._idle.pop().stop()

    def _forget(self) -> None:
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._changed = threading.Condition()


_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for pool in _pools:
        pool.close()


def _forget_all() -> None:
    """A forked copy of this process must neither share nor stop its parent's processes."""
    for pool in _pools:
        pool._forget()


os.register_at_fork(after_in_child=_forget_all)
