"""The contents of large files, which processes share by descriptor instead of copying.

A file's contents are a `Content`: plain `bytes`, or a `Buffer`. Both have `len`, slices and
`bytes()`, and the functions here take either.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.disk_space import temporary_space

LARGE_BYTES = 1 << 20
"""Less than this is quicker to copy than to share."""

_CHUNK_BYTES = 1 << 20
_WRITE_BYTES = 64 << 10
_HAS_MEMFD = hasattr(os, "memfd_create")  # A client need not be on Linux.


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
        with self._reading():
            content = os.pread(self.descriptor, size, offset)
            if len(content) < size:
                raise EOFError
        return content

    def read_into(self, offset: int, target: memoryview) -> None:
        with self._reading():
            while target:
                if not (count := os.preadv(self.descriptor, [target], offset)):
                    raise EOFError
                offset, target = offset + count, target[count:]

    def check_unchanged(self) -> None:
        if self.origin:
            status = os.fstat(self.descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.origin.size, self.origin.modified_ns):
                raise self._unreadable("it changed while it was in use. Try again once it is whole")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unreadable(str(error.strerror)) from None
        except EOFError:
            raise self._unreadable("it is shorter than its stated size") from None
        finally:
            self.check_unchanged()

    def _unreadable(self, problem: str) -> InvalidInputError:
        name = self.origin.path if self.origin else "a model's file"
        return InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot read {name}: {problem}.")


class Span(NamedTuple):
    file: SharedFile
    offset: int
    size: int


_Part = bytes | memoryview | Span


class Buffer:
    """Read-only bytes that lie in files or pages. `Buffer([a, b])` joins, and copies nothing."""

    def __init__(self, parts: Iterable[Content | _Part]) -> None:
        nested = (part.parts if isinstance(part, Buffer) else [part] for part in parts)
        self.parts: tuple[_Part, ...] = tuple(p for ps in nested for p in ps if _size(p))
        self._length = sum(map(_size, self.parts))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, where: slice) -> Buffer:
        start, stop, step = where.indices(self._length)
        assert step == 1
        parts: list[_Part] = []
        for part in self.parts:
            first, last = max(start, 0), min(stop, _size(part))
            if first < last and isinstance(part, Span):
                parts.append(Span(part.file, part.offset + first, last - first))
            elif first < last and not isinstance(part, Span):
                parts.append(part[first:last])
            start, stop = start - _size(part), stop - _size(part)
        return Buffer(parts)

    def __bytes__(self) -> bytes:
        if not self._length:
            return b""
        file = io.BytesIO()  # The one way to fill a `bytes` in place.
        file.seek(self._length - 1)
        file.write(b"\0")
        _copy(self, file.getbuffer())
        return file.getvalue()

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


class Spool:
    """Shared memory that any number of contents are written to, once, and one descriptor.

    It takes no room in /tmp or /dev/shm. Its contents are whole once the `with` block has ended.
    """

    def __init__(self) -> None:
        self._file: SharedFile | None = None
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file and _HAS_MEMFD:
            seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
            fcntl.fcntl(self._file.descriptor, fcntl.F_ADD_SEALS, seals)

    def add(self, pieces: Iterable[bytes]) -> Content:
        """The pieces as one content, which stays plain `bytes` if it is small."""
        return _joined_or(self.write, pieces)

    def write(self, pieces: Iterable[bytes | memoryview]) -> Buffer:
        start = self._size
        self._file = self._file or _new_shared_memory()
        descriptor = self._file.descriptor
        with temporary_space(), os.fdopen(descriptor, "wb", _WRITE_BYTES, closefd=False) as writer:
            self._size += sum(map(writer.write, pieces))
        return Buffer([Span(self._file, start, self._size - start)])

    def share(self, content: Content) -> Content:
        """The same content, with no large part in this process's own memory."""
        return self._moving(content, _is_private)

    def detach(self, content: Content) -> Content:
        """The same content, with no part in a file that someone could change."""
        return self._moving(content, lambda p: isinstance(p, Span) and p.file.origin is not None)

    def _moving(self, content: Content, must_move: Callable[[_Part], bool]) -> Content:
        if not any(map(must_move, _parts(content))):
            return content
        return Buffer(
            self.write(chunks(Buffer([part]))) if must_move(part) else part
            for part in _parts(content)
        )


def spool(pieces: Iterable[bytes | memoryview]) -> Buffer:
    """One content, in a `Spool` of its own."""
    with Spool() as own:
        return own.write(pieces)


def in_private_pages(pieces: Iterable[bytes], block_bytes: int = 32 << 20) -> Content:
    """As `Spool.add`, in a quarter of the time, for a content that no other process will read.

    A spool cannot have huge pages. The content has one part for each `block_bytes`.
    """

    def fill(pieces: Iterable[bytes]) -> Buffer:
        blocks = [_huge_pages(block_bytes)]
        for piece in (memoryview(piece) for piece in pieces):
            while len(piece) > (room := block_bytes - blocks[-1].tell()):
                blocks[-1].write(piece[:room])
                blocks.append(_huge_pages(block_bytes))
                piece = piece[room:]
            blocks[-1].write(piece)
        return Buffer(memoryview(block)[: block.tell()].toreadonly() for block in blocks)

    try:
        return _joined_or(fill, pieces)
    except OSError as error:
        raise _no_room(error) from None


def _joined_or(keep: Callable[[Iterable[bytes]], Buffer], pieces: Iterable[bytes]) -> Content:
    rest, first, size = iter(pieces), [], 0
    for piece in rest:
        first.append(piece)
        if (size := size + len(piece)) >= LARGE_BYTES:
            return keep(itertools.chain(first, rest))
    return b"".join(first)


def _huge_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _new_shared_memory() -> SharedFile:
    try:
        if _HAS_MEMFD:
            return SharedFile(os.memfd_create("graphwright", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
        with tempfile.TemporaryFile() as unnamed:
            return SharedFile(os.dup(unnamed.fileno()))
    except OSError as error:
        raise _no_room(error) from None


def _no_room(error: OSError) -> LimitError:
    message = f"Cannot make room for a model's files: {error.strerror}."
    return LimitError(ErrorReason.LIMIT_EXCEEDED, message)


def chunks(content: Content, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """Copies of `size` bytes, but for the last. This is safe in any process, and maps nothing."""
    pieces: list[bytes | memoryview] = []
    room = size
    for part in _parts(content):
        start = 0
        while count := min(room, _size(part) - start):
            if isinstance(part, Span):
                pieces.append(part.file.read(part.offset + start, count))
            else:
                pieces.append(part[start : start + count])
            start, room = start + count, room - count
            if not room:
                yield b"".join(pieces)
                pieces, room = [], size
    if pieces:
        yield b"".join(pieces)


def view(content: Content) -> memoryview:
    """The bytes, mapped and not copied, unless they are a join of several parts.

    Touching a mapped file that has been cut short is fatal, so this is for processes that can be
    lost. Whoever started one finds out why with `check_unchanged`.
    """
    match _parts(content):
        case [Span(file, offset, size)]:
            return memoryview(file.mapping)[offset : offset + size]
    return safe_view(content)


def safe_view(content: Content) -> memoryview:
    """For any process: only a spool is mapped. A copy is much quicker to make than `bytes`."""
    match _parts(content):
        case [Span(file, offset, size)] if file.origin is None:
            return memoryview(file.mapping)[offset : offset + size]
        case [bytes() | memoryview() as whole]:
            return memoryview(whole)
    if isinstance(content, bytes) or len(content) < LARGE_BYTES:
        return memoryview(bytes(content))
    pages = _huge_pages(len(content))
    _copy(content, memoryview(pages))
    return memoryview(pages).toreadonly()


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


def _copy(content: Buffer, target: memoryview) -> None:
    for part in content.parts:
        if isinstance(part, Span):
            part.file.read_into(part.offset, target[: part.size])
        else:
            target[: len(part)] = part
        target = target[_size(part) :]


def _parts(content: Content) -> tuple[_Part, ...]:
    return content.parts if isinstance(content, Buffer) else (content,)


def _is_private(part: _Part) -> bool:
    return isinstance(part, memoryview) or (isinstance(part, bytes) and len(part) >= LARGE_BYTES)


def _size(part: _Part) -> int:
    return part.size if isinstance(part, Span) else len(part)
