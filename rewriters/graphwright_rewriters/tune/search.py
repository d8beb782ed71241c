"""Tuning: a race of candidates, a decision among the best, and the report of both."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from graphwright_protos.errors import (
    GraphwrightError,
    InvalidInputError,
    LimitError,
    NotVerifiedError,
    VerificationError,
)
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats import Files, IRKind
from graphwright_rewriters.isolation.supervisor import Process, StoppedError
from graphwright_rewriters.options import Options
from graphwright_rewriters.runtimes.litert import LiteRT
from graphwright_rewriters.support.limits import TUNE_SECONDS
from graphwright_rewriters.tune import (
    candidates,
    measurements,
    playoff,
    search_report,
    search_space,
)
from graphwright_rewriters.tune.candidates import Built
from graphwright_rewriters.tune.heats import Race
from graphwright_rewriters.tune.playoff import Decision
from graphwright_rewriters.tune.search_space import Idea
from graphwright_rewriters.tune.timing.bench import BUILDER, Bench, OutOfTimeError, RunFailedError
from graphwright_rewriters.verify.verdicts import not_verified

# At most these shares of the budget are kept for deciding, before and after a candidate leads.
_EARLY_RESERVE, _RESERVE = 0.2, 0.45


class _FinishedError(Exception):
    """The caller wants the best so far."""


def tune(
    files: Files,
    options: Options,
    progress: Callable[[str], None],
    should_finish: Callable[[], bool],
) -> tuple[Files, Report]:
    _check_options(options)

    def watch() -> None:
        if should_finish():
            raise _FinishedError

    bench = Bench(options, TUNE_SECONDS, watch)
    progress("reading the model")
    unchanged = _unchanged(files, options)
    race, decision, interrupted = None, Decision(), False
    try:
        progress("finding inputs")
        task = measurements.task_for(files, options, bench)
        race = Race(files, options, task, bench, unchanged, progress)
        with contextlib.closing(race):
            _explore(race, _ideas(race, task.ir_kind, options.form, unchanged), bench)
        final = playoff.Final(race, bench, progress, may_keep_original=unchanged is not None)
        decision = final.decide()
    except OutOfTimeError:
        pass
    except _FinishedError:
        decision, interrupted = Decision(race.leader if race else None), True
    except RunFailedError as error:
        raise InvalidInputError(ErrorReason.CANNOT_RUN, f"The model {error}.") from None
    built = decision.winner.built if decision.winner else unchanged
    if built is None:
        raise _no_result(race, interrupted=interrupted)
    search_report.account_for(built.report, options, race, decision, bench, interrupted=interrupted)
    return built.files, built.report


def _check_options(options: Options) -> None:
    measurements.check_options(options)
    if options.form == Form.FORM_TFLITE:
        LiteRT.check_installed()


def _unchanged(files: Files, options: Options) -> Built | None:
    """It is the result if nothing else is, so neither the budget nor the caller cuts it short."""
    asked = candidates.rewrite_options(options, list(options.outputs), "")
    try:
        with Process(BUILDER) as process:
            return process.call(candidates.unchanged, files, asked)
    except StoppedError as error:
        raise InvalidInputError(ErrorReason.CANNOT_RUN, f"Reading the model {error}.") from None


def _ideas(race: Race, family: IRKind, form: Form.ValueType, kept: Built | None) -> Iterator[Idea]:
    if family is IRKind.HLO:
        return search_space.for_xla(race.standing)
    if form == Form.FORM_TFLITE:
        return itertools.chain(
            [Idea("the converter alone", "")], search_space.for_litert(race.standing)
        )
    plain = [] if kept else [Idea("frozen, and no more", "")]
    return itertools.chain(plain, search_space.for_tensorflow(race.standing))


def _explore(race: Race, coming: Iterator[Idea], bench: Bench) -> None:
    """Once its time is up, the ideas that are left still get their rows."""
    race.start()
    for idea in coming:
        most = (_RESERVE if race.leader else _EARLY_RESERVE) * bench.seconds
        bench.deadline = bench.end - min(playoff.seconds_needed(race), most)
        with contextlib.suppress(OutOfTimeError):
            race.enter(idea)
    race.had_time = bench.time_left > 0


def _no_result(race: Race | None, *, interrupted: bool) -> GraphwrightError:
    """A verdict says more than a failure to build."""
    errors = sorted(race.errors if race else [], key=lambda e: not isinstance(e, VerificationError))
    if errors:
        return errors[0]
    details = [f" {row.name}: {row.detail}" for row in (race.rows[1:2] if race else [])]
    message = "The search ended before any candidate was verified, so there is no result."
    if interrupted:
        return NotVerifiedError(ErrorReason.NOT_VERIFIED, message, not_verified(message))
    return LimitError(
        ErrorReason.LIMIT_EXCEEDED, f"{message} Raise `max_seconds`.{''.join(details)}"
    )
