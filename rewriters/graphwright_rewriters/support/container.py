"""The limits of the container that this process is in. `free` and `nproc` show the host's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
_UNLIMITED_BYTES = 1 << 62  # The first version of cgroups has no word for it.


def memory_limit() -> int | None:
    """In bytes."""
    limits = [
        size
        for folder in _groups("memory")
        for size in _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")
    ]
    return min((size for size in limits if size < _UNLIMITED_BYTES), default=None)


def core_limit() -> int | None:
    """The quota of processor time, in cores, rounded up."""
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    quotas = (_numbers(*(folder / name for name in files)) for folder in _groups("cpu"))
    return min((math.ceil(q[0] / q[1]) for q in quotas if len(q) == 2), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and those around it. A container may see only its own, as the root."""
    for line in _text(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            root = _GROUPS / controller if controllers else _GROUPS
            yield from (root / place for place in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Both `max` and `-1` stand for no limit, and are left out."""
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""
