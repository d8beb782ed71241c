"""The RPCs. They admit, count and log each request, and leave the work to the workers."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import DescriptorProto
from google.protobuf.unknown_fields import UnknownFieldSet

from graphwright._server import metrics
from graphwright._server.cache import Cache
from graphwright._server.capacity import REQUESTS_HELD
from graphwright._server.settings import Settings
from graphwright._server.worker_queue import WorkerQueue, queue_full
from graphwright._transport.envelope import Envelope, declared_sizes
from graphwright._transport.releases import (
    RELEASE,
    RELEASE_TRAILER,
    messages_in,
    mismatch,
    unknown_value,
)
from graphwright._transport.wire import to_status
from graphwright._workers.worker import AbandonedError, Caller, Work, ignore_progress, timing_of
from graphwright_protos.errors import (
    GraphwrightError,
    LimitError,
    ModelsDifferError,
    invalid_option,
)
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1.rewriter_pb2_grpc import RewriterServicer
from graphwright_rewriters.isolation.supervisor import finish
from graphwright_rewriters.support.limits import MAX_FILES, MAX_PROTO_BYTES

_REQUEST_ID = "x-request-id"

_log = logging.getLogger(__name__)


class Servicer(RewriterServicer):
    def __init__(self, settings: Settings, workers: WorkerQueue) -> None:
        self._settings = settings
        self._workers = workers
        self._cache = Cache(settings.cache_bytes, tuple(p.digest for p in settings.plugins))
        self._held_bytes = 0
        self._lock = threading.Lock()

    def GetLimits(self, request: messages.GetLimitsRequest, context: grpc.ServicerContext) -> Any:
        with _observed("GetLimits", context):
            return self._settings.limits

    def Stream(
        self, requests: Iterator[messages.StreamRequest], context: grpc.ServicerContext
    ) -> Iterator[messages.StreamResponse]:
        with _observed("Stream", context):
            first = next(requests, messages.StreamRequest())
            _check_understood(first)
            kind = first.WhichOneof("part")
            if kind in (None, "chunk", "finish"):
                raise invalid_option("A stream starts with a request, and its chunks follow.")
            head = getattr(first, str(kind))
            with self._admitted(head):
                request, checksums = _received(head, requests)
                finishing = _finishing(requests) if kind == "tune" else None
                # The stages come from the generator, since a stream cannot be written to.
                caller = Caller(ignore_progress, finishing, context.is_active)
                work = self._work(request, checksums, caller)
                try:
                    while True:
                        yield messages.StreamResponse(stage=next(work))
                except StopIteration as end:
                    answer = end.value
                except ModelsDifferError as error:
                    if sample := error.verification.difference.sample:
                        yield messages.StreamResponse(difference=sample)
                    raise
                finally:
                    work.close()
            yield messages.StreamResponse(**{str(kind): answer.head})
            yield from (messages.StreamResponse(chunk=chunk) for chunk in answer.chunks())

    def _unary(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _observed(request.DESCRIPTOR.name.removesuffix("Request"), context):
            _check_understood(request)
            envelope = Envelope.from_message(request)
            with self._admitted(envelope.head):
                checksums = [chunk["crc32"] for chunk in envelope.chunks()]
                answer = finish(
                    self._work(envelope, checksums, Caller(is_waiting=context.is_active))
                )
            if answer.size + answer.head.ByteSize() > MAX_PROTO_BYTES:
                raise _too_much("The result is over the 2 GiB of one message. Use the Stream RPC")
            return answer.to_message()

    Rewrite = Inspect = Diff = Verify = Profile = Tune = ListPasses = _unary

    def _work(self, request: Envelope, checksums: list[int], caller: Caller) -> Work:
        if (check := _check_of(request.head)) is not None:
            check.max_memory_bytes = min(check.max_memory_bytes, self._settings.worker_memory_bytes)
        work = self._workers.run(request, caller)
        if timing_of(request.head) is not None:  # Whoever asks again wants new figures.
            return work
        return self._cache.run(request, checksums, work, caller.watch)

    @contextlib.contextmanager
    def _admitted(self, head: Any) -> Iterator[None]:
        sizes, limit = declared_sizes(head), self._settings.max_request_bytes
        size = sum(sizes) + head.ByteSize()
        if len(sizes) > MAX_FILES:
            raise _too_much(f"The request has {len(sizes):,} files, and the limit is {MAX_FILES:,}")
        if size > limit:
            raise _too_much(f"The request has {size:,} bytes, and the server's limit is {limit:,}")
        with self._lock:
            if self._held_bytes + size > REQUESTS_HELD * limit:
                raise queue_full()
            self._held_bytes += size
        metrics.RECEIVED.inc(size)
        try:
            yield
        finally:
            with self._lock:
                self._held_bytes -= size


def _check_understood(request: Any) -> None:
    """To skip an option would be to answer another request than was asked."""
    if unknown := unknown_value(request) or next(_unknown_fields(request), None):
        raise mismatch(f"the server is {RELEASE}, and lacks {unknown}")


def _unknown_fields(request: Any) -> Iterator[str]:
    for part in messages_in(request):
        fields: Any = UnknownFieldSet(part)
        for number in (field.field_number for field in fields):
            part.DESCRIPTOR.CopyToProto(declared := DescriptorProto())
            # A field that was retired asks for nothing any more.
            if not any(span.start <= number < span.end for span in declared.reserved_range):
                yield f"the field {number} of {declared.name}"


def _received(head: Any, parts: Iterator[messages.StreamRequest]) -> tuple[Envelope, list[int]]:
    """A streamed request, and the checksums of its chunks."""
    checksums = []

    def chunks() -> Iterator[messages.Chunk]:
        for part in parts:
            checksums.append(part.chunk.crc32)
            yield part.chunk

    return Envelope.from_chunks(head, chunks(), for_worker=True), checksums


def _finishing(parts: Iterator[messages.StreamRequest]) -> threading.Event:
    """It is set once the rest of a stream asks for the best model so far."""
    asked = threading.Event()

    def listen() -> None:
        with contextlib.suppress(grpc.RpcError):
            if any(part.finish for part in parts):
                asked.set()

    threading.Thread(target=listen, daemon=True).start()
    return asked


def _check_of(head: object) -> messages.CheckOptions | None:
    if isinstance(head, messages.TuneRequest):
        return head.options.measure.check
    if isinstance(head, messages.RewriteRequest | messages.VerifyRequest):
        return head.options.check
    return None


def _too_much(problem: str) -> LimitError:
    return LimitError(messages.ErrorReason.LIMIT_EXCEEDED, f"{problem}.")


@contextlib.contextmanager
def _observed(rpc: str, context: grpc.ServicerContext) -> Iterator[None]:
    """Log and count a call, and turn its error into a status."""
    request_id = (
        str(dict(context.invocation_metadata()).get(_REQUEST_ID, ""))[:64] or uuid.uuid4().hex
    )
    start, outcome = time.monotonic(), "CANCELLED"
    trailer = ((_REQUEST_ID, request_id),)
    try:
        context.set_trailing_metadata((*trailer, RELEASE_TRAILER))
        yield
        outcome = "OK"
    except GraphwrightError as error:
        outcome, status = error.reason, to_status(error)
        context.set_trailing_metadata((*trailer, *status.trailing_metadata))
        context.abort(status.code, status.details)
    except (AbandonedError, grpc.RpcError):
        context.abort(grpc.StatusCode.CANCELLED, "The caller has gone.")
    finally:
        seconds = time.monotonic() - start
        metrics.REQUESTS.labels(rpc, outcome).inc()
        metrics.SECONDS.labels(rpc).observe(seconds)
        fields = {"request_id": request_id, "rpc": rpc, "outcome": outcome, "peer": context.peer()}
        _log.info("request", extra={"fields": fields | {"seconds": round(seconds, 3)}})
