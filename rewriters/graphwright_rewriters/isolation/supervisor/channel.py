"""Pickled messages over a Unix socket. Buffers and sockets in them go by descriptor."""

from __future__ import annotations

import array
import contextlib
import copyreg
import os
import pickle
import select
import socket
from collections.abc import Callable
from typing import Any

from graphwright_rewriters.support.buffers import Buffer, SharedFile

# The kernel passes at most this many descriptors at once.
_BATCH = 253
_RIGHTS_BYTES = socket.CMSG_SPACE(4 * _BATCH)
# A message that fits is sent without waiting for its reader.
_SOCKET_BYTES = 1 << 20
# It is pickled out of band, so `pickle.load` puts the next of its `buffers` in its place.
_DESCRIPTOR = pickle.PickleBuffer(bytearray())


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self._socket = end

    @classmethod
    def pair(cls) -> tuple[Channel, socket.socket]:
        """A new channel, and the end to give away."""
        ours, theirs = socket.socketpair()
        return cls(ours), theirs

    def close(self) -> None:
        self._socket.close()

    def hang_up(self) -> None:
        """The other end finds the channel ended, and can still send."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def poll(self, seconds: float) -> bool:
        """Whether a message, or the channel's end, has come within this time."""
        return bool(events(self._socket, seconds))

    def has_ended(self) -> bool:
        return bool(events(self._socket, 0) & select.POLLHUP)

    def send(self, message: Any) -> None:
        packed = _Packed(message)
        # Each batch of descriptors rides on its count, and one that is not full is the last.
        *full, last = range(0, len(packed.descriptors) + 1, _BATCH)
        for start in full:
            self._send(bytes([_BATCH]), packed.descriptors[start : start + _BATCH])
        rest = packed.descriptors[last:]
        self._send(bytes([len(rest)]) + packed.pieces[0], rest)
        for piece in packed.pieces[1:]:
            self._socket.sendall(piece, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """The next message, or an `EOFError` if the other end has gone."""
        descriptors = array.array("i")
        expected, count = 0, _BATCH
        while count == _BATCH:
            header, extras, _, _ = self._socket.recvmsg(1, _RIGHTS_BYTES, socket.MSG_CMSG_CLOEXEC)
            if not header:
                raise EOFError
            expected += (count := header[0])
            descriptors.frombytes(b"".join(rights for _, _, rights in extras))
        if len(descriptors) < expected:
            for descriptor in descriptors:
                os.close(descriptor)
            raise OSError("Too many open files")
        return pickle.load(_Reader(self._socket), buffers=descriptors)

    def _send(self, data: bytes, descriptors: list[int]) -> None:
        rights = array.array("i", descriptors)
        extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if descriptors else []
        sent = self._socket.sendmsg([data], extra, socket.MSG_NOSIGNAL)
        if sent < len(data):
            self._socket.sendall(data[sent:], socket.MSG_NOSIGNAL)


def events(end: socket.socket, seconds: float) -> int:
    """What `poll` says of reading from a socket. Unlike `select`, it takes any descriptor."""
    poller = select.poll()
    poller.register(end, select.POLLIN)
    return sum(found for _, found in poller.poll(1000 * max(seconds, 0)))


class _Packed:
    """A pickle in pieces, in which large `bytes` are the objects themselves and not copies."""

    def __init__(self, message: Any) -> None:
        self.pieces: list[Any] = []
        self.descriptors: list[int] = []
        self.write = self.pieces.append
        pickler = pickle.Pickler(self, 5, buffer_callback=lambda data: data is not _DESCRIPTOR)
        reducers: dict[type, Callable[[Any], Any]] = {
            Buffer: lambda buffer: (Buffer, (buffer.parts,)),
            SharedFile: lambda file: (SharedFile, (self._passed(file.descriptor), file.origin)),
            socket.socket: lambda end: (socket.socket, (-1, -1, -1, self._passed(end.fileno()))),
        }
        pickler.dispatch_table = copyreg.dispatch_table | reducers
        pickler.dump(message)

    def _passed(self, descriptor: int) -> pickle.PickleBuffer:
        self.descriptors.append(descriptor)
        return _DESCRIPTOR


class _Reader:
    """It never reads ahead, which would lose the next message's descriptors."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    def readinto(self, target: Any) -> int:
        rest = memoryview(target)
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return len(target)

    def read(self, size: int) -> bytes:
        self.readinto(content := bytearray(size))
        return bytes(content)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("A binary pickle has no lines.")
