"""How models and errors cross the wire. The server and the client both use this."""

from __future__ import annotations

from collections.abc import Mapping

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from graphwright_protos.errors import (
    GraphwrightError,
    InternalError,
    InvalidInputError,
    LimitError,
    NotVerifiedError,
    UnavailableError,
)
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, File, Model

Files = Mapping[str, bytes]

# gRPC's default of 4 MB is less than most models. -1 leaves only protobuf's own 2 GiB.
MESSAGE_SIZE_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
)

_DOMAIN = "graphwright"
# A status travels in trailers, which peers drop past 8 KiB, and its message is in them twice.
_MAX_MESSAGE_BYTES = 1_800

_CODES: dict[type[GraphwrightError], grpc.StatusCode] = {
    InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NotVerifiedError: grpc.StatusCode.FAILED_PRECONDITION,
    InternalError: grpc.StatusCode.INTERNAL,
}


def to_model(files: Files) -> Model:
    return Model(files=[File(name=name, content=content) for name, content in files.items()])


def from_model(model: Model) -> Files:
    files = {file.name or "the model": file.content for file in model.files}
    if len(files) < len(model.files):
        raise InvalidInputError(ErrorReason.DUPLICATE_NAME, "Two files of the model have one name.")
    return files


def to_status(error: GraphwrightError) -> grpc.Status:
    code = _CODES[type(error)]
    message = error.message.encode(errors="replace")
    if len(message) > _MAX_MESSAGE_BYTES:
        half = _MAX_MESSAGE_BYTES // 2
        message = message[:half] + b" ... " + message[-half:]
    status = status_pb2.Status(code=code.value[0], message=message.decode(errors="ignore"))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=_DOMAIN))
    result: grpc.Status = rpc_status.to_status(status)
    return result


def from_rpc_error(error: grpc.RpcError, address: str) -> GraphwrightError:
    """The error that the same call would have raised locally."""
    code, message = error.code(), error.details() or ""
    status = rpc_status.from_call(error)
    info = error_details_pb2.ErrorInfo()
    if status and any(detail.Unpack(info) for detail in status.details) and info.domain == _DOMAIN:
        # A newer server may give a reason that this client does not know.
        reason = dict(ErrorReason.items()).get(info.reason, ErrorReason.ERROR_REASON_UNSPECIFIED)
        kind = next((kind for kind in _CODES if _CODES[kind] == code), GraphwrightError)
        return kind(reason, message)
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return LimitError(ErrorReason.LIMIT_EXCEEDED, message)
    return UnavailableError(
        ErrorReason.SERVER_UNAVAILABLE,
        f"No answer from a Graphwright server at {address}. Check the address, or start one with "
        f"`graphwright serve`. ({code.name}: {message})",
    )
