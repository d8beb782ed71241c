"""A worker process, as whoever started it sees it. TensorFlow may abort there, and no harm done."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import threading
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from graphwright._transport.envelope import Envelope
from graphwright_protos.errors import InternalError, LimitError
from graphwright_protos.v1.rewriter_pb2 import (
    VERIFY_MODE_OFF,
    ErrorReason,
    ProfileRequest,
    RewriteRequest,
    TimingOptions,
    TuneRequest,
    VerifyRequest,
)
from graphwright_rewriters.isolation.supervisor import (
    CrashedError,
    FailedError,
    FairSemaphore,
    MemoryLimitError,
    Process,
    Role,
    StartError,
    TimeLimitError,
    Watch,
    keep_waiting,
)
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.limits import PROFILE_SECONDS, TUNE_SECONDS
from graphwright_rewriters.support.plugins import Plugin

Progress = Callable[[str], None]
"""Is told each stage that a request passes."""
Work = Generator[str, None, Envelope]
"""Yields the stages that a request passes, if they are asked for, and returns its response."""

_SET_UP, _ANSWER = "graphwright._workers.main:set_up", "graphwright._workers.main:answer"
_ROLE = Role("gw-worker", _SET_UP, max_growth_bytes=512 << 20, keeps_stderr=True)
_FAILED_CHECK = re.compile(r"^F\d{4} [^\]]*\] (.{1,300})", re.MULTILINE)

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())
_timing = FairSemaphore(1)


class AbandonedError(Exception):
    """The caller has gone, or its deadline has passed."""


class Caller(NamedTuple):
    """Whoever waits for a request's response."""

    progress: Progress | None = None
    """A worker tells its stages only to a caller that has this."""
    finishing: threading.Event | None = None
    """Once it is set, a search ends with the best model so far."""
    is_waiting: Callable[[], bool] = lambda: True
    find_op: Callable[[str], bytes | None] = lambda name: None
    """Gives the `OpDef` of an op that the worker does not know."""

    def watch(self) -> None:
        if not self.is_waiting():
            raise AbandonedError

    def tell(self, stage: str) -> None:
        if self.progress:
            self.progress(stage)

    def answer(self, op_name: str | None) -> bytes | bool | None:
        """A worker asks for an op by its name, and with no name, whether to finish."""
        if op_name is None:
            return bool(self.finishing and self.finishing.is_set())
        return self.find_op(op_name)


SILENT = Caller()


def ignore_progress(stage: str) -> None:
    pass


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


def quiet_cores(request: Envelope, watch: Watch) -> contextlib.AbstractContextManager[None]:
    """Wait until no other request of this process is timed, if this one is to be."""
    return contextlib.nullcontext() if timing_of(request.head) is None else _timing.held(watch)


class Worker(Process):
    def __init__(self, plugins: Sequence[Plugin], op_libraries: Sequence[Path] = ()) -> None:
        super().__init__(_ROLE, list(map(str, op_libraries)), list(plugins))

    def wait_until_ready(self, watch: Watch = keep_waiting) -> None:
        try:
            super().wait_until_ready(watch)
        except StartError as error:
            raise error.as_internal() from None

    def answer(
        self, request: Envelope, caller: Caller, seconds: float = math.inf, cap: int | None = None
    ) -> Work:
        """`cap` is the most memory that it and its checkers may hold, in bytes."""
        self.wait_until_ready(caller.watch)
        tells_stages = caller.progress is not None
        self.submit(_ANSWER, request.spooled(), tells_stages, seconds=seconds, memory_bytes=cap)
        try:
            response: Envelope = yield from self.notes(caller.watch, caller.answer)
        except TimeLimitError:
            message = f"The work took more than the limit of {seconds:g} s."
            raise LimitError(ErrorReason.LIMIT_EXCEEDED, message) from None
        except MemoryLimitError:
            message = "The request needs more memory than this machine has free."
            if cap:
                message = f"The request needs more than a worker's {cap >> 20:,} MiB of memory."
            raise LimitError(ErrorReason.MEMORY_EXCEEDED, message) from None
        except CrashedError as crash:
            raise _crash_error(request, crash) from None
        except FailedError as error:
            _log.error("fault", extra={"fields": {"traceback": error.traceback}})
            raise error.as_internal() from None
        finally:
            # A file that changed under the worker explains any error, and spoils any answer.
            buffers.check_unchanged(request.contents())
        return response


def _crash_error(request: Envelope, crash: CrashedError) -> InternalError:
    subject = " and ".join(_main_file(list(files)) for files in request.models if files)
    place = f" in the stage {crash.mark}" if crash.mark else ""
    found = _FAILED_CHECK.search(crash.stderr)
    cause = f' TensorFlow said: "{found[1].strip()}".' if found else ""
    return InternalError(
        ErrorReason.WORKER_CRASHED,
        f"The worker crashed on {subject or 'this request'}{place}.{cause} TensorFlow and XLA "
        "abort on some malformed models, so see whether they run this one, and if not, export "
        "it again. Otherwise the machine may be out of memory.",
    )


def _main_file(names: list[str]) -> str:
    return next((name for name in names if name.startswith("saved_model.")), names[0])
