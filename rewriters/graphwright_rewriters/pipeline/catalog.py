"""The passes that a pipeline may name: those under `passes/`, and any that have been added."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterable, Mapping

from graphwright_rewriters import passes
from graphwright_rewriters.pipeline.grammar import is_name
from graphwright_rewriters.pipeline.options import options_of
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.pipeline.repeat import REPEAT
from graphwright_rewriters.pipeline.transform_tool import RENAMED, RETIRED
from graphwright_rewriters.rewriting import Pass, Pattern, Rule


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
        for kind in passes_among(vars(importlib.import_module(module.name)).values()):
            _add(kind, found)
    return found


def passes_among(values: Iterable[object]) -> list[type[Pass]]:
    return [v for v in values if isinstance(v, type) and issubclass(v, Pass) and "name" in vars(v)]


def _add(pass_type: type[Pass], catalogue: dict[str, type[Pass]]) -> None:
    check_definition(pass_type)
    name = pass_type.name
    if (
        name in (REPEAT, *PRESETS, *RENAMED, *RETIRED)
        or catalogue.get(name, pass_type) is not pass_type
    ):
        raise ValueError(f"The name {name!r} is taken. Give {pass_type.__name__} another.")
    catalogue[name] = pass_type


def check_definition(pass_type: type[Pass]) -> None:
    """A `ValueError` says what the class lacks."""
    name = getattr(pass_type, "name", None)
    if not isinstance(name, str) or not is_name(name):
        raise ValueError(f"{name!r} cannot be written in a pipeline. Use letters, digits and _.")
    if any(isinstance(value, dataclasses.Field) for value in vars(pass_type).values()):
        raise ValueError(f"The pass {name} has options, so give it @dataclass(frozen=True).")
    if inspect.isabstract(pass_type):
        missing = ", ".join(sorted(pass_type.__abstractmethods__))
        raise ValueError(f"The pass {name} does not define {missing}.")
    pattern = getattr(pass_type, "pattern", None)
    if issubclass(pass_type, Rule) and not (isinstance(pattern, Pattern) and pattern.ops):
        raise ValueError(f"The pass {name} needs a `pattern` that is made by `op`.")
    options_of(pass_type)
