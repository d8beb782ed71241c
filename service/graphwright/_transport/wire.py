"""How errors cross the wire. The server and the client both use this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import grpc

from graphwright._transport.releases import (
    RELEASE_KEY,
    RELEASE_TRAILER,
    mismatch,
    unknown_value,
    with_option_named,
)
from graphwright_protos.errors import (
    GraphwrightError,
    InternalError,
    InvalidInputError,
    LimitError,
    ModelsDifferError,
    NotVerifiedError,
    UnauthenticatedError,
    UnavailableError,
    VerificationError,
)
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_protos.v1.status_pb2 import RpcErrorInfo, RpcStatus
from graphwright_rewriters.support.buffers import Content

Files = Mapping[str, Content]

_DOMAIN = "graphwright"
_DETAILS_KEY = "grpc-status-details-bin"
_ERROR_INFO = "type.googleapis.com/google.rpc.ErrorInfo"
# A status travels in trailers, which peers drop past 8 KiB, and its message is in them twice.
_MAX_MESSAGE_BYTES = 1_800
_MAX_DETAIL_BYTES = 400
_MAX_DETAIL_ITEMS = 2

_CODES: dict[type[GraphwrightError], grpc.StatusCode] = {
    InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NotVerifiedError: grpc.StatusCode.FAILED_PRECONDITION,
    ModelsDifferError: grpc.StatusCode.FAILED_PRECONDITION,
    UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    InternalError: grpc.StatusCode.INTERNAL,
}


class _Status(NamedTuple):
    code: grpc.StatusCode
    details: str
    trailing_metadata: tuple[tuple[str, bytes | str], ...]


def to_status(error: GraphwrightError) -> grpc.Status:
    code = _CODES[type(error)]
    message = _shorten(error.message, _MAX_MESSAGE_BYTES)
    status = RpcStatus(code=code.value[0], message=message)
    info = RpcErrorInfo(reason=error.reason, domain=_DOMAIN)
    status.details.add(type_url=_ERROR_INFO, value=info.SerializeToString())
    if isinstance(error, VerificationError):
        status.details.add().Pack(_abridged(error.verification))
    trailers = (_DETAILS_KEY, status.SerializeToString()), RELEASE_TRAILER
    return cast(grpc.Status, _Status(code, message, trailers))


def mismatch_in(answer: Any, call: Any, address: str) -> GraphwrightError | None:
    """An answer is of no use if its server may have skipped an option, or if it cannot be read."""
    release = dict(call.trailing_metadata() or ()).get(RELEASE_KEY)
    if release is None:
        return mismatch(f"the server at {address} is the older, and skips options that it lacks")
    if unknown := unknown_value(answer):
        return mismatch(f"the server at {address} is {release}, and the client lacks {unknown}")
    return None


def from_rpc_error(error: grpc.RpcError, address: str) -> GraphwrightError:
    """The error that the same call would have raised locally."""
    code, message = error.code(), error.details() or ""
    trailers: Any = error.trailing_metadata() or ()
    status = RpcStatus.FromString(dict(trailers).get(_DETAILS_KEY, b""))
    packed = (detail.value for detail in status.details if detail.type_url == _ERROR_INFO)
    info = RpcErrorInfo.FromString(next(packed, b""))
    if info.domain == _DOMAIN:
        verification = Verification()
        has_verdict = any(detail.Unpack(verification) for detail in status.details)
        if refusal := mismatch_in(verification, error, address):
            return refusal
        if (reason := dict(ErrorReason.items()).get(info.reason)) is None:
            return mismatch(f"the client lacks the error {info.reason} of {address} ({message})")
        if has_verdict:
            differ = reason == ErrorReason.MODELS_DIFFER
            return (ModelsDifferError if differ else NotVerifiedError)(
                reason, message, verification
            )
        kind = next((kind for kind in _CODES if _CODES[kind] == code), GraphwrightError)
        return kind(reason, with_option_named(message))
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return mismatch(f"the server at {address} lacks this call, if it is Graphwright at all")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        # gRPC itself refuses a call when every thread is taken, and a message that is too large.
        is_busy = "Concurrent RPC" in message
        return LimitError(
            ErrorReason.QUEUE_FULL if is_busy else ErrorReason.LIMIT_EXCEEDED, message
        )
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return UnavailableError(
            ErrorReason.DEADLINE_EXCEEDED,
            f"The server at {address} gave no answer by the deadline.",
        )
    return UnavailableError(
        ErrorReason.SERVER_UNAVAILABLE,
        f"No answer from a Graphwright server at {address}. Check the address, GRAPHWRIGHT_TLS "
        f"and any certificates, or start one with `graphwright serve`. ({code.name}: {message})",
    )


def _abridged(verification: Verification) -> Verification:
    short = Verification()
    short.CopyFrom(verification)
    if short.HasField("difference"):
        short.difference.ClearField("sample")
    for message in (short, short.difference):
        for field, value in message.ListFields():
            if isinstance(value, str):
                setattr(message, field.name, _shorten(value, _MAX_DETAIL_BYTES))
    for items in (short.notes, short.unmoved_outputs):
        items[:] = [_shorten(item, _MAX_DETAIL_BYTES) for item in items[:_MAX_DETAIL_ITEMS]]
    return short


def _shorten(text: str, size: int) -> str:
    content = text.encode(errors="replace")
    if len(content) > size:
        content = content[: size // 2] + b" ... " + content[-size // 2 :]
    return content.decode(errors="ignore")
