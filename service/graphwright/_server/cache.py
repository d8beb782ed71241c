"""Remembers recent answers, and lets equal requests that arrive together share one."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from graphwright._server import metrics
from graphwright._transport.envelope import Envelope
from graphwright._workers.worker import Work
from graphwright_protos.errors import GraphwrightError
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import RewriteResponse, VerifyResponse
from graphwright_rewriters.isolation.supervisor import Watch
from graphwright_rewriters.support import buffers

_POLL_SECONDS = 0.1
_MAX_DESCRIPTORS = 256


class _Digest:
    """The SHA-256 of a request's files. It can take longer than a rewrite, so it is put off."""

    def __init__(self, request: Envelope) -> None:
        self._unread = request.contents()
        self._hash = hashlib.sha256()
        self._lock = threading.Lock()

    def value(self) -> bytes:
        with self._lock:
            while self._unread:
                for chunk in buffers.chunks(self._unread.pop()):
                    self._hash.update(chunk)
            return self._hash.digest()


@dataclass
class _Entry:
    digest: _Digest
    done: threading.Event = field(default_factory=threading.Event)
    outcome: Envelope | GraphwrightError | None = None
    """None if the caller that was having it worked out has gone."""
    footprint: int = 0


class Cache:
    def __init__(self, max_bytes: int, plugins: Hashable) -> None:
        self._max_bytes, self._plugins = max_bytes, plugins
        self._bytes = 0
        self._kept: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._in_flight: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()

    def run(self, request: Envelope, checksums: Sequence[int], work: Work, watch: Watch) -> Work:
        """The checksums of the request's chunks find an entry, and its digest confirms it."""
        head = hashlib.sha256(request.head.SerializeToString(deterministic=True)).digest()
        key = request.head.DESCRIPTOR.name, head, hash(tuple(checksums)), self._plugins
        own = _Entry(_Digest(request))
        while True:
            with self._lock:
                if is_kept := key in self._kept:
                    self._kept.move_to_end(key)
                entry = self._kept[key] if is_kept else self._in_flight.setdefault(key, own)
            if entry is own or entry.digest.value() != own.digest.value():
                break
            while not entry.done.wait(_POLL_SECONDS):
                watch()
            if isinstance(entry.outcome, GraphwrightError):
                raise entry.outcome
            if entry.outcome:
                metrics.CACHE.labels("hit" if is_kept else "shared").inc()
                return entry.outcome
        metrics.CACHE.labels("miss").inc()
        return (yield from self._work_out(key, own, work) if entry is own else work)

    def _work_out(self, key: Hashable, entry: _Entry, work: Work) -> Work:
        if self._max_bytes:
            threading.Thread(target=entry.digest.value, daemon=True).start()
        is_kept = False
        try:
            answer = entry.outcome = yield from work
            entry.footprint = self._footprint(answer)
            if entry.footprint <= self._max_bytes and not _was_interrupted(answer):
                entry.digest.value()  # It holds the request's files until then.
                is_kept = True
            return answer
        except GraphwrightError as error:
            entry.outcome = error
            raise
        finally:
            with self._lock:
                del self._in_flight[key]
                if is_kept:
                    self._keep(key, entry)
            entry.done.set()

    def _keep(self, key: Hashable, entry: _Entry) -> None:
        self._kept[key] = entry
        self._bytes += entry.footprint
        while self._bytes > self._max_bytes:
            self._bytes -= self._kept.popitem(last=False)[1].footprint

    def _footprint(self, answer: Envelope) -> int:
        spans = [span for content in answer.contents() for span in buffers.spans(content)]
        # A slice keeps the whole of its spool, which may be the request's, and a descriptor.
        spooled = sum(
            max(os.fstat(file.descriptor).st_size, self._max_bytes // _MAX_DESCRIPTORS)
            for file in {span.file for span in spans}
        )
        unspooled = answer.size - sum(span.size for span in spans)
        # A parsed message takes several times the room of its bytes.
        return spooled + unspooled + 4 * int(answer.head.ByteSize()) + 2048


def _was_interrupted(answer: Envelope) -> bool:
    """A check that crashed, or ran out of time or memory, may do better the next time."""
    match answer.head:
        case (
            RewriteResponse(report=Report(verification=verdict))
            | VerifyResponse(verification=verdict)
        ):
            return verdict.interrupted
    return False
