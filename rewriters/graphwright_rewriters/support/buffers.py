"""The contents of large files, which processes share by descriptor instead of copying.

A file's contents are a `Content`: plain `bytes`, or a `Buffer`. Both have `len`, slices and
`bytes()`, and the functions here take either.
"""

from __future__ import annotations

import fcntl
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

LARGE_BYTES = 1 << 20
"""Less than this is quicker to copy than to share."""

_CHUNK_BYTES = 1 << 20


class Origin(NamedTuple):
    """A file on the caller's disk, as it was when it was opened."""

    path: str
    size: int
    modified_ns: int


class SharedFile:
    """A descriptor that cannot write. It is closed with the last buffer that uses it."""

    def __init__(self, descriptor: int, origin: Origin | None = None) -> None:
        self.descriptor = descriptor
        self.origin = origin
        """None for a spool, which is memory, and which nobody can change."""
        weakref.finalize(self, os.close, descriptor).atexit = False

    @functools.cached_property
    def mapping(self) -> mmap.mmap:
        self.check_unchanged()
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    def read(self, offset: int, size: int) -> bytes:
        try:
            content = os.pread(self.descriptor, size, offset)
        except OSError as error:
            raise self._unreadable(str(error.strerror)) from None
        self.check_unchanged()
        if len(content) < size:
            raise self._unreadable("it is shorter than its stated size")
        return content

    def check_unchanged(self) -> None:
        if self.origin:
            status = os.fstat(self.descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.origin.size, self.origin.modified_ns):
                raise self._unreadable("it changed while it was in use. Try again once it is whole")

    def _unreadable(self, problem: str) -> InvalidInputError:
        name = self.origin.path if self.origin else "a model's file"
        return InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot read {name}: {problem}.")


class Span(NamedTuple):
    file: SharedFile
    offset: int
    size: int


class Buffer:
    """Read-only bytes that lie in files. `Buffer([a, b])` joins contents, and copies none."""

    def __init__(self, parts: Iterable[Content | Span]) -> None:
        nested = (part.parts if isinstance(part, Buffer) else [part] for part in parts)
        self.parts: tuple[bytes | Span, ...] = tuple(p for ps in nested for p in ps if _size(p))
        self._length = sum(map(_size, self.parts))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, where: slice) -> Buffer:
        start, stop, step = where.indices(self._length)
        assert step == 1
        parts: list[bytes | Span] = []
        for part in self.parts:
            first, last = max(start, 0), min(stop, _size(part))
            if first < last and isinstance(part, Span):
                parts.append(Span(part.file, part.offset + first, last - first))
            elif first < last and isinstance(part, bytes):
                parts.append(part[first:last])
            start, stop = start - _size(part), stop - _size(part)
        return Buffer(parts)

    def __bytes__(self) -> bytes:
        return b"".join(chunks(self, 1 << 30))  # One read gives at most 2 GiB.

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a channel between processes can pass a descriptor. Any other pickle has a copy."""
        return Buffer, ([bytes(self)],)


Content = bytes | Buffer


def open_file(path: Path) -> Content:
    """A large file is opened and not read. It must then stay as it is while it is in use."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < LARGE_BYTES:  # So is a pipe or a device.
            return file.read()
        origin = Origin(str(path), status.st_size, status.st_mtime_ns)
        return Buffer([Span(SharedFile(os.dup(file.fileno()), origin), 0, status.st_size)])


def spool(pieces: Iterable[bytes | memoryview]) -> Buffer:
    """Write the pieces once, to shared memory. It takes no room in /tmp or /dev/shm."""
    can_seal = hasattr(os, "memfd_create")  # A client need not be on Linux.
    if can_seal:
        file = SharedFile(os.memfd_create("graphwright", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
    else:
        with tempfile.TemporaryFile() as unnamed:
            file = SharedFile(os.dup(unnamed.fileno()))
    with os.fdopen(file.descriptor, "wb", closefd=False) as writer:
        size = sum(map(writer.write, pieces))
    if can_seal:
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
        fcntl.fcntl(file.descriptor, fcntl.F_ADD_SEALS, seals)
    return Buffer([Span(file, 0, size)])


def chunks(content: Content, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """Copies of at most `size` bytes. This is safe in any process, and leaves nothing resident."""
    for part in _parts(content):
        for start in range(0, _size(part), size):
            if isinstance(part, bytes):
                yield part[start : start + size]
            else:
                yield part.file.read(part.offset + start, min(size, part.size - start))


def view(content: Content) -> memoryview:
    """The bytes, mapped and not copied, unless they are a join of several parts.

    Touching a mapped file that has been cut short is fatal, so this is for processes that can be
    lost. Whoever started one finds out why with `check_unchanged`.
    """
    match _parts(content):
        case [Span(file, offset, size)]:
            return memoryview(file.mapping)[offset : offset + size]
    return memoryview(bytes(content))


def drop_pages(content: Content) -> None:
    """Take mapped pages out of this process's memory. Views stay valid, and bring them back."""
    for file, offset, size in spans(content):
        start = offset - offset % mmap.PAGESIZE
        file.mapping.madvise(mmap.MADV_DONTNEED, start, offset + size - start)


def check_unchanged(contents: Iterable[Content]) -> None:
    """Refuse contents whose file has been written to since it was opened."""
    for file in {span.file: None for content in contents for span in spans(content)}:
        file.check_unchanged()


def spans(content: Content) -> list[Span]:
    return [part for part in _parts(content) if isinstance(part, Span)]


def _parts(content: Content) -> tuple[bytes | Span, ...]:
    return content.parts if isinstance(content, Buffer) else (content,)


def _size(part: bytes | Span) -> int:
    return part.size if isinstance(part, Span) else len(part)
