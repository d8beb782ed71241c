"""One value in shared memory, by which a process says where it is without waking anybody."""

from __future__ import annotations

import os
import pickle
import struct
import zlib
from typing import Any

# How many values there have been, and the size and checksum of the last.
_HEADER = struct.Struct("QQI")


class Marker:
    """It outlives its writer, so it tells what a process was doing when it crashed."""

    def __init__(self, descriptor: int | None = None) -> None:
        descriptor = os.memfd_create("marker") if descriptor is None else descriptor
        self.file = os.fdopen(descriptor, "r+b", buffering=0)
        self._count = 0
        self._header, self._value = b"", None

    def set(self, value: Any) -> None:
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self._count += 1
        header = _HEADER.pack(self._count, len(content), zlib.crc32(content))
        os.pwritev(self.file.fileno(), [header, content], 0)

    def get(self) -> Any:
        """The same object until the value is set again, and None while it is half written."""
        header = os.pread(self.file.fileno(), _HEADER.size, 0)
        if header != self._header:
            _, size, checksum = _HEADER.unpack(header)
            content = os.pread(self.file.fileno(), size, _HEADER.size)
            if not content or zlib.crc32(content) != checksum:
                return None
            self._header, self._value = header, pickle.loads(content)
        return self._value
