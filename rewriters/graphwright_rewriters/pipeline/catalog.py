"""The passes that a pipeline may name: those under `passes/`, and any that have been added."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Mapping

from graphwright_rewriters import passes
from graphwright_rewriters.pipeline.grammar import is_name
from graphwright_rewriters.pipeline.options import options_of
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.pipeline.repeat import REPEAT
from graphwright_rewriters.rewriting import Pass


def all_passes() -> Mapping[str, type[Pass]]:
    """Every pass, by name."""
    return dict(sorted(_catalogue().items()))


def find_pass(name: str) -> type[Pass] | None:
    return _catalogue().get(name)


def add_pass(pass_type: type[Pass]) -> None:
    """Let this process's pipelines name a pass. A `ValueError` says why they cannot."""
    _add(pass_type, _catalogue())


@functools.cache
def _catalogue() -> dict[str, type[Pass]]:
    found: dict[str, type[Pass]] = {}
    for module in pkgutil.walk_packages(passes.__path__, f"{passes.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, Pass) and "name" in vars(value):
                _add(value, found)
    return found


def _add(pass_type: type[Pass], catalogue: dict[str, type[Pass]]) -> None:
    name = pass_type.name
    if not is_name(name):
        raise ValueError(f"{name!r} cannot be written in a pipeline. Use letters, digits and _.")
    if name in (REPEAT, *PRESETS) or catalogue.get(name, pass_type) is not pass_type:
        raise ValueError(f"The name {name!r} is taken. Give {pass_type.__name__} another.")
    if inspect.isabstract(pass_type):
        missing = ", ".join(sorted(pass_type.__abstractmethods__))
        raise ValueError(f"The pass {name} does not define {missing}.")
    options_of(pass_type)
    catalogue[name] = pass_type
