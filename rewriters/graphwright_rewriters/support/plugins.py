"""Where users' own passes come from. Whoever starts a process decides that, and never a request."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

GROUP = "graphwright.passes"


class Plugin(NamedTuple):
    """An installed package's entry point, or a file as it was when it was read."""

    origin: str
    """The package with its version, or the file's name."""
    digest: str
    """It changes with the code."""
    target: str
    """`module` or `module:Class`, or the file's path."""
    source: bytes | None = None

    @classmethod
    def of_file(cls, path: Path, source: bytes) -> Plugin:
        return cls(path.name, hashlib.sha256(source).hexdigest(), str(path.resolve()), source)


def installed_plugins() -> list[Plugin]:
    """None of them is imported."""
    return sorted(
        Plugin(
            f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.name,
            package_digest(entry.value),
            entry.value,
        )
        for entry in metadata.entry_points(group=GROUP)
    )


def package_digest(target: str) -> str:
    """Of all the Python files of the package that an entry point is in, editable ones too."""
    spec = importlib.util.find_spec(target.partition(":")[0].partition(".")[0].strip())
    folders = (spec and spec.submodule_search_locations) or ()
    paths = [path for folder in folders for path in sorted(Path(folder).rglob("*.py"))]
    digest = hashlib.sha256(target.encode())
    for path in paths or [Path(spec.origin)] if spec and spec.origin else paths:
        with contextlib.suppress(OSError):  # An editor's lock file is a link to nowhere.
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
