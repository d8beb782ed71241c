"""How far rounding alone moves the first model's answers.

It is run again with the last bits of its inputs changed, and then those of its weights too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.random import Generator
from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_rewriters.graph.arrays import is_float, is_identical
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.values import Array, constant_of, spelled_out, write_constant
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Request, Values
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.checks.ties import Playback, Tape
from graphwright_rewriters.verify.policy import ELEMENTS_AT_ONCE, Slack, distance, distances
from graphwright_rewriters.verify.runs.taps import Listener, TappedRunner, has_jumps

_DRAWS = 3
# Large inputs can make a net chaotic. Its answer then jumps in few draws, unless their steps are
# as wide as the rounding of a long sum.
_WIDE_STEP, _WIDE_DRAWS = 2.0**-19, 6
_LARGEST_EXACT = 1024


@dataclass
class Noise:
    """What is known so far about one request."""

    by_output: dict[str, float] = field(default_factory=dict)
    by_value: dict[str, Array] = field(default_factory=dict)
    tape: Tape = field(default_factory=Tape)
    may_fail: bool = False
    """Its rounding alone can make the first model fail."""

    def add(self, name: str, expected: Array, moved: Array) -> None:
        self.by_output[name] = max(self.by_output.get(name, 0), distance(expected, moved))
        if is_float(expected.dtype) and expected.shape == moved.shape:
            self.by_value[name] = np.maximum(self.by_value.get(name, 0), distances(expected, moved))

    def slack(self, name: str, **fields: Any) -> Slack:
        return Slack(self.by_output.get(name, 0), noise_by_value=self.by_value.get(name), **fields)


class NoiseMeter:
    def __init__(self, first: SessionRunner, precision: np.dtype[Any] | None = None) -> None:
        """`precision` is a coarser dtype that the model rounds its inputs and weights to."""
        self._first, self._precision = first, precision
        self._rng = np.random.default_rng(0)
        self._opened: list[SessionRunner] = []

    def close(self) -> None:
        for runner in self._opened:
            runner.restart()

    def measure(
        self, request: Request, expected: Values, noise: Noise, seconds: float, is_ordinary: bool
    ) -> Iterator[None]:
        """Adds to `noise` with each step, the cheap ones first, for as long as the caller asks."""
        with contextlib.suppress(RunError):
            if self._has_jumps:
                _run(self._itself, request, noise.tape.record, seconds)
            for runner, inputs in self._draws(request, is_ordinary):
                playback = Playback(noise.tape, calibrates=True)
                try:
                    moved = _run(runner, request._replace(inputs=inputs), playback, seconds)
                except RunError as error:
                    noise.may_fail = not error.is_exhausted
                    return
                for name in expected.keys() & moved.keys():
                    noise.add(name, expected[name], moved[name])
                yield

    def tape_of_step(self, request: Request, seconds: float) -> Tape:
        """What the ops that jump are given, with no runs to find how far rounding moves that."""
        tape = Tape(is_of_step=True)
        with contextlib.suppress(RunError):
            if self._has_jumps:
                _run(self._itself, request, tape.record, seconds)
        return tape

    def _draws(self, request: Request, is_ordinary: bool) -> Iterator[tuple[SessionRunner, Values]]:
        wide = [] if is_ordinary else [_WIDE_STEP] * _WIDE_DRAWS
        for number, least in enumerate([0.0] * 2 * _DRAWS + wide):
            inputs = {
                name: disturbed(value, self._rng, self._precision, least * (value.dtype == "f"))
                for name, value in request.inputs.items()
            }
            has_moved = not all(map(is_identical, inputs.values(), request.inputs.values()))
            if has_moved or number == _DRAWS:
                yield (self._itself if number < _DRAWS else self._twin), inputs

    @functools.cached_property
    def _has_jumps(self) -> bool:
        return has_jumps(self._first.executable)

    @functools.cached_property
    def _itself(self) -> SessionRunner:
        return self._open(self._first.executable) if self._has_jumps else self._first

    @functools.cached_property
    def _twin(self) -> SessionRunner:
        return self._open(
            _with_disturbed_weights(self._first.executable, self._rng, self._precision)
        )

    def _open(self, executable: Executable) -> SessionRunner:
        kind = TappedRunner if self._has_jumps else SessionRunner
        self._opened.append(kind(executable, self._first.settings))
        return self._opened[-1]


def _run(runner: SessionRunner, request: Request, listener: Listener, seconds: float) -> Values:
    if isinstance(runner, TappedRunner):
        runner.listener = listener
    if runner.executable.is_random:
        runner.restart()
    return runner.run(request, seconds)


def _with_disturbed_weights(
    executable: Executable, rng: Generator, precision: np.dtype[Any] | None
) -> Executable:
    graph_def = GraphDef()
    graph_def.CopyFrom(executable.graph_def)
    weights = executable.weights.copy()
    with load_graph(graph_def, weights) as graph:
        for node in graph.with_op("Const"):
            # A scalar is more likely a setting, such as an exponent, than a weight.
            value = spelled_out(node, 0) if (constant_of(node).elements or 0) > 1 else None
            if value is not None and is_float(value.dtype):
                moved = disturbed(value, rng, precision)
                del node.edit_attrs()["value"]
                write_constant(node, moved, node.attr("dtype"))
    assigns = [
        assign._replace(alter=functools.partial(_disturb, int(rng.integers(2**63)), precision))
        for assign in executable.assigns
    ]
    return replace(executable, graph_def=graph_def, weights=weights, assigns=assigns)


def _disturb(seed: int, precision: np.dtype[Any] | None, value: Array) -> None:
    """In place and in parts, since the temporaries are several times the size of what changes."""
    rng, flat = np.random.default_rng(seed), value.reshape(-1)
    for start in range(0, flat.size if is_float(value.dtype) else 0, ELEMENTS_AT_ONCE):
        part = flat[start : start + ELEMENTS_AT_ONCE]
        part[:] = disturbed(part, rng, precision)


def disturbed(
    value: Array, rng: Generator, precision: np.dtype[Any] | None = None, least_step: float = 0
) -> Array:
    """Floats, each moved by up to two steps. Such values as 1 and 0.5 are exact, and stay."""
    if not is_float(value.dtype):
        return value
    steps = rng.integers(-2, 3, value.shape, np.int8)
    is_exact = (np.round(2 * value) == 2 * value) & (np.abs(value) <= _LARGEST_EXACT)
    # Two steps of a coarser precision make up what one rounding to it can lose.
    coarser = 0 if precision is None else float(ml_dtypes.finfo(precision).eps) / 4
    step = max(float(ml_dtypes.finfo(value.dtype).eps), coarser, least_step)
    moved = value + value * (steps * np.float32(step)).astype(value.dtype)
    return np.where(is_exact | ~np.isfinite(moved), value, moved).astype(value.dtype)
