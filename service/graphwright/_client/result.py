"""What a rewrite returns, made from the files of its response."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf.message import Message

from graphwright._files.forms import CONVERTED_SUFFIXES
from graphwright._transport.wire import Files
from graphwright_protos.v1.report_pb2 import Report
from graphwright_rewriters.support import buffers

# An unread model holds a descriptor, and a caller may keep thousands of smaller results.
_UNREAD_BYTES = 32 << 20


class _Unread(NamedTuple):
    read: Callable[[], Any]


@dataclass(frozen=True)
class Result:
    """What a rewrite returns."""

    model: Any = field(repr=False)
    """The rewritten model: a message for a message, a dict for a folder of files, or else bytes."""
    report: Report
    """What changed, what each pass did, and the verdict."""

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattribute__(self, name):
            if name in ("model", "__dict__", "__reduce_ex__"):
                fields = super().__getattribute__("__dict__")
                if isinstance(model := fields.get("model"), _Unread):
                    fields["model"] = model.read()
            return super().__getattribute__(name)


def result_of(
    files: Files, report: Report, message_type: type[Message] | None, *, is_written: bool
) -> Result:
    """A large model that has been written is not built until it is asked for."""
    if not is_written or sum(map(len, files.values())) < _UNREAD_BYTES:
        return Result(_model(files, message_type), report)
    with buffers.Spool() as spool:  # The caller may go on to change the files that it came from.
        detached = {name: spool.detach(content) for name, content in files.items()}
    return Result(_Unread(functools.partial(_model, detached, message_type)), report)


def _model(files: Files, message_type: type[Message] | None) -> Any:
    if len(files) > 1 or next(iter(files)).startswith("saved_model."):
        return {name: bytes(content) for name, content in files.items()}
    [(name, content)] = files.items()
    if message_type and not name.endswith(CONVERTED_SUFFIXES):
        serialized: Any = content if isinstance(content, bytes) else buffers.safe_view(content)
        return message_type.FromString(serialized)
    return bytes(content)
