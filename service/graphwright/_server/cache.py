"""Remembers recent answers, and lets equal requests that arrive together share one."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version

from graphwright._server import metrics
from graphwright._server.pool import AbandonedError
from graphwright._transport.parcels import Parcel
from graphwright._workers.worker import Work
from graphwright_protos.errors import GraphwrightError
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import RewriteResponse, VerifyResponse

_VERSIONS = " ".join(version(name) for name in ("graphwright", "tensorflow")).encode()
_POLL_SECONDS = 0.1


@dataclass
class _Flight:
    done: threading.Event = field(default_factory=threading.Event)
    outcome: Parcel | GraphwrightError | None = None
    """None if the caller that was having it worked out has gone."""


class Cache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._answers: OrderedDict[bytes, Parcel] = OrderedDict()
        self._flights: dict[bytes, _Flight] = {}
        self._lock = threading.Lock()

    def run(self, request: Parcel, work: Callable[[], Work], is_wanted: Callable[[], bool]) -> Work:
        key = _key(request)
        while True:
            with self._lock:
                if key in self._answers:
                    self._answers.move_to_end(key)
                    metrics.CACHE.labels("hit").inc()
                    return self._answers[key]
                if key not in self._flights:
                    flight = self._flights[key] = _Flight()
                    break
                flight = self._flights[key]
            while not flight.done.wait(_POLL_SECONDS):
                if not is_wanted():
                    raise AbandonedError
            if isinstance(flight.outcome, GraphwrightError):
                raise flight.outcome
            if flight.outcome:
                metrics.CACHE.labels("shared").inc()
                return flight.outcome
        metrics.CACHE.labels("miss").inc()
        try:
            answer = flight.outcome = yield from work()
            return answer
        except GraphwrightError as error:
            flight.outcome = error
            raise
        finally:
            with self._lock:
                del self._flights[key]
                if isinstance(flight.outcome, Parcel) and not _was_interrupted(flight.outcome):
                    self._keep(key, flight.outcome)
            flight.done.set()

    def _keep(self, key: bytes, answer: Parcel) -> None:
        if _footprint(answer) <= self._max_bytes:
            self._answers[key] = answer
            self._bytes += _footprint(answer)
            while self._bytes > self._max_bytes:
                self._bytes -= _footprint(self._answers.popitem(last=False)[1])


def _was_interrupted(answer: Parcel) -> bool:
    """A check that crashed, or ran out of time or memory, may do better the next time."""
    match answer.head:
        case (
            RewriteResponse(report=Report(verification=verdict))
            | VerifyResponse(verification=verdict)
        ):
            return verdict.interrupted
    return False


def _footprint(answer: Parcel) -> int:
    # A parsed message takes several times the room of its bytes.
    return answer.size + 4 * int(answer.head.ByteSize()) + 1024


def _key(request: Parcel) -> bytes:
    digest = hashlib.sha256(_VERSIONS + request.head.DESCRIPTOR.name.encode())
    digest.update(request.head.SerializeToString(deterministic=True))
    for content in request.contents():
        digest.update(content)
    return digest.digest()
