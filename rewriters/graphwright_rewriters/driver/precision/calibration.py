"""Runs the samples, to see the range of each tensor that an int8 layer would read."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from graphwright_rewriters.driver.precision.batches import Batch
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.context import Encoding
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.passes.precision._calibration import (
    Statistics,
    encodings_for,
    tensors_to_watch,
)
from graphwright_rewriters.passes.precision._layers import FloatLayer
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.runs.taps import Tap, TappedRunner


def calibrate(
    layers: Mapping[Node, FloatLayer], batches: Sequence[Batch], seconds: float
) -> dict[str, Encoding]:
    real = [batch for batch in batches if batch.is_real and layers]
    watched = {tensor: Statistics(len(real) or 1) for tensor in tensors_to_watch(layers.values())}
    looped, seen = [t for t in watched if t.node.scope.name], defaultdict[Tensor, list[Array]](list)
    runners = {pair: _watching(pair.runners[0], looped, seen) for pair in {b.pair: 0 for b in real}}
    for pair, request, *_ in real:
        runner, side = runners[pair], pair.sides[0]
        fed = {tensor: runner.executable.inputs[name] for name, tensor in side.fed.items()}
        needed = side.needed(request.outputs)
        tensors = [t for t in watched if any(user in needed for user, _ in t.uses)]
        places = [fed.get(tensor, (tensor.node.name, tensor.port)) for tensor in tensors]
        with contextlib.suppress(RunError):  # The measurement says what is wrong with a sample.
            seen.clear()
            values = list(zip(tensors, runner.look_inside(request, places, seconds), strict=True))
            for tensor, value in (*values, *((t, _joined(steps)) for t, steps in seen.items())):
                watched[tensor].add(value)
    for runner in runners.values():
        runner.restart()
    return encodings_for(layers.values(), watched)


def _watching(
    runner: SessionRunner, tensors: Sequence[Tensor], seen: Mapping[Tensor, list[Array]]
) -> SessionRunner:
    """One that adds to `seen` what these tensors are in each iteration of their loops."""

    def taps(graph: Graph) -> list[Tap]:
        bodies = {t: graph.functions.get(t.node.scope.name) for t in tensors}
        found = {t: body.find_tensor(t.name) for t, body in bodies.items() if body}
        return [Tap(tensor, own.uses[:1]) for tensor, own in found.items() if own]

    def record(tensor: Tensor, values: Sequence[Array]) -> Sequence[Array]:
        seen[tensor].append(np.array(values[0]))
        return values

    if not tensors:
        return runner
    tapped = TappedRunner(runner.executable, runner.settings, taps)
    tapped.listener = record
    return tapped


def _joined(steps: Sequence[Array]) -> Array:
    return np.concatenate([value.reshape(-1, value.shape[-1]) for value in steps])
