"""How much memory processes hold. Mapped files are left out, since the system can drop them."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_MMAP_THRESHOLD = 32 << 20
_STATUS_LINE = re.compile(rb"Vm(Data|HWM|RSS):\s*(\d+)")


def private_bytes(pid: int) -> int:
    """What is resident and in no file, or 0 if the process has gone."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:  # noqa: PTH123
            _, resident, in_files, *_ = file.read().split()
    except OSError:
        return 0
    return (int(resident) - int(in_files)) * mmap.PAGESIZE


def held_bytes(pids: Sequence[int]) -> int:
    """Their private memory, and once each, the spools that they have open."""
    spools: dict[int, int] = {}
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
            for link in links:
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith("/memfd:"):  # noqa: PTH115
                        spools[link.stat().st_ino] = link.stat().st_size
    return sum(map(private_bytes, pids)) + sum(spools.values())


def reset_peak() -> None:
    with contextlib.suppress(OSError):  # Then the peak stays higher, which blames nobody.
        Path("/proc/self/clear_refs").write_text("5")


class Footprint(NamedTuple):
    data: int
    """The bytes that RLIMIT_DATA counts."""
    peak: int
    """The most that have been resident since `reset_peak`."""


def own_footprint() -> Footprint:
    """A check asks before each run of a model, and psutil would take several times as long."""
    with open("/proc/self/status", "rb", buffering=0) as file:  # noqa: PTH123
        kib = dict(_STATUS_LINE.findall(file.read()))
    return Footprint(int(kib[b"Data"]) << 10, int(kib.get(b"HWM", kib[b"RSS"])) << 10)


def give_back() -> None:
    """Return freed memory to the system. The C library keeps it unless it is asked."""
    ctypes.CDLL(None).malloc_trim(0)


def reuse_freed(most_bytes: int) -> None:
    """Have the C library keep so much freed memory. A fresh page costs more than a copy."""
    library = ctypes.CDLL(None)
    library.mallopt(_M_TRIM_THRESHOLD, most_bytes)
    library.mallopt(_M_MMAP_THRESHOLD, min(most_bytes // 2, _MAX_MMAP_THRESHOLD))
