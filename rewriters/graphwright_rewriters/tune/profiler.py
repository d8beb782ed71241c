"""Profiling: the timing of one model, or of two side by side."""

from __future__ import annotations

import contextlib
import time

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Profile
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters import formats
from graphwright_rewriters.formats import Files, IRKind
from graphwright_rewriters.isolation.supervisor import StoppedError, keep_waiting
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline import Progress
from graphwright_rewriters.support.limits import PROFILE_SECONDS
from graphwright_rewriters.tune.task import TimingTask, check_options, profile_of, task_for
from graphwright_rewriters.tune.timing import stats
from graphwright_rewriters.tune.timing.deployments import Deployment
from graphwright_rewriters.tune.timing.harness import (
    Harness,
    OutOfTimeError,
    Round,
    RunFailedError,
    TimedModel,
)

_MIN_ROUNDS, _MAX_ROUNDS = 3, 6


def profile(files: Files, other: Files, options: Options, progress: Progress) -> Profile:
    """`other` has no files if one model is to be timed."""
    check_options(options)
    harness, rounds = Harness(options, PROFILE_SECONDS, keep_waiting), []
    try:
        with contextlib.suppress(OutOfTimeError):
            progress("finding inputs")
            task = task_for(files, options, harness)
            models = [TimedModel("first", task.deployment)]
            if other:
                models.append(TimedModel("second", _second(other, options, task, harness)))
            rounds = _time(harness, models, progress)
    except RunFailedError as error:
        which = f"The {error.name} model" if other else "The model"
        raise InvalidInputError(ErrorReason.CANNOT_RUN, f"{which} {error}.") from None
    started = [name for name, r in rounds[0].items() if r.start.first_calls] if rounds else []
    if not started:
        message = "Time ran out before one call had been timed. Raise `max_seconds`."
        raise LimitError(ErrorReason.LIMIT_EXCEEDED, message)
    result = profile_of(task, harness, {name: [r[name] for r in rounds] for name in started})
    if len(started) < len(models):
        result.notes.append("The second model had given no result by then.")
    elif len(rounds) < _MIN_ROUNDS:
        result.notes.append(
            f"There was time for {len(rounds)} of {_MIN_ROUNDS} rounds, each in new processes. "
            "Raise `max_seconds` for more."
        )
    return result


def _time(
    harness: Harness, models: list[TimedModel], progress: Progress
) -> list[dict[str, stats.Record]]:
    """Two models get more rounds for as long as their difference may be noise.

    A round that is cut short counts only if it is the first.
    """
    rounds: list[dict[str, stats.Record]] = []
    for done in range(_MAX_ROUNDS):
        pairs = stats.pairs_of(rounds, "first", "second")
        if done >= _MIN_ROUNDS and not (pairs and stats.gains(pairs).latency.is_noise):
            break
        progress(f"timing, round {done + 1}")
        start = time.monotonic()
        with Round(harness, models, done) as current:
            try:
                current.run(traces=not done)
                if not done:
                    current.trace_loops()
            except OutOfTimeError:
                return rounds or [current.records]
        rounds.append(current.records)
        if done and time.monotonic() - start > harness.until_deadline:
            break
    return rounds


def _second(files: Files, options: Options, task: TimingTask, harness: Harness) -> Deployment:
    try:
        return harness.call(_deploy_second, files, options, task)
    except StoppedError as error:
        message = f"The second model cannot be timed: opening it {error}."
        raise InvalidInputError(ErrorReason.CANNOT_RUN, message) from None


def _deploy_second(files: Files, options: Options, task: TimingTask) -> Deployment:
    model = formats.load(files, options)
    if (model.ir_kind is IRKind.HLO) != (task.ir_kind is IRKind.HLO):
        message = "An HLO module can be timed only beside another. Profile each model alone."
        raise InvalidInputError(ErrorReason.UNSUPPORTED_FORMAT, message)
    return task.deploy(model)
