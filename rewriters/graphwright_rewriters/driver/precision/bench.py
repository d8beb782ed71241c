"""A model that runs in any mix of precisions, and what can be measured on it."""

from __future__ import annotations

import contextlib
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from graphwright_protos.v1.report_pb2 import OutputError
from graphwright_rewriters.driver.precision.batches import Batch
from graphwright_rewriters.graph.context import Precision
from graphwright_rewriters.passes.precision._switches import Switchboard
from graphwright_rewriters.runtimes import traces
from graphwright_rewriters.runtimes.base import Request, Values
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.accuracy import Errors, worst_of
from graphwright_rewriters.verify.comparisons.measured import breakage
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.runs.executable import executable_of

Precisions = Mapping[str, Precision]

_LEAST_TURNS, _MOST_TURNS, _RUNS_A_TURN, _TIMED_SECONDS = 2, 12, 2, 1.5


class Bench:
    def __init__(self, board: Switchboard, pairs: Sequence[Pair], seconds: float) -> None:
        """The switches are in the graph of the pairs' first model."""
        self.board, self._seconds = board, seconds
        self._runners: dict[Pair, SessionRunner] = {}
        self._exact: dict[int, tuple[Request, Values]] = {}
        for pair in pairs:
            executable = executable_of(pair.sides[0], pair.plan.outputs, pair.plan.inputs)
            if any(node.name == board.input.name for node in executable.graph_def.node):
                executable.inputs[board.input.name] = board.input.name, 0
            self._runners[pair] = SessionRunner(executable, pair.runners[0].settings)

    def close(self) -> None:
        for runner in self._runners.values():
            runner.restart()

    def errors(self, precisions: Precisions, batches: Sequence[Batch]) -> list[OutputError]:
        """Against the mix that is all float32."""
        found: defaultdict[Pair, Errors] = defaultdict(Errors)
        for pair, request, is_real, *_ in batches:
            if id(request) not in self._exact:
                self._exact[id(request)] = request, self._run(pair, request, {})
            exact, actual = self._exact[id(request)][1], self._run(pair, request, precisions)
            if any(breakage(value, actual[name]) for name, value in exact.items()):
                broken = dict.fromkeys(("max_relative_error", "rms_relative_error"), math.inf)
                return [OutputError(**broken, agreement=0)]  # type: ignore[arg-type]
            found[pair].add(exact, actual, is_sample=is_real)
        return worst_of(found.values())

    def times(self, mixes: Sequence[Precisions], pair: Pair, request: Request) -> dict[str, float]:
        """By node, the median of some runs. The profiler leaves out the cheapest nodes.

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

        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            events = traces.under_tensorflow(run)
        found = defaultdict(list)
        for event in events:
            found[event.node].append(event.seconds)
        return {node: statistics.median_low(seconds) for node, seconds in found.items()}

    def _run(self, pair: Pair, request: Request, precisions: Precisions) -> Values:
        runner, choices = self._runners[pair], np.array(self.board.choices(precisions), np.int32)
        if runner.executable.is_random:
            runner.restart()
        inputs = {**request.inputs, self.board.input.name: choices}
        values = runner.run(request._replace(inputs=inputs), self._seconds)
        return {name: values[name] for name in request.outputs if name in values}
