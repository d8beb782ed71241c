"""Protobuf's wire format, as far as it takes to move a field's bytes out of a message and back."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sized
from typing import TypeVar

_Payload = TypeVar("_Payload", bound=Sized)

_VARINT, _FIXED_64, _DELIMITED, _START_GROUP, _END_GROUP, _FIXED_32 = range(6)
_FIXED_BYTES = {_FIXED_64: 8, _FIXED_32: 4}
_MAX_VARINT_BITS = 70

Field = tuple[int, int, int, int]
"""A field's number, and where its length begins, its payload begins and its payload ends."""


class DamagedError(Exception):
    """The bytes are not a message."""


def fields(content: bytes | memoryview, at: int, end: int) -> Iterator[Field]:
    """The fields of the message in this range. Number 0 stands for any that has no length.

    So it does for all that is in a group, whose numbers are those of another message.
    """
    groups = 0
    while at < end:
        # Nearly every tag is one byte, and a call for each would double the time.
        tag, head = (content[at], at + 1) if content[at] < 0x80 else read_varint(content, at, end)
        kind, start = tag & 7, head
        if kind == _DELIMITED:
            size, start = read_varint(content, head, end)
            at = start + size
        elif kind == _VARINT:
            _, at = read_varint(content, head, end)
        elif kind in _FIXED_BYTES:
            at = head + _FIXED_BYTES[kind]
        elif kind in (_START_GROUP, _END_GROUP):
            at, groups = head, groups + (1 if kind == _START_GROUP else -1)
        else:
            raise DamagedError
        if at > end:
            raise DamagedError
        yield tag >> 3 if kind == _DELIMITED and not groups else 0, head, start, at


def replace_payloads(content: bytes, payloads: Mapping[int, _Payload]) -> list[bytes | _Payload]:
    """A message with other bytes in the fields whose payloads begin at these rising offsets."""
    return _rebuild(content, payloads, list(payloads), 0, len(content)) if payloads else [content]


def _rebuild(
    content: bytes, payloads: Mapping[int, _Payload], offsets: list[int], at: int, end: int
) -> list[bytes | _Payload]:
    """This recurses only as deep as a weight lies in a SavedModel."""
    pieces: list[bytes | _Payload] = []
    wanted = offsets[bisect.bisect_left(offsets, at)]
    for _, head, start, stop in fields(content, at, end):
        if wanted >= stop:
            continue
        inner: list[bytes | _Payload] = (
            [payloads[start]]
            if wanted == start
            else _rebuild(content, payloads, offsets, start, stop)
        )
        pieces += [content[at:head] + varint(sum(map(len, inner))), *inner]
        at, following = stop, bisect.bisect_left(offsets, stop)
        if following == len(offsets) or (wanted := offsets[following]) >= end:
            break
    return [*pieces, content[at:end]]


def varint(number: int) -> bytes:
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)


def read_varint(content: bytes | memoryview, at: int, end: int) -> tuple[int, int]:
    """The number at this offset, and the offset after it."""
    number = shift = 0
    while at < end and shift < _MAX_VARINT_BITS:
        byte = content[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
        shift += 7
    raise DamagedError
