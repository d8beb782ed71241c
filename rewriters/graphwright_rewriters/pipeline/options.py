"""The options of a pass, between their spelling in a pipeline and their typed values."""

from __future__ import annotations

import dataclasses
import functools
import re
import typing
from typing import Any, NamedTuple

from graphwright_rewriters.pipeline.grammar import quote
from graphwright_rewriters.rewriting import Pass

_TYPE_NAMES = {int: "integer", bool: "boolean", str: "string", tuple[str, ...]: "strings"}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class Option(NamedTuple):
    name: str
    type: str
    default: Any
    description: str
    minimum: int | None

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
        if self.type == "integer":
            if not re.fullmatch(r"[+-]?[0-9]{1,18}", value):
                raise ValueError(f"{self.name} must be an integer, not {value!r}")
            if self.minimum is not None and int(value) < self.minimum:
                raise ValueError(f"{self.name} must be at least {self.minimum}, not {value}")
            return int(value)
        return value

    def spell(self, value: Any) -> list[str]:
        """The inverse of `parse`, quoted for a pipeline."""
        if self.type == "strings":
            return [quote(item) for item in value]
        return [str(value).lower() if self.type == "boolean" else quote(str(value))]


@functools.cache
def options_of(pass_type: type[Pass]) -> dict[str, Option]:
    types = typing.get_type_hints(pass_type)
    return {
        field.name: Option(
            field.name, _TYPE_NAMES[types[field.name]], field.default, **field.metadata
        )
        for field in dataclasses.fields(pass_type)
    }
