"""A model that runs in any mix of precisions, and what can be measured on it."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphwright_protos.v1.report_pb2 import OutputError
from graphwright_rewriters.driver.precision.batches import Batch
from graphwright_rewriters.graph.context import Precision
from graphwright_rewriters.passes.precision._switches import Switchboard
from graphwright_rewriters.runtimes import traces
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.verify.accuracy import Errors, worst_of
from graphwright_rewriters.verify.comparisons.measured import breakage
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.runs.executable import executable_of
from graphwright_rewriters.verify.runs.generators import ForcedRunner, Lead, is_generator

Precisions = Mapping[str, Precision]

_LEAST_TURNS, _MOST_TURNS, _RUNS_A_TURN, _TIMED_SECONDS = 2, 12, 2, 1.5


class Bench:
    def __init__(self, board: Switchboard, pairs: Sequence[Pair], seconds: float) -> None:
        """The switches are in the graph of the pairs' first model."""
        self.board, self._seconds = board, seconds
        self._runners: dict[Pair, ForcedRunner] = {}
        self._exact: dict[int, tuple[Request, Lead]] = {}
        for pair in pairs:
            executable = executable_of(pair.sides[0], pair.plan.outputs, pair.plan.inputs)
            if any(node.name == board.input.name for node in executable.graph_def.node):
                executable.inputs[board.input.name] = board.input.name, 0
            side, settings = pair.sides[0], pair.runners[0].settings
            generates = is_generator(side.graph, side.needed(pair.plan.outputs))
            self._runners[pair] = ForcedRunner(executable, settings, generates=generates)

    def close(self) -> None:
        for runner in self._runners.values():
            runner.restart()

    def errors(self, precisions: Precisions, batches: Sequence[Batch]) -> list[OutputError]:
        """Against the mix that is all float32."""
        found: defaultdict[Pair, Errors] = defaultdict(Errors)
        for pair, request, is_real, *_ in batches:
            if id(request) not in self._exact:
                self._exact[id(request)] = request, self._run(pair, request, {})
            lead, mixed = self._exact[id(request)][1], self._with(precisions, request)
            exact, actual = self._runners[pair].follow(lead, mixed, self._seconds)
            if any(breakage(value, actual[name]) for name, value in exact.items()):
                broken = dict.fromkeys(("max_relative_error", "rms_relative_error"), math.inf)
                return [OutputError(**broken, agreement=0)]  # type: ignore[arg-type]
            found[pair].add(exact, actual, is_sample=is_real)
        return worst_of(found.values())

    def times(self, mixes: Sequence[Precisions], pair: Pair, request: Request) -> dict[str, float]:
        """By node, its time in a call: the median of some. The profiler leaves out the cheapest.

        The mixes take turns, so that a slow spell slows them all alike.
        """

        def run() -> None:
            end = time.perf_counter() + _TIMED_SECONDS
            for count in range(1, _MOST_TURNS):
                for precisions in mixes:
                    for _ in range(_RUNS_A_TURN):
                        self._run(pair, request, precisions)
                if count >= _LEAST_TURNS and time.perf_counter() > end:
                    break

        found = _traced(run)
        repeats: Counter[str] = Counter()
        for precisions in mixes if self.board.has_loops else ():
            once = _traced(functools.partial(self._run, pair, request, precisions))
            repeats |= Counter({node: len(seconds) for node, seconds in once.items()})
        return {n: statistics.median_low(own) * (repeats[n] or 1) for n, own in found.items()}

    def _run(self, pair: Pair, request: Request, precisions: Precisions) -> Lead:
        return self._runners[pair].lead(self._with(precisions, request), self._seconds)

    def _with(self, precisions: Precisions, request: Request) -> Request:
        choices = np.array(self.board.choices(precisions), np.int32)
        return request._replace(inputs={**request.inputs, self.board.input.name: choices})


def _traced(run: Callable[[], object]) -> dict[str, list[float]]:
    """The seconds of each run of each node."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        events = traces.under_tensorflow(run)
    found = defaultdict(list)
    for event in events:
        found[event.node].append(event.seconds)
    return found
