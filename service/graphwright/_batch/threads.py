"""Working on many things at once, with few of them in hand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Each request to an object store mostly waits.
_STORE_THREADS = 8


def in_threads(
    work: Callable[[_Item], _Result],
    items: Iterable[_Item],
    threads: int = _STORE_THREADS,
    stop: Callable[[], None] = lambda: None,
) -> Iterator[_Result]:
    """Results as they come. `stop` is called at any end, before the threads are waited for."""
    waiting = iter(items)
    running: set[futures.Future[_Result]] = set()
    with futures.ThreadPoolExecutor(threads) as executor:
        try:
            while True:
                for item in itertools.islice(waiting, threads - len(running)):
                    running.add(executor.submit(work, item))
                if not running:
                    return
                finished, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                yield from (future.result() for future in finished)
        finally:
            stop()
