"""The sets of inputs on which the models are compared."""

from __future__ import annotations

import io
import itertools
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphwright_rewriters.graph.tensors import format_shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.composites import Composite
from graphwright_rewriters.inputs.layouts import (
    Layout,
    fill,
    rank_guesses,
    repaired,
    size_guesses,
)
from graphwright_rewriters.inputs.values import (
    MILD_STYLES,
    InputSpec,
    Restriction,
    Style,
    ValueMaker,
)

# A short run has every style once. The first two trials try both values of a flag.
_STYLES = (Style.NORMAL, *(style for style in Style if style not in MILD_STYLES), Style.NORMAL)
_ORDINARY_STYLES = (Style.NORMAL, Style.UNIT, *MILD_STYLES)
FEW_TRIALS = 4
"""Normal values with each value of a flag, ties, and small values, which show a lost epsilon."""
NORMAL_TRIALS = tuple(index for index, style in enumerate(_STYLES) if style is Style.NORMAL)
SHORT_RUN = len(_STYLES)
LONG_RUN = 3 * len(_STYLES)
MILD_RUN = 6 * len(MILD_STYLES)

LENGTHS_SUFFIX = "#lengths"
"""Marks the array that gives the lengths of strings, whose trailing zero bytes NumPy drops."""

_LAYOUTS_WANTED = 3
_INPUTS_DESCRIBED = 4


def style_of(index: int) -> Style:
    return _STYLES[index % len(_STYLES)]


def ordinary_trials(count: int) -> list[int]:
    """The numbers of the first trials whose values are of a size that real ones may well have."""
    numbers = (index for index in itertools.count() if style_of(index) in _ORDINARY_STYLES)
    return list(itertools.islice(numbers, count))


@dataclass(frozen=True)
class Trial:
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

    def to_npz(self) -> bytes:
        """The inputs as a sample, from which they are read back exactly."""
        content = io.BytesIO()
        # `numpy.savez` would take an input that is named `file` for its own argument.
        with zipfile.ZipFile(content, "w") as archive:
            for name, value in self.inputs.items():
                for key, array in _storable(name, value).items():
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
        return content.getvalue()


class TrialMaker:
    """Makes up inputs, around what the user holds fixed or gives as samples."""

    def __init__(
        self,
        inputs: Mapping[str, InputSpec],
        held: Mapping[str, Array],
        values: ValueMaker,
        seed: int,
        composites: Sequence[Composite] = (),
    ) -> None:
        self._inputs = inputs
        self._held = held
        self._values = values
        self._seed = seed
        self._composites = composites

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
        for composite in self._composites:
            # Ids and their weights have to have the same rows, so each draws the same numbers.
            parts, count = composite.structure(
                layout[composite.extent.name],
                np.random.default_rng([self._seed, index]),
                is_even=restriction >= Restriction.ZEROS_AND_ONES,
            )
            values |= parts
            layout[composite.values.name] = (count, *layout[composite.values.name][1:])
        flags = 0
        for name, spec in self._inputs.items():
            shape = layout[name]
            good = known_good.get(name)
            if name in values:
                continue
            if name in self._held:
                held = self._held[name]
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
        given = {name: value for name, value in sample.items() if name not in self._held}
        return Trial(label, others | given, is_sample=True)

    def find_layouts(
        self,
        sample: Mapping[str, Array],
        model_sizes: list[int],
        score: Callable[[Layout], float],
        last_error: Callable[[], str],
    ) -> list[Layout]:
        """The layouts that score best. 1 is the most that one can score, and 0 means it fails."""
        scored: list[tuple[float, Layout]] = []
        free = [spec for name, spec in self._inputs.items() if name not in self._held]

        def with_repairs(layout: Layout) -> Iterator[Layout]:
            yield layout
            if scored[-1][1] == layout and scored[-1][0] < 1:
                yield from repaired(free, layout, last_error())

        candidates = map(with_repairs, self._candidates(sample, model_sizes, scored))
        for layout in itertools.chain.from_iterable(candidates):
            if all(layout != seen for _, seen in scored):
                scored.append((score(layout), layout))
                if sum(points == 1 for points, _ in scored) == _LAYOUTS_WANTED:
                    break
        best = max((points for points, _ in scored), default=0)
        return [layout for points, layout in scored if points == best > 0][:_LAYOUTS_WANTED]

    def _candidates(
        self,
        sample: Mapping[str, Array],
        model_sizes: list[int],
        scored: list[tuple[float, Layout]],
    ) -> Iterator[Layout]:
        inputs = [*self._inputs.values(), *(composite.extent for composite in self._composites)]
        held = {
            name: value.shape
            for name, value in self._held.items()
            if value.ndim or self._inputs[name].shape is None
        }
        given = {name: value.shape for name, value in sample.items()} | held
        guesses = [guess | held for guess in rank_guesses(inputs)]
        sizes = list(size_guesses(inputs, model_sizes))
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


def _keeps_sample(spec: InputSpec, value: Array, restriction: Restriction) -> bool:
    is_main_data = spec.dtype.kind == "f" and value.size > 16
    # A generator's prompt decides when it stops, and yet any other prompt will do.
    are_tokens = spec.usage.index_bound and value.size > 1
    steers = (spec.usage.sets_sizes or spec.usage.steers_loop) and not are_tokens
    return not is_main_data and restriction >= (
        Restriction.NONE if steers else Restriction.SMALL_INTEGERS
    )


def _storable(name: str, value: Array) -> dict[str, Array]:
    if value.dtype.kind == "O":
        lengths = np.vectorize(len, [np.int64])(value)
        ends_in_zero = any(item.endswith(b"\0") for item in value.flat)
        return {name: value.astype(bytes)} | (
            {name + LENGTHS_SUFFIX: lengths} if ends_in_zero else {}
        )
    if value.dtype.names:  # A quantized type is a record of one integer.
        return {name: value.view(value.dtype[0])}
    # NumPy's format has no bfloat16, float8 or int4.
    return {name: value if value.dtype.isbuiltin == 1 else value.astype(np.float32)}


def _first_values(value: Array) -> str:
    shown = ", ".join(f"{item!s:.20}" for item in value.flat[:4])
    return f"{shown}, ..." if value.size > 4 else shown
