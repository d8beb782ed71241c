"""Large tensors, kept outside the messages that describe them.

A `Const` with such a value has a handle in the place of its `tensor_content`. The handle is random
and never leaves Graphwright's processes, so no file can name a weight. It is copied with its node,
and is of no tensor's size, so TensorFlow would refuse one that it was shown by mistake.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphwright_rewriters.graph.protowire import replace_payloads
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Buffer, Content

Array = NDArray[Any]

MIN_WEIGHT_BYTES = 48 << 10
"""Less than this is quicker to copy than to keep track of."""

_MARK = b"\xffgraphwright weight"
_RANDOM_BYTES = 16
_HANDLE_BYTES = len(_MARK) + _RANDOM_BYTES
_CHUNK_BYTES = 8 << 20
_GLANCE_BYTES = 64


@dataclass(frozen=True, eq=False)
class Weight:
    """Read-only bytes: a stretch of a file, or of an array that a pass made."""

    source: Content | Array
    start: int
    size: int

    @classmethod
    def of_file(cls, content: Content) -> Weight:
        is_one_span = [span.size for span in buffers.spans(content)] == [len(content)]
        return cls(content if is_one_span else bytes(content), 0, len(content))

    @classmethod
    def of_array(cls, value: Array) -> Weight:
        """The bytes of an array of numbers. They are copied only if they are not in order."""
        flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        owner: Any = flat
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, Weight):
            return owner.part(flat.ctypes.data - np.asarray(owner).ctypes.data, flat.size)
        return cls(flat, 0, flat.size)

    def __len__(self) -> int:
        return self.size

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """An array that is made through this leads back here, and so to its file."""
        return dict(np.frombuffer(self.view(), np.uint8).__array_interface__)

    def part(self, start: int, size: int) -> Weight:
        return Weight(self.source, self.start + start, size)

    def view(self) -> memoryview:
        source = self.source
        whole = source.data if isinstance(source, np.ndarray) else buffers.view(source)
        return whole[self.start : self.start + self.size].toreadonly()

    def array(self, dtype: Any, shape: Iterable[int]) -> Array:
        """A read-only view. Raises `ValueError` if the bytes do not fill the shape."""
        value: Array = np.asarray(self).view(dtype)
        return value.reshape(tuple(shape))

    def chunks(self) -> Iterator[memoryview]:
        """The bytes in turn. No more than one chunk of a file stays in memory."""
        for start in range(0, self.size, _CHUNK_BYTES):
            chunk = self.part(start, min(_CHUNK_BYTES, self.size - start))
            yield chunk.view()
            chunk.release()

    def release(self) -> None:
        """Take a file's pages out of this process's memory. Reading them brings them back."""
        if isinstance(self.source, Buffer):
            buffers.drop_pages(self.source[self.start : self.start + self.size])

    def glance(self) -> Hashable:
        """What equal weights share, and most others do not."""
        view, middle = self.view(), self.size // 2
        return self.size, bytes(view[:_GLANCE_BYTES]), bytes(view[middle : middle + _GLANCE_BYTES])

    def equals(self, other: Weight) -> bool:
        if self.source is other.source and (self.start, self.size) == (other.start, other.size):
            return True
        pairs = zip(self.chunks(), other.chunks(), strict=True)
        return self.glance() == other.glance() and all(itertools.starmap(np.array_equal, pairs))


Piece = bytes | Weight


class Weights:
    """The weights that a graph's handles stand for.

    Equal handles have equal bytes, in any store. Equal bytes that are added to one get one handle.
    """

    def __init__(self, by_handle: dict[bytes, Weight] | None = None) -> None:
        self._by_handle = by_handle or {}
        self._handles: dict[Hashable, bytes] = {}

    def __len__(self) -> int:
        return len(self._by_handle)

    def __or__(self, other: Weights) -> Weights:
        """A store that resolves the handles of both."""
        return Weights(self._by_handle | other._by_handle)

    def __reduce__(self) -> tuple[Any, ...]:
        """What passes have made moves to shared memory, so that all crosses by descriptor."""
        made = {h: w for h, w in self._by_handle.items() if isinstance(w.source, np.ndarray)}
        shared, start = Weight.of_file(join(list(made.values()))), 0
        for handle, weight in made.items():
            self._by_handle[handle] = shared.part(start, weight.size)
            start += weight.size
        return Weights, (self._by_handle,)

    def copy(self) -> Weights:
        """A store that shares these weights. Those that are added to it are freed with it."""
        copy = Weights(dict(self._by_handle))
        copy._handles = dict(self._handles)
        return copy

    def add(self, weight: Weight) -> bytes:
        """The handle for these bytes."""
        new = _MARK + os.urandom(_RANDOM_BYTES)
        handle = self._handles.setdefault(weight.glance(), new)
        if handle is not new and not self._by_handle[handle].equals(weight):
            handle = self._handles.setdefault(digest([weight]), new)
        self._by_handle.setdefault(handle, weight)
        return handle

    def get(self, content: bytes) -> Weight | None:
        """The weight, if this `tensor_content` is a handle."""
        return self._by_handle.get(content) if len(content) == _HANDLE_BYTES else None

    def pieces(self, message: Any) -> list[Piece]:
        """The deterministic bytes that the message would have with its weights in it."""
        content: bytes = message.SerializeToString(deterministic=True)
        found = {}
        start = content.find(_MARK) if self._by_handle else -1
        while start >= 0:
            if (weight := self.get(content[start : start + _HANDLE_BYTES])) is not None:
                found[start] = weight
            start = content.find(_MARK, start + 1)
        return replace_payloads(content, found)

    def byte_size(self, message: Any) -> int:
        return sum(map(len, self.pieces(message)))

    def serialized(self, message: Any) -> bytes:
        pieces = self.pieces(message)
        return b"".join(piece.view() if isinstance(piece, Weight) else piece for piece in pieces)

    def resolved(self, message: Any) -> Any:
        """The message with its weights in it. It is a copy, unless the store is empty."""
        return type(message).FromString(self.serialized(message)) if self._by_handle else message


def chunks_of(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        yield from piece.chunks() if isinstance(piece, Weight) else [piece]


def digest(pieces: Iterable[Piece]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks_of(pieces):
        hasher.update(chunk)
    return hasher.hexdigest()


def join(pieces: Sequence[Piece]) -> Content:
    """The pieces as one file. Weights are written once, to memory that processes can share."""
    if sum(len(piece) for piece in pieces if isinstance(piece, Weight)) >= buffers.LARGE_BYTES:
        return buffers.spool(chunks_of(pieces))
    return b"".join(chunks_of(pieces))
