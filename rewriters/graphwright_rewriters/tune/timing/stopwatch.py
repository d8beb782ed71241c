"""What a timer's process does. It holds one model, and each function here is one request."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Cost
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats.safe_files import write_files
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.isolation.supervisor import child
from graphwright_rewriters.runtimes import traces
from graphwright_rewriters.runtimes.base import Repeat, Request, Runner
from graphwright_rewriters.runtimes.tf_common import as_run_errors, has_onednn
from graphwright_rewriters.support import memory
from graphwright_rewriters.tune.timing.deployments import Deployment

_TURN_SECONDS = 0.1
_WARM_UP_CALLS = 5
_TRACED_CALLS = 10
# Past this, a call gains nothing from one before it that warms the caches.
_SLOW_SECONDS = 0.5


class Startup(NamedTuple):
    runtime: str
    has_onednn: bool
    seconds: float
    memory_bytes: int
    first_calls: list[float]
    """The seconds of the first call of each workload."""


class Turn(NamedTuple):
    calls: list[list[float]]
    """The seconds of each call of each workload."""
    cpu_seconds: float


class _Held:
    runner: Runner
    first_call: Request
    runs: list[Repeat]


def load(deployment: Deployment) -> Startup:
    runtime, files, calls, _ = deployment
    write_files(files)
    version = runtime.start()
    idle = memory.private_bytes(os.getpid())

    def startup() -> Startup:
        held = max(memory.private_bytes(os.getpid()) - idle, 0)
        return Startup(version, has_onednn(), seconds, held, first_calls)

    start = time.perf_counter()
    with _blaming_model():
        runner = runtime.load(Path())
        runs = [runner.repeat(calls[0])]
        first_calls = [_seconds_of(runs[0])]
        seconds = time.perf_counter() - start
        child.tell(startup())  # Time may run out before the rest.
        runs += map(runner.repeat, calls[1:])
        first_calls += map(_seconds_of, runs[1:])
        for run in runs:
            _repeat(run, _WARM_UP_CALLS)
    loaded = startup()
    _Held.runner, _Held.first_call, _Held.runs = runner, calls[0], runs
    # Or this would be done once the answer has gone, in the next model's time.
    gc.collect()
    gc.freeze()
    return loaded


def take_turn() -> Turn:
    start = time.process_time()
    with _blaming_model():
        calls = list(map(_steady_calls, _Held.runs))
    return Turn(calls, time.process_time() - start)


def trace() -> tuple[list[Cost], list[Cost]]:
    """The costliest ops and nodes, on the first workload."""
    times: list[float] = []
    with _blaming_model():
        events = _Held.runner.trace(
            _Held.first_call, lambda: times.extend(_repeat(_Held.runs[0], _TRACED_CALLS))
        )
    return traces.costs(events, len(times) or 1)


def trace_loops(deployment: Deployment) -> tuple[list[Cost], list[Cost]]:
    """The same in a process that has loaded nothing yet, so that it sees the very first call."""
    runtime, _, (request, *_), files = deployment
    write_files(files or {})
    # Under malloc the tracer's notes would split freed buffers, and each op would touch new pages.
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    with _blaming_model():
        runner = runtime.load(Path())
        run, times = runner.repeat(request), list[float]()
        first_call = runner.trace(request, run)
        events = runner.trace(request, lambda: times.extend(_repeat(run, _TRACED_CALLS)))
    return traces.costs(events, len(times), first_call)


def _steady_calls(run: Repeat) -> list[float]:
    if (first := _seconds_of(run)) > _SLOW_SECONDS:
        return [first]
    times: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        times.append(_seconds_of(run))
    return times


def _repeat(run: Repeat, count: int) -> list[float]:
    times: list[float] = []
    while len(times) < count and sum(times) < _SLOW_SECONDS:
        times.append(_seconds_of(run))
    return times


def _seconds_of(run: Repeat) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@contextlib.contextmanager
def _blaming_model() -> Iterator[None]:
    try:
        with as_run_errors():
            yield
    except RunError as error:
        raise InvalidInputError(ErrorReason.CANNOT_RUN, f"fails: {error}") from None
