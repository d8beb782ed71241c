"""Timing one model, or two side by side."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Profile
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters import formats
from graphwright_rewriters.formats import Files, IRKind
from graphwright_rewriters.isolation.supervisor import StoppedError, keep_waiting
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.limits import PROFILE_SECONDS
from graphwright_rewriters.tune import measurements
from graphwright_rewriters.tune.timing import figures
from graphwright_rewriters.tune.timing.bench import Bench, OutOfTimeError, RunFailedError, Subject
from graphwright_rewriters.tune.timing.deployments import Deployment, deploy
from graphwright_rewriters.tune.timing.figures import Record
from graphwright_rewriters.verify.workloads import Workload

_MIN_ROUNDS, _MAX_ROUNDS = 3, 6


def profile(
    files: Files, other: Files, options: Options, progress: Callable[[str], None]
) -> Profile:
    """`other` has no files if one model is to be timed."""
    measurements.check_options(options)
    bench = Bench(options, PROFILE_SECONDS, keep_waiting)
    records: list[list[Record]] = [[], []] if other else [[]]
    try:
        progress("finding inputs")
        task = measurements.task_for(files, options, bench)
        subjects = [Subject("first", task.deployment)]
        if other:
            subjects.append(Subject("second", _second(other, options, task, bench)))
        with contextlib.suppress(OutOfTimeError):
            _time(bench, subjects, records, progress)
        if not records[0]:
            raise OutOfTimeError
    except OutOfTimeError:
        message = "Time ran out before the first round of timing ended. Raise `max_seconds`."
        raise LimitError(ErrorReason.LIMIT_EXCEEDED, message) from None
    except RunFailedError as error:
        which = f"The {error.subject.name} model" if other else "The model"
        raise InvalidInputError(ErrorReason.CANNOT_RUN, f"{which} {error}.") from None
    result = measurements.profile_of(
        task, bench, dict(zip(("first", "second"), records, strict=False))
    )
    if len(records[0]) < _MIN_ROUNDS:
        result.notes.append(
            "There was time for only a few processes. Raise `max_seconds` for more."
        )
    return result


def _time(
    bench: Bench,
    subjects: list[Subject],
    records: list[list[Record]],
    progress: Callable[[str], None],
) -> None:
    """Two models get more rounds for as long as their difference may be noise."""
    for done in range(_MAX_ROUNDS):
        is_open = len(records) == 2 and done and figures.gains(*records).latency.is_noise
        if done >= _MIN_ROUNDS and not is_open:
            return
        progress(f"timing, round {done + 1}")
        start = time.monotonic()
        bench.add_round(subjects, records, traces=not done)
        if done and time.monotonic() - start > bench.time_left:
            return


def _second(files: Files, options: Options, task: measurements.Task, bench: Bench) -> Deployment:
    try:
        return bench.apart(
            _deploy_second, files, options, task.ir_kind, task.workloads, task.in_session
        )
    except StoppedError as error:
        message = f"The second model cannot be timed: opening it {error}."
        raise InvalidInputError(ErrorReason.CANNOT_RUN, message) from None


def _deploy_second(
    files: Files, options: Options, first: IRKind, workloads: list[Workload], in_session: bool
) -> Deployment:
    model = formats.load(files, options)
    if (model.ir_kind is IRKind.HLO) != (first is IRKind.HLO):
        message = "An HLO module can be timed only beside another. Profile each model alone."
        raise InvalidInputError(ErrorReason.UNSUPPORTED_FORMAT, message)
    return deploy(model, workloads, options.target, in_session=in_session)
