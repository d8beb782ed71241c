"""The machine that is measured, and how much else it was doing."""

from __future__ import annotations

import os
import platform
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from graphwright_protos.v1.report_pb2 import Machine
from graphwright_rewriters.support import container
from graphwright_rewriters.tune.timing.stopwatch import Turn


class LoadMeter:
    def __init__(self) -> None:
        self._cores = container.usable_cores()
        self._seconds = self._on_cores = self._in_quota = 0.0

    def around(self, take_turn: Callable[[], Turn]) -> Turn:
        start, busy, used = time.monotonic(), _busy_seconds(), container.quota_seconds_used()
        turn = take_turn()
        self._on_cores += _busy_seconds() - busy - turn.cpu_seconds
        self._in_quota += container.quota_seconds_used() - used - turn.cpu_seconds
        self._seconds += time.monotonic() - start
        return turn

    def describe(self, runtimes: Iterable[str]) -> Machine:
        named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        # Other containers take nothing from this one until they fill the cores past its quota.
        spare = (len(os.sched_getaffinity(0)) - self._cores) * self._seconds
        taken = max(self._on_cores - spare, self._in_quota, 0)
        return Machine(
            host=platform.node(),
            processor=named[1] if named else platform.machine(),
            cores=self._cores,
            runtimes=runtimes,
            other_load=min(taken / (self._cores * self._seconds or 1), 1),
        )


def _busy_seconds() -> float:
    """Of the cores that this process may run on."""
    usable, all_times = os.sched_getaffinity(0), enumerate(psutil.cpu_times(percpu=True))
    return sum(t.user + t.nice + t.system for core, t in all_times if core in usable)
