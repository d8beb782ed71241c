"""Autotuning: a search through candidates, a selection among the best, and the report of both."""

from __future__ import annotations

from collections.abc import Callable

from graphwright_protos.errors import (
    GraphwrightError,
    InvalidInputError,
    LimitError,
    NotVerifiedError,
    VerificationError,
)
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats import Files
from graphwright_rewriters.isolation.supervisor import Process, StoppedError, keep_waiting
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline import Progress
from graphwright_rewriters.runtimes.litert import LiteRT
from graphwright_rewriters.support.limits import TUNE_SECONDS
from graphwright_rewriters.tune import candidates
from graphwright_rewriters.tune.candidates import Build
from graphwright_rewriters.tune.report import add_tuning
from graphwright_rewriters.tune.search import GreedySearch
from graphwright_rewriters.tune.selection import Selection, Selector
from graphwright_rewriters.tune.task import check_options, task_for
from graphwright_rewriters.tune.timing.harness import (
    BUILDER,
    Harness,
    OutOfTimeError,
    RunFailedError,
)
from graphwright_rewriters.verify.verdicts import not_verified


class _FinishedError(Exception):
    """The caller wants the best so far."""


def tune(
    files: Files, options: Options, progress: Progress, should_finish: Callable[[], bool]
) -> tuple[Files, Report]:
    check_options(options, calibrates=options.check.has_budget)
    if options.form == Form.FORM_TFLITE:
        LiteRT.check_installed()

    def watch() -> None:
        if should_finish():
            raise _FinishedError

    harness = Harness(options, TUNE_SECONDS, watch)
    search, selection, interrupted = None, Selection(), False
    try:
        progress("finding inputs")
        with Process(BUILDER) as reader:
            try:
                reader.submit(candidates.unchanged, files, options)
                task = task_for(files, options, harness, calibrates=options.check.has_budget)
            finally:
                unchanged = _unchanged(reader)
        search = GreedySearch(files, options, task, harness, unchanged, progress)
        while True:
            search.run()
            selection = Selector(search, progress).select()
            if not search.should_repeat:
                break
    except OutOfTimeError:
        pass
    except _FinishedError:
        harness.callers_watch = keep_waiting
        selection, interrupted = Selection(search.best_so_far() if search else None), True
    except RunFailedError as error:
        raise InvalidInputError(ErrorReason.CANNOT_RUN, f"The model {error}.") from None
    build = selection.winner.build if selection.winner else unchanged
    if build is None:
        raise _no_result(search, interrupted=interrupted)
    add_tuning(build.report, options, search, selection, harness, interrupted=interrupted)
    return build.files, build.report


def _unchanged(reader: Process) -> Build | None:
    """It is the result if nothing else is, so neither the budget nor the caller cuts it short."""
    try:
        reader.wait_until_ready()
        build: Build | None = reader.result()
    except StoppedError as error:
        raise InvalidInputError(ErrorReason.CANNOT_RUN, f"Reading the model {error}.") from None
    return build


def _no_result(search: GreedySearch | None, *, interrupted: bool) -> GraphwrightError:
    """A verdict says more than a failure to build."""
    if search and search.errors:
        return max(search.errors, key=lambda error: isinstance(error, VerificationError))
    message = "The search ended before any candidate was verified, so there is no result."
    if interrupted:
        return NotVerifiedError(ErrorReason.NOT_VERIFIED, message, not_verified(message))
    first = "".join(f" {row.name}: {row.detail}" for row in (search.rows[1:2] if search else []))
    return LimitError(ErrorReason.LIMIT_EXCEEDED, f"{message} Raise `max_seconds`.{first}")
