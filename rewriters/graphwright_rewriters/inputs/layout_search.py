"""Finding shapes and kinds of value on which the first model runs, and shows something."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from graphwright_rewriters.graph import Graph, tensors, traits
from graphwright_rewriters.graph.arrays import is_identical, is_informative, scale_of
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.layouts import Layout
from graphwright_rewriters.inputs.trials import Trial, TrialMaker
from graphwright_rewriters.inputs.values import InputSpec, Restriction

PROBE_RESTRICTIONS = (
    Restriction.ZEROS_AND_ONES,
    Restriction.SMALL_INTEGERS,
    Restriction.ONES,
    Restriction.ZEROS,
)
# How long to go on looking once the model has run, by the number of layouts that fully suit it.
_SECONDS_FOR_MORE = {0: 10, 1: 1, 2: 0.1}

Probe = Callable[[Trial], Mapping[str, Array] | None]
"""Runs one group of the first model's outputs, and gives nothing if that fails."""


class LayoutSearch:
    def __init__(
        self,
        inputs: Mapping[str, InputSpec],
        maker: TrialMaker,
        sample: Mapping[str, Array],
        probes: Sequence[Probe],
    ) -> None:
        self.usual_scales: defaultdict[str, float] = defaultdict(float)
        """The scale of each output on ordinary inputs."""
        self._inputs, self._maker, self._sample, self._probes = inputs, maker, sample, probes
        self._has_moved = False

    def best(
        self, graph: Graph, may_go_on: Callable[[], bool], last_error: Callable[[], str]
    ) -> list[Layout]:
        weights = graph.with_op("Const", *traits.VARIABLE_OPS)
        shapes = (tensors.weight_shape(node.proto) or () for node in weights)
        sizes = dict.fromkeys(size for shape in shapes for size in shape if size and size > 4)
        deadline, perfect = math.inf, 0

        def score(layout: Layout) -> float:
            nonlocal deadline, perfect
            points = self._score(layout, may_go_on) if time.monotonic() < deadline else 0
            perfect += points == 1
            if points:
                deadline = min(deadline, time.monotonic() + _SECONDS_FOR_MORE.get(perfect, 0))
            return points

        return self._maker.find_layouts(self._sample, list(sizes), score, last_error)

    def _score(self, layout: Layout, may_go_on: Callable[[], bool]) -> float:
        """The share of the outputs for which the first model gives something in this layout."""
        sample = self._sample
        is_sampled = bool(sample) and all(layout[n] == value.shape for n, value in sample.items())
        best = 0.0
        for restriction in PROBE_RESTRICTIONS if self._inputs else PROBE_RESTRICTIONS[:1]:
            if not may_go_on():
                break
            trial = self._maker.made_up(0, layout, restriction, sample)
            if is_sampled:
                trial = self._maker.completed("", sample, layout, restriction)
            answers = [probe(trial) for probe in self._probes]
            best = max(best, sum(map(self._points, answers)) / len(answers))
            if best == 1:
                # Sizes that leave a feature map empty still run, but the outputs never move.
                return 1 if is_sampled or self._moves(answers, layout, restriction) else 0.9
        return best

    def _points(self, answer: Mapping[str, Array] | None) -> float:
        if answer is None:
            return 0
        for name, value in answer.items():
            self.usual_scales[name] = max(self.usual_scales[name], scale_of(value))
        return 1 if all(map(is_informative, answer.values())) else 0.5

    def _moves(
        self,
        answers: Sequence[Mapping[str, Array] | None],
        layout: Layout,
        restriction: Restriction,
    ) -> bool:
        shapes = [spec.shape for spec in self._inputs.values()]
        # Once outputs have moved, another batch size alone cannot stop them.
        if all(shape is not None and None not in shape[self._has_moved :] for shape in shapes):
            return True
        other = self._maker.made_up(1, layout, restriction, self._sample)
        for first, probe in zip(answers, self._probes, strict=True):
            second = probe(other)
            if not first or not second or not all(is_identical(first[n], second[n]) for n in first):
                self._has_moved = True
                return True
        return False
