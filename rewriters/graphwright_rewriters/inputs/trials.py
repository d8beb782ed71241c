"""Trials: the sets of inputs on which models are run, made up from a seed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphwright_rewriters.graph.tensors import format_shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.composites import find_composites
from graphwright_rewriters.inputs.layouts import (
    Layout,
)
from graphwright_rewriters.inputs.values import (
    MILD_STYLES,
    InputSpec,
    Restriction,
    Style,
    ValueMaker,
)
from graphwright_rewriters.options import Check

# A short run has every style once. The first two trials try both values of a flag.
_STYLES = (Style.NORMAL, *(style for style in Style if style not in MILD_STYLES), Style.NORMAL)
_ORDINARY_STYLES = (Style.NORMAL, Style.UNIT, *MILD_STYLES)
FEW_TRIALS = 4
"""Normal values with each value of a flag, ties, and small values, which show a lost epsilon."""
NORMAL_TRIALS = tuple(index for index, style in enumerate(_STYLES) if style is Style.NORMAL)
SHORT_RUN = len(_STYLES)
LONG_RUN = 3 * len(_STYLES)
MILD_RUN = 6 * len(MILD_STYLES)

_INPUTS_DESCRIBED = 4


def style_of(index: int) -> Style:
    return _STYLES[index % len(_STYLES)]


def ordinary_trials(count: int) -> list[int]:
    """The numbers of the first trials whose values are of a size that real ones may well have."""
    numbers = (index for index in itertools.count() if style_of(index) in _ORDINARY_STYLES)
    return list(itertools.islice(numbers, count))


@dataclass(frozen=True)
class Trial:
    """One value for each input."""

    label: str
    inputs: dict[str, Array]
    is_sample: bool = False
    is_ordinary: bool = True
    """Whether its values are of a size that real ones may well have."""
    is_empty: bool = False
    """Whether a size was made 0. Such a trial can show a difference, and proves nothing else."""
    has_nan: bool = False
    """Whether one value was made NaN. That too can only show a difference."""

    def describe(self) -> str:
        parts = [
            f"{name} {format_shape(value.shape)} = {_first_values(value)}"
            for name, value in list(self.inputs.items())[:_INPUTS_DESCRIBED]
        ]
        return f"{self.label}: {'; '.join(parts)}" if parts else self.label


class TrialMaker:
    """Makes up inputs, around what the user holds fixed or gives as samples."""

    def __init__(
        self,
        inputs: Mapping[str, InputSpec],
        check: Check,
        values: ValueMaker,
        composites: Sequence[Sequence[str]] | None = None,
    ) -> None:
        """`composites` has those that a signature declares. With None, none is looked for."""
        self.inputs = inputs = supplied.with_shapes(inputs, check)
        self.held = held = supplied.held_values(inputs, check)
        self.free = [spec for name, spec in inputs.items() if name not in held]
        self.composites = [] if composites is None else find_composites(inputs, composites, held)
        self._values, self._seed = values, check.seed

    @property
    def sized(self) -> list[InputSpec]:
        """All that a layout has a shape for."""
        return [*self.inputs.values(), *(composite.extent for composite in self.composites)]

    def made_up(
        self,
        index: int,
        layout: Layout,
        restriction: Restriction,
        known_good: Mapping[str, Array],
    ) -> Trial:
        """Trial number `index`. With restriction, settings and strings come from `known_good`."""
        style = style_of(index)
        values = self._made(index, layout, restriction, known_good, lambda: style)
        label = f"made-up inputs ({style.value})"
        return Trial(label, values, is_ordinary=style in _ORDINARY_STYLES)

    def mild(self, index: int, layout: Layout, known_good: Mapping[str, Array]) -> Trial:
        """The first few of these have one style each. After them, every input has its own."""
        rng = np.random.default_rng([self._seed, index, 1])

        def style() -> Style:
            return MILD_STYLES[index if index < len(MILD_STYLES) else rng.choice(len(MILD_STYLES))]

        values = self._made(index, layout, Restriction.SMALL_INTEGERS, known_good, style)
        return Trial("made-up inputs (mild)", values)

    def _made(
        self,
        index: int,
        layout: Layout,
        restriction: Restriction,
        known_good: Mapping[str, Array],
        style: Callable[[], Style],
    ) -> dict[str, Array]:
        rng = np.random.default_rng([self._seed, index])
        values, layout = dict[str, Array](), dict(layout)
        for composite in self.composites:
            # Ids and their weights have to have the same rows, so each draws the same numbers.
            parts, count = composite.structure(
                layout[composite.extent.name],
                np.random.default_rng([self._seed, index]),
                is_even=restriction >= Restriction.ZEROS_AND_ONES,
            )
            values |= parts
            layout[composite.values.name] = (count, *layout[composite.values.name][1:])
        flags = 0
        for name, spec in self.inputs.items():
            shape = layout[name]
            good = known_good.get(name)
            if name in values:
                continue
            if name in self.held:
                held = self.held[name]
                values[name] = held if held.ndim else np.full(shape, held, held.dtype)
            elif spec.has_default and (index % 3 == 0 or restriction >= Restriction.ONES):
                continue
            elif (
                good is not None and good.shape == shape and _keeps_sample(spec, good, restriction)
            ):
                values[name] = good
            elif (
                spec.dtype.kind == "b"
                and not shape
                and index < 8
                and restriction < Restriction.ZEROS
            ):
                values[name] = np.array(bool(index >> flags % 3 & 1))
                flags += 1
            else:
                values[name] = self._values.make(spec, shape, style(), restriction, rng)
        return values

    def completed(
        self, label: str, sample: Mapping[str, Array], layout: Layout, restriction: Restriction
    ) -> Trial:
        """A sample, with made-up values for any inputs that it lacks."""
        others = self.made_up(0, layout, restriction, {}).inputs
        given = {name: value for name, value in sample.items() if name not in self.held}
        return Trial(label, others | given, is_sample=True)


def _keeps_sample(spec: InputSpec, value: Array, restriction: Restriction) -> bool:
    is_main_data = spec.dtype.kind == "f" and value.size > 16
    # A generator's prompt decides when it stops, and yet any other prompt will do.
    are_tokens = spec.usage.index_bound and value.size > 1
    steers = (spec.usage.sets_sizes or spec.usage.steers_loop) and not are_tokens
    return not is_main_data and restriction >= (
        Restriction.NONE if steers else Restriction.SMALL_INTEGERS
    )


def _first_values(value: Array) -> str:
    shown = ", ".join(f"{item!s:.20}" for item in value.flat[:4])
    return f"{shown}, ..." if value.size > 4 else shown
