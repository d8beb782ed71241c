"""The options of a pass, between their spelling in a pipeline and their typed values."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from graphwright_rewriters.pipeline.grammar import quote
from graphwright_rewriters.rewriting import Pass

_TYPE_NAMES = {
    int: "integer",
    float: "number",
    bool: "boolean",
    str: "string",
    tuple[str, ...]: "strings",
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_NUMBERS: dict[str, tuple[Callable[[str], float], re.Pattern[str], str]] = {
    "integer": (int, re.compile(r"[+-]?[0-9]{1,18}"), "an integer"),
    "number": (
        float,
        re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"),
        "a number",
    ),
}


class Option(NamedTuple):
    name: str
    type: str
    default: Any
    description: str
    minimum: float | None
    field: str = ""
    """That of the pass which holds it."""

    def parse(self, values: list[str]) -> Any:
        """The typed value. A `ValueError` says what is wrong with it."""
        if self.type == "strings":
            return tuple(values)
        if len(values) > 1:
            raise ValueError(f"{self.name} takes one value, but is given {len(values)}")
        [value] = values
        if self.type == "boolean":
            if value.lower() not in _BOOLEANS:
                raise ValueError(f"{self.name} must be true or false, not {value!r}")
            return _BOOLEANS[value.lower()]
        return self._parse_number(value) if self.type in _NUMBERS else value

    def _parse_number(self, value: str) -> float:
        kind, spelling, wanted = _NUMBERS[self.type]
        if not spelling.fullmatch(value) or not math.isfinite(number := kind(value)):
            raise ValueError(f"{self.name} must be {wanted}, not {value!r}")
        if self.minimum is not None and number < self.minimum:
            raise ValueError(f"{self.name} must be at least {self.minimum}, not {value}")
        return number

    def spell(self, value: Any) -> list[str]:
        """The inverse of `parse`, quoted for a pipeline."""
        if self.type == "strings":
            return [quote(item) for item in value]
        return [str(value).lower() if self.type == "boolean" else quote(str(value))]


def flag(name: str, default: bool) -> Option:
    """One that no pass lists as its own."""
    return Option(name, "boolean", default, "", None, name)


IGNORE_ERRORS = flag("ignore_errors", False)


@functools.cache
def options_of(pass_type: type[Pass]) -> dict[str, Option]:
    """By their keys in a pipeline, without the one that every pass takes."""
    types, keys = typing.get_type_hints(pass_type), dict(pass_type.spelled_options)
    options = {}
    for field in dataclasses.fields(pass_type):
        if field.name == IGNORE_ERRORS.name:
            continue
        if types[field.name] not in _TYPE_NAMES or not field.metadata:
            raise ValueError(
                f"The option {field.name} of {pass_type.name} must be made by `option`, and be an "
                "int, a float, a bool, a str or a tuple[str, ...]."
            )
        key, kind = keys.get(field.name, field.name), _TYPE_NAMES[types[field.name]]
        options[key] = Option(key, kind, field.default, field=field.name, **field.metadata)
    return options
