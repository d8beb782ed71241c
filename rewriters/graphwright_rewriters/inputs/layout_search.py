"""The search for input shapes on which a model runs, and gives outputs that show something."""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from graphwright_rewriters.graph import Graph, tensors, traits
from graphwright_rewriters.graph.arrays import is_identical, is_informative, scale_of
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.layouts import Layout, fill, rank_guesses, repaired, size_guesses
from graphwright_rewriters.inputs.trials import Trial, TrialMaker
from graphwright_rewriters.inputs.values import Restriction

PROBE_RESTRICTIONS = (
    Restriction.ZEROS_AND_ONES,
    Restriction.SMALL_INTEGERS,
    Restriction.ONES,
    Restriction.ZEROS,
)
_LAYOUTS_WANTED = 3
_TOKENS, _PIXELS = 32, 224
# How long to go on looking once the model has run, by the number of layouts that fully suit it.
_SECONDS_FOR_MORE = {0: 10, 1: 1, 2: 0.1}

Probe = Callable[[Trial], Mapping[str, Array] | None]
"""Runs one group of the first model's outputs, and gives nothing if that fails."""


class LayoutSearch:
    """One search, which tries guesses by running the model."""

    def __init__(
        self, maker: TrialMaker, sample: Mapping[str, Array], probes: Sequence[Probe]
    ) -> None:
        self.usual_scales: defaultdict[str, float] = defaultdict(float)
        """The scale of each output on ordinary inputs."""
        self._inputs, self._maker, self._sample, self._probes = maker.inputs, maker, sample, probes
        self._scored: list[tuple[float, Layout]] = []
        self._has_moved = False

    def best(
        self, graph: Graph, may_go_on: Callable[[], bool], last_error: Callable[[], str]
    ) -> list[Layout]:
        """The layouts that score best. 1 is the most that one can score, and 0 means it fails."""
        scored, deadline, perfect = self._scored, math.inf, 0

        def with_repairs(layout: Layout) -> Iterator[Layout]:
            yield layout
            if scored[-1][1] == layout and scored[-1][0] < 1:
                yield from repaired(self._maker.free, layout, last_error())

        for layout in itertools.chain.from_iterable(map(with_repairs, self._candidates(graph))):
            if any(layout == seen for _, seen in scored):
                continue
            scored.append((points := self._score(layout, may_go_on), layout))
            perfect += points == 1
            if points:
                deadline = min(deadline, time.monotonic() + _SECONDS_FOR_MORE.get(perfect, 0))
            if perfect == _LAYOUTS_WANTED or time.monotonic() >= deadline:
                break
        best = max((points for points, _ in scored), default=0)
        return [layout for points, layout in scored if points == best > 0][:_LAYOUTS_WANTED]

    def _candidates(self, graph: Graph) -> Iterator[Layout]:
        """Which comes next depends on how those before it have scored."""
        inputs, sample, scored = self._maker.sized, self._sample, self._scored
        held = {
            name: value.shape
            for name, value in self._maker.held.items()
            if value.ndim or self._inputs[name].shape is None
        }
        given = {name: value.shape for name, value in sample.items()} | held
        guesses = [guess | held for guess in rank_guesses(inputs)]
        sizes = list(size_guesses(inputs, _weight_sizes(graph)))
        if sample:
            batches = dict.fromkeys(shape[0] for shape in given.values() if shape)
            for first, others in [*((batch, (batch,)) for batch in batches), *sizes]:
                yield from filter(None, (fill(guess | given, first, others) for guess in guesses))
                if any(points for points, _ in scored):
                    break
            # Other sizes are tried in the sample's ranks.
            ranks = {n: self._inputs[n].shape or (None,) * len(s) for n, s in given.items()}
            guesses = [guess | ranks | held for guess in guesses]
        for first, others in sizes:
            for guess in guesses:
                layout = fill(guess, first, others)
                if layout is not None:
                    yield layout
                    if scored[-1][0] > 0.5 and scored[-1][1] == layout:
                        guesses = [guess]
                        break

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


def likely_layout(maker: TrialMaker, sample: Mapping[str, Array]) -> Layout:
    """That of a usual request: one row, unless something that the user gave has more."""
    given = {name: value.shape for name, value in maker.held.items() if value.ndim}
    given |= {name: value.shape for name, value in sample.items()}
    shapes = rank_guesses(maker.sized)[0] | given
    rows = next((shape[0] for shape in given.values() if shape), 1)
    layout: Layout = {}
    for name, shape in shapes.items():
        size = _PIXELS if len(shape) == 4 else _TOKENS
        layout[name] = tuple(
            (size if axis else rows) if known is None else known for axis, known in enumerate(shape)
        )
    return layout


def _weight_sizes(graph: Graph) -> list[int]:
    weights = graph.with_op("Const", *traits.VARIABLE_OPS)
    shapes = (tensors.weight_shape(node.proto) or () for node in weights)
    return list(dict.fromkeys(size for shape in shapes for size in shape if size and size > 4))
