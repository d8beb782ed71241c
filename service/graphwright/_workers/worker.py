"""A worker process, as whoever started it sees it. TensorFlow may abort there, and no harm done."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from graphwright._transport.envelope import Envelope, file_names
from graphwright_protos.errors import InternalError
from graphwright_protos.v1.rewriter_pb2 import (
    VERIFY_MODE_OFF,
    ErrorReason,
    ProfileRequest,
    RewriteRequest,
    TimingOptions,
    TuneRequest,
    VerifyRequest,
)
from graphwright_rewriters.isolation.supervisor.child import Outcome, UnexpectedError
from graphwright_rewriters.isolation.supervisor.fork_server import Role
from graphwright_rewriters.isolation.supervisor.process import (
    WATCH_SECONDS,
    DiedError,
    Process,
    Watch,
    keep_waiting,
)
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.limits import PROFILE_SECONDS, TUNE_SECONDS
from graphwright_rewriters.support.plugins import Plugin

Work = Generator[str, None, Envelope]
"""Yields the stages that a request passes, if they are asked for, and returns its response."""

STAGE_MARK = "Graphwright stage: "
"""Starts the line of its standard error with which a worker enters a stage."""

_STAGE = re.compile(f"^{STAGE_MARK}(.*)", re.MULTILINE)
_ROLE = Role("gw-worker", "graphwright._workers.main:set_up", max_growth_bytes=512 << 20)
_FAILED_CHECK = re.compile(r"^F\d{4} [^\]]*\] (.{1,300})", re.MULTILINE)

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())
_timing = threading.Lock()


class OpQuery(NamedTuple):
    """A worker asks for the definition of an op that it does not know."""

    name: str


class FinishQuery(NamedTuple):
    """A worker that tunes asks whether to end with the best model so far."""


def finish(work: Work, progress: Callable[[str], None] = lambda stage: None) -> Envelope:
    """The response. `progress` is told each stage on the way."""
    try:
        while True:
            progress(next(work))
    except StopIteration as end:
        response: Envelope = end.value
        return response


def needs_checkers(request: Envelope) -> bool:
    head = request.head
    return isinstance(head, VerifyRequest | TuneRequest) or (
        isinstance(head, RewriteRequest) and head.options.verify != VERIFY_MODE_OFF
    )


def timing_of(head: object) -> TimingOptions | None:
    """The part of a request that says how to time it, if it is one that is timed."""
    if isinstance(head, TuneRequest):
        return head.options.measure.timing
    return head.options.timing if isinstance(head, ProfileRequest) else None


def cut_budget(request: Envelope, cut: Callable[[float], float]) -> None:
    """Give a request that is timed fewer seconds."""
    if (timing := timing_of(request.head)) is not None:
        usual = TUNE_SECONDS if isinstance(request.head, TuneRequest) else PROFILE_SECONDS
        timing.max_seconds = cut(timing.max_seconds or usual)


@contextlib.contextmanager
def quiet_cores(request: Envelope, watch: Watch = keep_waiting) -> Iterator[None]:
    """Wait until no other request of this process is timed, if this one is to be."""
    is_timed = timing_of(request.head) is not None
    while is_timed and not _timing.acquire(timeout=WATCH_SECONDS):
        watch()
    try:
        yield
    finally:
        if is_timed:
            _timing.release()


def start_error(death: DiedError) -> InternalError:
    cause = str(death).strip().rpartition("\n")[2]
    message = f"The process that loads TensorFlow could not start: {cause:.300}"
    return InternalError(ErrorReason.WORKER_CRASHED, message)


class Worker(Process):
    def __init__(self, plugins: Sequence[Plugin], op_libraries: Sequence[Path] = ()) -> None:
        super().__init__(_ROLE, list(map(str, op_libraries)), list(plugins))

    def wait_until_ready(self, watch: Watch = keep_waiting) -> None:
        try:
            super().wait_until_ready(watch)
        except DiedError as death:
            raise start_error(death) from None

    def answer(
        self,
        request: Envelope,
        watch: Watch = keep_waiting,
        *,
        tells_stages: bool,
        find_op: Callable[[str], bytes | None] = lambda name: None,
        should_finish: Callable[[], bool] = lambda: False,
        seconds: float = math.inf,
        memory_bytes: int | None = None,
    ) -> Work:
        """Past a limit, it raises `TimeoutError` or `MemoryError`.

        `find_op` gives the `OpDef` of an op that the worker does not know.
        """
        self.wait_until_ready(watch)
        self.submit(request.spooled(), tells_stages, seconds=seconds, memory_bytes=memory_bytes)
        try:
            while not isinstance(message := self.receive(watch), Outcome):
                if isinstance(message, OpQuery):
                    self.reply(find_op(message.name))
                elif isinstance(message, FinishQuery):
                    self.reply(should_finish())
                else:
                    yield message
        except DiedError as death:
            raise _crash_error(request, str(death)) from None
        except UnexpectedError as error:
            summary, traceback = error.args
            _log.error("fault", extra={"fields": {"traceback": traceback}})
            text = f"Graphwright failed with {summary}, which is a fault of its own."
            raise InternalError(ErrorReason.INTERNAL_ERROR, text) from None
        finally:
            # A file that changed under the worker explains any error, and spoils any answer.
            buffers.check_unchanged(request.contents())
        response: Envelope = message.value
        return response


def _crash_error(request: Envelope, last_words: str) -> InternalError:
    subject = " and ".join(_main_file(names) for names in file_names(request.head) if names)
    stages = _STAGE.findall(last_words)
    place = f" in the stage {stages[-1]}" if stages else ""
    found = _FAILED_CHECK.search(last_words)
    cause = f' TensorFlow said: "{found[1].strip()}".' if found else ""
    return InternalError(
        ErrorReason.WORKER_CRASHED,
        f"The worker crashed on {subject or 'this request'}{place}.{cause} TensorFlow and XLA "
        "abort on some malformed models, so see whether they run this one, and if not, export "
        "it again. Otherwise the machine may be out of memory.",
    )


def _main_file(names: list[str]) -> str:
    return next((name for name in names if name.startswith("saved_model.")), names[0])
