"""TFRecord files, read and written in memory, with no TensorFlow."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

import google_crc32c

# A record is its length, that length's checksum, its content, and that content's checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
HEADER_BYTES = _LENGTH.size + _CHECKSUM.size


class DamagedRecordError(Exception):
    """The message is the number of the record."""


def has_header(content: bytes) -> bool:
    return content[_LENGTH.size : HEADER_BYTES] == _checksum(content[: _LENGTH.size])


def read(content: bytes) -> Iterator[bytes]:
    at = number = 0
    while at < len(content):
        number, start = number + 1, at + HEADER_BYTES
        end = start + _LENGTH.unpack_from(content, at)[0] if has_header(content[at:start]) else at
        record, at = content[start:end], end + _CHECKSUM.size
        if end < start or content[end:at] != _checksum(record):
            raise DamagedRecordError(number)
        yield record


def write(records: Iterable[bytes]) -> bytes:
    parts = (part for record in records for part in (_LENGTH.pack(len(record)), record))
    return b"".join(part + _checksum(part) for part in parts)


def _checksum(content: bytes) -> bytes:
    """CRC-32C, masked as TensorFlow does it."""
    crc = google_crc32c.value(content)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
