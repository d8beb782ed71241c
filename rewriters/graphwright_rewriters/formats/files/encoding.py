"""A protocol buffer in a file: binary or text, gzipped or not."""

from __future__ import annotations

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from google.protobuf import text_format
from google.protobuf.message import DecodeError, EncodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats.files.weight_spans import lift_weights
from graphwright_rewriters.graph.weights import Piece, Weight, Weights, chunks_of, join
from graphwright_rewriters.support import limits
from graphwright_rewriters.support.buffers import Content

_GZIP_MAGIC = b"\x1f\x8b"
_UNPACK_CHUNK_BYTES = 1 << 20
# Every binary model has a field tag in this range, and text never does.
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_MAX_QUOTED_CHARACTERS = 300

_FORMS = {
    (False, False): Form.FORM_BINARY,
    (True, False): Form.FORM_TEXT,
    (False, True): Form.FORM_BINARY_GZIP,
    (True, True): Form.FORM_TEXT_GZIP,
}
_TEXT_FORMS = (Form.FORM_TEXT, Form.FORM_TEXT_GZIP)
_GZIP_FORMS = (Form.FORM_BINARY_GZIP, Form.FORM_TEXT_GZIP)


@dataclass(frozen=True)
class Source:
    """A file's content, unpacked, and the form that it came in."""

    name: str
    file: Weight
    form: Form.ValueType

    @classmethod
    def open(cls, name: str, content: Content) -> Self:
        zipped = bytes(content[: len(_GZIP_MAGIC)]) == _GZIP_MAGIC
        if zipped:
            content = _unpack(name, bytes(content))
        if not content:
            raise InvalidInputError(
                ErrorReason.EMPTY_MODEL, f"{name} is empty. Export or copy the model again."
            )
        file = Weight.of_file(content)
        return cls(name, file, _FORMS[not _CONTROL_BYTE.search(file.view()), zipped])

    @property
    def content(self) -> memoryview:
        return self.file.view()

    @property
    def is_text(self) -> bool:
        return self.form in _TEXT_FORMS

    def text(self) -> str:
        if len(self.content) > limits.MAX_TEXT_BYTES:
            raise LimitError(
                ErrorReason.LIMIT_EXCEEDED,
                f"{self.name} is over the limit of {limits.MAX_TEXT_BYTES:,} bytes for a text "
                "model. Save it in binary form.",
            )
        try:
            return str(self.content, "utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise self.malformed(f"line {line} is not UTF-8. Save the file as UTF-8.") from None

    def parse(self, message_type: Any) -> Any:
        """The content as a message of this type."""
        return self._parse(message_type, self.content)

    def parse_with_weights(self, message_type: Any) -> tuple[Any, Weights]:
        """A message that holds graphs, and the weights that are left in the file."""
        if self.is_text:
            return self.parse(message_type), Weights()
        content, weights = lift_weights(self.file, message_type)
        return self._parse(message_type, content), weights

    def _parse(self, message_type: Any, binary: bytes | memoryview) -> Any:
        kind = message_type.DESCRIPTOR.name
        try:
            if self.is_text:
                return text_format.Parse(
                    self.text(), message_type(), max_recursion_depth=limits.MAX_NESTING
                )
            return message_type.FromString(binary)
        except text_format.ParseError as error:
            raise self.malformed(f"not a valid text {kind}: {_describe(error)}") from None
        except DecodeError:
            raise self.malformed(
                "not a valid binary model. It is cut short, damaged, or another kind of file. "
                "Export or copy the model again."
            ) from None

    def malformed(self, problem: str) -> InvalidInputError:
        return InvalidInputError(ErrorReason.MALFORMED_MODEL, f"{self.name}: {problem}")


def is_misread(message: Any) -> bool:
    """Binary messages do not say what they are, so another kind may parse with fields misplaced."""
    unknown: Any = UnknownFieldSet(message)
    return any(field.field_number in message.DESCRIPTOR.fields_by_number for field in unknown)


def is_text_form(form: Form.ValueType) -> bool:
    return form in _TEXT_FORMS


def describe_form(form: Form.ValueType) -> str:
    encoding = "text" if form in _TEXT_FORMS else "binary"
    return f"gzipped {encoding}" if form in _GZIP_FORMS else encoding


def encode(message: Any, form: Form.ValueType, weights: Weights) -> Content:
    """A message as a file. The same message always gives the same bytes."""
    if form in _TEXT_FORMS:
        return pack([_to_text(weights.resolved(message))], form)
    return pack(_to_binary(message, weights), form)


def pack(pieces: Sequence[Piece], form: Form.ValueType) -> Content:
    if form in _GZIP_FORMS:
        return gzip.compress(b"".join(chunks_of(pieces)), compresslevel=6, mtime=0)
    return join(pieces)


def _to_binary(message: Any, weights: Weights) -> list[Piece]:
    with contextlib.suppress(EncodeError):
        pieces = weights.pieces(message)
        if sum(map(len, pieces)) <= limits.MAX_PROTO_BYTES:
            return pieces
    raise LimitError(
        ErrorReason.LIMIT_EXCEEDED, "The result is over the 2 GiB that one message can hold."
    )


def _to_text(message: Any) -> bytes:
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    if known != message:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            "The model has fields that this TensorFlow does not know, and text cannot hold them. "
            "Ask for binary output, with a name that ends in .pb.",
        )
    return text_format.MessageToString(message).encode()


def _unpack(name: str, content: bytes) -> bytes:
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(content)) as stream:
            while chunk := stream.read(_UNPACK_CHUNK_BYTES):
                unpacked.write(chunk)
                if unpacked.tell() > limits.MAX_PROTO_BYTES:
                    raise LimitError(
                        ErrorReason.LIMIT_EXCEEDED,
                        f"{name} unpacks to over the 2 GiB that one message can hold.",
                    )
    except (OSError, EOFError, zlib.error):
        raise InvalidInputError(
            ErrorReason.MALFORMED_MODEL,
            f"{name}: the gzip stream is cut short or damaged. Copy the file again.",
        ) from None
    return unpacked.getvalue()


def _describe(error: text_format.ParseError) -> str:
    # The parser quotes the whole line, which may be a whole tensor.
    detail = re.sub(r"^\d+(:\d+)? : ", "", str(error))
    if len(detail) > _MAX_QUOTED_CHARACTERS:
        half = _MAX_QUOTED_CHARACTERS // 2
        detail = f"{detail[:half]} ... {detail[-half:]}"
    return f"line {error.GetLine()}: {detail}" if error.GetLine() else detail
