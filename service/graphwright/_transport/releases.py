"""Telling when a client and a server are of releases that cannot work together.

Protocol buffers skip what they do not know, so each side has to look for it. A server refuses a
request that it does not wholly understand, and names its release in every answer to show that it
has looked. A client can do without a new field of a report, but not with a verdict it cannot read.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, MutableSequence
from importlib.metadata import version
from typing import Any

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1 import rewriter_pb2
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

RELEASE = version("graphwright")
RELEASE_KEY = "graphwright-release"
RELEASE_TRAILER = (RELEASE_KEY, RELEASE)


def mismatch(cause: str) -> InvalidInputError:
    return InvalidInputError(
        ErrorReason.RELEASE_MISMATCH,
        f"The client and the server are different releases of Graphwright, and cannot work "
        f"together: {cause}. Upgrade the older one, so that both have the same version.",
    )


def with_option_named(refusal: str) -> str:
    """An older server knows an option that it lacks by its number alone."""

    def named(found: re.Match[str]) -> str:
        message = rewriter_pb2.DESCRIPTOR.message_types_by_name.get(found[2])
        if not (field := message and message.fields_by_number.get(int(found[1]))):
            return found[0]
        return f"the option `{'check.' * (found[2] == 'CheckOptions')}{field.name}`"

    return re.sub(r"the field (\d+) of (\w+Options|Choice)", named, refusal)


def messages_in(message: Any) -> Iterator[Any]:
    """The message, and all that it holds at any depth."""
    yield message
    for field in _fields(message.DESCRIPTOR, "message_type"):
        value = getattr(message, field.name)
        if field.message_type.GetOptions().map_entry:
            value = value.values() if _fields(field.message_type, "message_type") else ()
        elif not isinstance(value, MutableSequence):
            value = [value] * message.HasField(field.name)
        for part in value:
            yield from messages_in(part)


def unknown_value(message: Any) -> str | None:
    """The first value of an enum, at any depth, that this release lacks."""
    for part in messages_in(message):
        for field in _fields(part.DESCRIPTOR, "enum_type"):
            value = getattr(part, field.name)
            for number in [value] if isinstance(value, int) else value:
                if number not in field.enum_type.values_by_number:
                    return f"the value {number} of {part.DESCRIPTOR.name}.{field.name}"
    return None


@functools.cache
def _fields(descriptor: Any, kind: str) -> list[Any]:
    return [field for field in descriptor.fields if getattr(field, kind)]
