"""Device strings, in TensorFlow's full, short and legacy spellings."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_PART = re.compile(
    r"job:(?P<job>[A-Za-z][\w-]*|\*)"
    r"|replica:(?P<replica>\d{1,9}|\*)"
    r"|task:(?P<task>\d{1,9}|\*)"
    r"|device:(?P<type>[A-Za-z]\w*|\*)(?::(?P<index>\d{1,9}|\*))?"
    r"|(?P<short_type>cpu|gpu|[A-Z][A-Z0-9_]*):(?P<short_index>\d{1,9}|\*)",
    re.ASCII,
)


class Device(NamedTuple):
    """A device name. A part that the name leaves open is None."""

    job: str | None
    replica: int | None
    task: int | None
    type: str | None
    number: int | None


@functools.lru_cache(maxsize=1024)
def parse_device(name: str) -> Device | None:
    """The parts of a device string, or None if it does not parse."""
    parts: dict[str, str] = {}
    for text in filter(None, name.split("/")):
        match = _PART.fullmatch(text)
        if match is None:
            return None
        for key, value in match.groupdict().items():
            if value not in (None, "*"):
                parts[key.removeprefix("short_")] = value

    def number(key: str) -> int | None:
        return int(parts[key]) if key in parts else None

    kind = parts.get("type")
    if kind in ("cpu", "gpu"):
        kind = kind.upper()
    return Device(parts.get("job"), number("replica"), number("task"), kind, number("index"))


def host_of(name: str) -> str:
    """Where an op that only CPUs run can go beside a node on this device: anywhere in its task."""
    device = parse_device(name)
    if device is None or device.type in (None, "CPU"):
        return name
    parts = zip(Device._fields[:3], device, strict=False)
    return "".join(f"/{key}:{value}" for key, value in parts if value is not None)
