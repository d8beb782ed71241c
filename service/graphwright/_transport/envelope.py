"""Requests and responses with their files taken out, and those files as checksummed chunks."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Chunk, ErrorReason, Model
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content
from graphwright_rewriters.support.limits import MAX_PROTO_BYTES

# TensorFlow can read a checkpoint in place only if it is the whole of a file.
_OWN_SPOOL_BYTES = 64 << 20
# Each message wakes several threads at both ends. By default, a client refuses one of 4 MiB.
_CHUNK_BYTES = 2 << 20


class Envelope(NamedTuple):
    """A message whose files have only names and sizes, and what is in them. Nothing is copied."""

    head: Any
    models: list[dict[str, Content]]
    """One for each `Model` field of the head, in order."""

    @classmethod
    def of(cls, head: Any, *models: Any) -> Envelope:
        for listing, files in zip(_model_fields(head), models, strict=True):
            for name, content in files.items():
                listing.files.add(name=name, size=len(content))
        return cls(head, [dict(files) for files in models])

    @classmethod
    def from_message(cls, message: Any) -> Envelope:
        models = []
        for listing in _model_fields(message):
            models.append(_by_name((file.name, file.content) for file in listing.files))
            listing.Clear()
        # A cleared message still holds on to its memory.
        return cls.of(type(message).FromString(message.SerializeToString()), *models)

    @classmethod
    def from_chunks(cls, head: Any, chunks: Iterator[Chunk], *, for_worker: bool) -> Envelope:
        listings = (listing.files for listing in _model_fields(head))
        with buffers.Spool() as spool:

            def received(file: Any) -> tuple[str, Content]:
                pieces = _checked(file, chunks)
                if not for_worker:
                    block_bytes = min(file.size, MAX_PROTO_BYTES)
                    return file.name, buffers.in_private_pages(pieces, block_bytes)
                keep = buffers.spool if file.size >= _OWN_SPOOL_BYTES else spool.add
                return file.name, keep(pieces)

            models = [_by_name(map(received, files)) for files in listings]
        return cls(head, models)

    @property
    def rpc(self) -> str:
        """The one that takes this request."""
        return str(self.head.DESCRIPTOR.name).removesuffix("Request")

    @property
    def size(self) -> int:
        return sum(declared_sizes(self.head))

    def contents(self) -> list[Content]:
        return [content for files in self.models for content in files.values()]

    def spooled(self) -> Envelope:
        """The same, with its large files where another process can read them."""
        with buffers.Spool() as spool:
            models = [{n: spool.share(c) for n, c in files.items()} for files in self.models]
        return Envelope(self.head, models)

    def to_message(self) -> Any:
        message = type(self.head).FromString(self.head.SerializeToString())
        for listing, files in zip(_model_fields(message), self.models, strict=True):
            for file, content in zip(listing.files, files.values(), strict=True):
                file.content, file.size = bytes(content), 0
        return message

    def chunks(self) -> Iterator[Any]:
        """The fields of each `Chunk`. A message would be copied into the one that holds it."""
        for content in self.contents():
            for data in buffers.chunks(content, _CHUNK_BYTES):
                yield {"data": data, "crc32": zlib.crc32(data)}


def declared_sizes(head: Any) -> list[int]:
    return [file.size for listing in _model_fields(head) for file in listing.files]


def _model_fields(message: Any) -> list[Model]:
    fields = message.DESCRIPTOR.fields
    return [getattr(message, f.name) for f in fields if f.message_type is Model.DESCRIPTOR]


def _by_name(files: Iterable[tuple[str, Content]]) -> dict[str, Content]:
    found: dict[str, Content] = {}
    for name, content in files:
        if (name := name or "the model") in found:
            raise InvalidInputError(ErrorReason.DUPLICATE_NAME, f"Two files are named {name!r}.")
        found[name] = content
    return found


def _checked(file: Any, chunks: Iterator[Chunk]) -> Iterator[bytes]:
    """No room is set aside for a file, since its size is only the sender's word."""
    size = 0
    while size < file.size:
        chunk = next(chunks, Chunk())
        data = chunk.data
        if not data or zlib.crc32(data) != chunk.crc32 or size + len(data) > file.size:
            raise InvalidInputError(
                ErrorReason.DAMAGED_TRANSFER,
                f"{file.name!r} was cut short or damaged on the way, after {size:,} of "
                f"{file.size:,} bytes. Send it again.",
            )
        size += len(data)
        yield data
