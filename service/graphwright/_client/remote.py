"""The backend that calls a server."""

from __future__ import annotations

import contextlib
import itertools
import random
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

import grpc

from graphwright._client.backend import Backend, Progress, ignore_progress
from graphwright._client.channel import (
    ATTEMPTS,
    DROPPED,
    STREAMING_BYTES,
    Connection,
    exposes_token,
    open_channel,
    with_environment,
)
from graphwright._transport.parcels import Parcel
from graphwright._transport.wire import from_rpc_error
from graphwright_protos.errors import GraphwrightError, UnavailableError, VerificationError
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_protos.v1.rewriter_pb2_grpc import RewriterStub

# How long a call with no deadline goes on trying a server whose queue is full.
_PATIENCE_SECONDS = 600
_MAX_PAUSE_SECONDS = 2
_POLL_SECONDS = 0.1
_NEWER_RPCS = ("Profile", "Tune")
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class RemoteBackend(Backend):
    def __init__(self, address: str, connection: Connection | None = None) -> None:
        connection = with_environment(connection)
        self.address = address
        self._timeout = connection.timeout
        self._metadata = (
            (("authorization", f"Bearer {connection.token}"),) if connection.token else ()
        )
        self._withholds_token = exposes_token(address, connection)
        if self._withholds_token:
            warnings.warn(
                f"The connection to {address} has no TLS, so the token goes in clear if the server "
                "demands it. Set GRAPHWRIGHT_TLS=1 (`Connection(tls=True)`) or GRAPHWRIGHT_CA for "
                "TLS, or GRAPHWRIGHT_TLS=0 (`tls=False`) if the network is trusted.",
                RuntimeWarning,
                stacklevel=3,
            )
        self._channel = open_channel(address, connection)
        self._stub = RewriterStub(self._channel)
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def limits(self) -> messages.Limits:
        limits: messages.Limits = self._call(
            "GetLimits", Parcel.of(messages.GetLimitsRequest())
        ).head
        return limits

    def _call(
        self,
        rpc: str,
        request: Parcel,
        progress: Progress | None = None,
        finishing: threading.Event | None = None,
    ) -> Parcel:
        """gRPC retries what it can. It cannot wait out a full queue, or replay a stream."""
        end = time.monotonic() + (self._timeout or _PATIENCE_SECONDS)
        is_stream = bool(request.size >= STREAMING_BYTES or progress or finishing)
        for attempt in itertools.count(1):
            is_withheld = self._withholds_token
            options = {
                "metadata": () if is_withheld else self._metadata,
                "timeout": self._timeout and end - time.monotonic(),
            }
            try:
                if is_stream:
                    told = progress or ignore_progress
                    return self._stream(rpc.lower(), request, told, finishing, options)
                return Parcel.from_message(
                    getattr(self._stub, rpc)(request.to_message(), **options)
                )
            except grpc.RpcError as failure:
                error = from_rpc_error(failure, self.address)
                if is_withheld and failure.code() in _REFUSALS:
                    self._withholds_token = False
                    continue
                if rpc in _NEWER_RPCS and _is_unknown(failure):
                    message = (
                        f"The server at {self.address} is too old for {rpc.lower()}. Upgrade it."
                    )
                    raise UnavailableError(ErrorReason.SERVER_UNAVAILABLE, message) from None
                was_dropped = is_stream and failure.code() in DROPPED
            pause = random.uniform(0.5, 1) * min(0.05 * 2 ** min(attempt, 10), _MAX_PAUSE_SECONDS)
            may_retry = error.reason == "QUEUE_FULL" or (was_dropped and attempt < ATTEMPTS)
            if not may_retry or time.monotonic() + pause > end or self._closed.wait(pause):
                break
        raise error

    def _stream(
        self,
        kind: str,
        request: Parcel,
        progress: Progress,
        finishing: threading.Event | None,
        options: dict[str, Any],
    ) -> Parcel:
        read_errors: list[GraphwrightError] = []
        ended = threading.Event()

        def parts() -> Iterator[messages.StreamRequest]:
            yield messages.StreamRequest(**{kind: request.head})
            try:
                yield from (messages.StreamRequest(chunk=chunk) for chunk in request.chunks())
            except GraphwrightError as error:
                # This is gRPC's thread, which would only log it. The server refuses a short stream.
                read_errors.append(error)
                return
            while finishing and not ended.wait(_POLL_SECONDS):
                if finishing.is_set():
                    yield messages.StreamRequest(finish=True)
                    return

        progress("upload")
        responses = self._stub.Stream(parts(), **options)
        try:
            while (response := next(responses)).HasField("stage"):
                progress(response.stage)
            if response.HasField("difference"):
                raise self._refusal(responses, response.difference)
            progress("download")
            answer = Parcel.from_chunks(getattr(response, kind), (part.chunk for part in responses))
            next(responses, None)
            return answer
        finally:
            ended.set()
            responses.cancel()
            if read_errors:
                raise read_errors[0] from None

    def _refusal(self, responses: Any, sample: bytes) -> GraphwrightError:
        """The error that ends a stream, with the input that was sent ahead of it."""
        with contextlib.suppress(grpc.RpcError):
            next(responses, None)
        error = from_rpc_error(responses, self.address)
        if isinstance(error, VerificationError):
            error.verification.difference.sample = sample
        return error


def _is_unknown(failure: grpc.RpcError) -> bool:
    """In a stream, a server takes a request that it does not know for none."""
    is_unread = (failure.details() or "").startswith("A stream starts with a request")
    return is_unread or failure.code() == grpc.StatusCode.UNIMPLEMENTED
