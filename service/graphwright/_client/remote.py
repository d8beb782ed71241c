"""The backend that calls a server."""

from __future__ import annotations

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from graphwright._client.backend import Backend
from graphwright._client.channel import (
    ATTEMPTS,
    DROPPED,
    STREAMING_BYTES,
    Connection,
    clear_metadata,
    open_channel,
    with_environment,
)
from graphwright._transport.envelope import Envelope
from graphwright._transport.releases import mismatch
from graphwright._transport.wire import from_rpc_error, mismatch_in
from graphwright._workers.worker import SILENT, Caller
from graphwright_protos.errors import GraphwrightError, VerificationError
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1.rewriter_pb2_grpc import RewriterStub

# How long a call with no deadline goes on trying a server whose queue is full.
_PATIENCE_SECONDS = 600
_MAX_PAUSE_SECONDS = 2
_POLL_SECONDS = 0.1


class RemoteBackend(Backend):
    def __init__(self, address: str, connection: Connection | None = None) -> None:
        connection = with_environment(connection)
        self.address = address
        self._timeout = connection.timeout
        self._metadata = clear_metadata(connection)
        self._channel = open_channel(address, connection)
        self._stub = RewriterStub(self._channel)
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def limits(self) -> messages.Limits:
        limits: messages.Limits = self._call(Envelope.of(messages.GetLimitsRequest())).head
        return limits

    def _call(self, request: Envelope, caller: Caller = SILENT) -> Envelope:
        """gRPC retries what it can. It cannot wait out a full queue, or replay a stream."""
        end = time.monotonic() + (self._timeout or _PATIENCE_SECONDS)
        is_stream = bool(request.size >= STREAMING_BYTES or caller.progress or caller.finishing)
        for attempt in itertools.count(1):
            options = {
                "metadata": self._metadata,
                "timeout": self._timeout and end - time.monotonic(),
            }
            try:
                if is_stream:
                    return self._stream(request, caller, options)
                method = getattr(self._stub, request.rpc)
                response, call = method.with_call(request.to_message(), **options)
                # A call with no model has no option to skip.
                if request.models and (refusal := mismatch_in(response, call, self.address)):
                    raise refusal
                return Envelope.from_message(response)
            except grpc.RpcError as failure:
                error = from_rpc_error(failure, self.address)
                was_dropped = is_stream and failure.code() in DROPPED
            pause = random.uniform(0.5, 1) * min(0.05 * 2 ** min(attempt, 10), _MAX_PAUSE_SECONDS)
            may_retry = error.reason == "QUEUE_FULL" or (was_dropped and attempt < ATTEMPTS)
            if not may_retry or time.monotonic() + pause > end or self._closed.wait(pause):
                break
        raise error

    def _stream(self, request: Envelope, caller: Caller, options: dict[str, Any]) -> Envelope:
        kind = request.rpc.lower()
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
            while caller.finishing and not ended.wait(_POLL_SECONDS):
                if caller.finishing.is_set():
                    yield messages.StreamRequest(finish=True)
                    return

        caller.tell("upload")
        responses = self._stub.Stream(parts(), **options)
        try:
            while (response := next(responses)).HasField("stage"):
                caller.tell(response.stage)
            if response.HasField("difference"):
                raise self._refusal(responses, response.difference)
            if response.WhichOneof("part") != kind:
                raise mismatch(f"the server at {self.address} gave an unknown kind of answer")
            caller.tell("download")
            answer = Envelope.from_chunks(
                getattr(response, kind), (part.chunk for part in responses), for_worker=False
            )
            next(responses, None)
            if refusal := mismatch_in(answer.head, responses, self.address):
                raise refusal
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
