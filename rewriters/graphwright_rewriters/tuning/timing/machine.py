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
from graphwright_rewriters.tuning.timing.stopwatch import Turn


def cores() -> int:
    return len(os.sched_getaffinity(0))


class LoadMeter:
    def __init__(self) -> None:
        self._core_seconds = self._other_seconds = 0.0

    def around(self, take_turn: Callable[[], Turn]) -> Turn:
        start, busy = time.monotonic(), _busy_seconds()
        turn = take_turn()
        self._other_seconds += _busy_seconds() - busy - turn.cpu_seconds
        self._core_seconds += (time.monotonic() - start) * cores()
        return turn

    def describe(self, runtimes: Iterable[str]) -> Machine:
        named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return Machine(
            host=platform.node(),
            processor=named[1] if named else platform.machine(),
            cores=cores(),
            runtimes=runtimes,
            other_load=min(max(self._other_seconds / (self._core_seconds or 1), 0), 1),
        )


def _busy_seconds() -> float:
    """Of the cores that this process may use."""
    usable, all_times = os.sched_getaffinity(0), enumerate(psutil.cpu_times(percpu=True))
    return sum(t.user + t.nice + t.system for core, t in all_times if core in usable)
