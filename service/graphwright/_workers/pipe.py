"""The socket between a worker and whoever started it."""

from __future__ import annotations

import os
import socket
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from graphwright._transport.parcels import Parcel, declared_sizes, file_names

MAX_GROWTH_BYTES = 512 << 20
"""Freed memory does not all go back to the system, so a worker that keeps this much is replaced."""


class OpQuery(NamedTuple):
    """A worker asks for the definition of an op that it does not know."""

    name: str


class CheckersQuery:
    """A worker is asked to send this back once its checkers have started."""


class Failure(NamedTuple):
    """An exception that a worker did not expect."""

    summary: str
    traceback: str


class Pipe:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._messages = Connection(os.dup(end.fileno()))

    def close(self) -> None:
        self._messages.close()
        self._socket.close()

    def poll(self, seconds: float) -> bool:
        return self._messages.poll(seconds)

    def send(self, value: Any) -> None:
        """Send any value. A parcel's files go as they are, since pickling would copy them."""
        is_parcel = isinstance(value, Parcel)
        self._messages.send((is_parcel, value.head if is_parcel else value))
        for content in value.contents() if is_parcel else ():
            self._socket.sendall(content)

    def receive(self) -> Any:
        is_parcel, value = self._messages.recv()
        if not is_parcel:
            return value
        sizes = iter(declared_sizes(value))
        models = [{name: self._read(next(sizes)) for name in names} for names in file_names(value)]
        return Parcel(value, models)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(self._socket.recv(size, socket.MSG_WAITALL))
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)
