"""The cores and memory that this process may use. In a container, `nproc` and `free` show more."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    # Only Linux can confine a process to some cores, and a client may run elsewhere.
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores, core_quota() or cores)


def core_quota() -> int | None:
    """The quota of processor time, in cores, rounded up."""
    return min((math.ceil(quota) for quota, _ in _quotas()), default=None)


def quota_seconds_used() -> float:
    """The processor time of all that shares this process's quota, or 0 if it has none."""
    for _, folder in sorted(_quotas())[:1]:
        nanoseconds = sum(_numbers(folder / "cpuacct.usage"))
        return nanoseconds / 1e9 or _statistic(folder / "cpu.stat", "usage_usec") / 1e6
    return 0


def memory_limit() -> int:
    """In bytes: the machine's memory, or the container's limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    """In bytes, with the cache of files that the system can drop."""
    left = (max(limit - _held_bytes(folder), 0) for limit, folder in _memory_limits())
    return min([psutil.virtual_memory().available, *left])


def _quotas() -> Iterator[tuple[float, Path]]:
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    for folder in _groups("cpu"):
        if len(numbers := _numbers(*(folder / name for name in files))) == 2:
            yield numbers[0] / numbers[1], folder


def _memory_limits() -> Iterator[tuple[int, Path]]:
    for folder in _groups("memory"):
        for limit in _numbers(folder / "memory.max", folder / "memory.limit_in_bytes"):
            yield limit, folder


def _held_bytes(folder: Path) -> int:
    used = _numbers(folder / "memory.current", folder / "memory.usage_in_bytes")
    # The first version of cgroups counts the groups inside this one only under `total_`.
    cached = (
        _statistic(folder / "memory.stat", f"(?:total_)?{name}")
        for name in ("active_file", "inactive_file")
    )
    return max(used, default=0) - sum(cached)


def _statistic(file: Path, name: str) -> int:
    return max(map(int, re.findall(rf"^{name} (\d+)", _text(file), re.MULTILINE)), default=0)


def _groups(controller: str) -> list[Path]:
    """This process's group and those around it. A container may see only its own, as the root."""
    return _folders(_GROUPS, _text(_OWN_GROUPS), controller)


@functools.cache  # Each request asks, and making paths was a fifth of a client's time.
def _folders(mount: Path, own_groups: str, controller: str) -> list[Path]:
    folders: list[Path] = []
    for line in own_groups.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            root = mount / controller if controllers else mount
            folders += (root / place for place in (group, *group.parents))
    return [folder for folder in folders if any(folder.glob(f"{controller}.*"))]


def _numbers(*files: Path) -> list[int]:
    """Both `max` and `-1` stand for no limit, and are left out."""
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_bytes().decode(errors="surrogateescape")
    return ""
