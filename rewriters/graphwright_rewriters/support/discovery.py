"""Finding classes by looking through a package, so that no list of them is kept by hand."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any


@functools.cache
def subclasses_in(package: str, base: type, attribute: str) -> list[Any]:
    """The subclasses that the package's modules offer, and that set this attribute themselves."""
    found = {
        value: None
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, type) and issubclass(value, base) and attribute in vars(value)
    }
    return list(found)
