"""Where users' own passes and layers come from: whoever starts a process, and never a request."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import inspect
import re
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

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

    @property
    def is_only_for_keras(self) -> bool:
        """Such a file is run only beside the Keras that a model needs, and may suit no other."""
        source = self.source or b""
        return b"keras" in source and not re.search(rb"(from|import)\s+graphwright", source)

    def run(self) -> ModuleType:
        """The module of a file."""
        assert self.source is not None
        module = ModuleType(f"graphwright_plugin_{self.digest[:16]}")
        module.__file__ = self.target
        sys.modules[module.__name__] = module
        exec(compile(self.source, self.target, "exec", dont_inherit=True), vars(module))
        return module


def keras_objects(module: ModuleType) -> dict[str, Any]:
    """What a Keras file may name: layers and the like, and the module's own functions.

    A function that it has only imported, such as `os.system`, is not for a file to call.
    """
    return {
        name: value
        for name, value in vars(module).items()
        if (inspect.isfunction(value) and value.__module__ == module.__name__)
        or (
            inspect.isclass(value)
            and hasattr(value, "from_config")
            and not value.__module__.startswith(("keras.", "tf_keras."))
        )
    }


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
