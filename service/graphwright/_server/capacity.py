"""How many workers there are and how much they may hold, so that all fit in the memory."""

from __future__ import annotations

from typing import NamedTuple

from graphwright_rewriters.support import container

REQUESTS_HELD = 2
"""Requests that are arriving or waiting may together hold this many of the largest."""

_USUAL_WORKERS = 2
_MOST_WORKER_MIB, _MOST_REQUEST_MIB, _MOST_CACHE_MIB = 16384, 8192, 512
# The server itself, and what its fork servers share with no worker.
_OWN_MIB = 512
# A further worker is worth having only if each can verify a model of some hundred megabytes.
_ROOMY_WORKER_MIB = 4096
# A worker and its checkers count for most of this before they do anything.
_LEAST_WORKER_MIB = 1024
_LEAST_CACHE_MIB = 8
_REQUEST_IN_CACHES = 4


class Capacity(NamedTuple):
    workers: int
    worker_mib: int
    request_mib: int
    cache_mib: int

    @property
    def total_mib(self) -> int:
        """What all processes together may come to."""
        held = REQUESTS_HELD * self.request_mib + self.cache_mib
        return _OWN_MIB + held + self.workers * self.worker_mib


def sizes_within_limits(
    workers: int | None = None,
    worker_mib: int | None = None,
    request_mib: int | None = None,
    cache_mib: int | None = None,
) -> Capacity:
    """What is given stays, and the rest shares what is left."""
    limit = limit_mib()
    cores = container.usable_cores() if container.core_quota() else _USUAL_WORKERS
    spare = limit - Capacity(workers or 1, worker_mib or _LEAST_WORKER_MIB, 0, 0).total_mib
    part, fitting = limit // 32, spare // (REQUESTS_HELD * _REQUEST_IN_CACHES + 1)
    if fitting >= _LEAST_CACHE_MIB:  # Or else nothing would make it fit, and the log says so.
        part = min(part, fitting)
    if request_mib is None:
        request_mib = min(_MOST_REQUEST_MIB, _REQUEST_IN_CACHES * part)
    if cache_mib is None:
        cache_mib = min(_MOST_CACHE_MIB, part)
    room = limit - Capacity(0, 0, request_mib, cache_mib).total_mib
    workers = workers or max(1, min(cores, room // (worker_mib or _ROOMY_WORKER_MIB)))
    share = max(_LEAST_WORKER_MIB, min(_MOST_WORKER_MIB, room // workers))
    return Capacity(workers, worker_mib or share, request_mib, cache_mib)


def limit_mib() -> int:
    return container.memory_limit() >> 20
