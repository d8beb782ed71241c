"""The passes, one to a file. Any `Pass` defined below this package is found without registering."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from graphwright_rewriters.rewriting import Pass


@functools.cache
def all_passes() -> Mapping[str, type[Pass]]:
    """Every pass, by name."""
    found = {}
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, Pass) and "name" in vars(value):
                found[value.name] = value
    return dict(sorted(found.items()))
