"""The patterns by which users name nodes."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable

_PORT = re.compile(r":[0-9]+$")


def matcher(pattern: str) -> Callable[[str], bool]:
    """Tells which labels a pattern means. One without `@function` means nodes in any function."""
    name = _PORT.sub("", pattern.removeprefix("^"))
    matches = re.compile(fnmatch.translate(name.replace("[", "[[]"))).match
    return lambda label: bool(matches(label) or matches(label.partition("@")[0]))
