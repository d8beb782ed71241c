"""Made-up values. Inputs from [0, 1) hide most faults, so each trial has a style of its own."""

from __future__ import annotations

import base64
import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.random import Generator
from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.tensors import Shape, format_shape, merge_shapes
from graphwright_rewriters.graph.values import Array, constant
from graphwright_rewriters.inputs.strings import make_strings
from graphwright_rewriters.inputs.usage import Usage

_SETTING_ELEMENTS = 4
_MAX_WORDS = 1 << 20


class Style(enum.Enum):
    """The distribution from which values are drawn."""

    NORMAL = "normal"
    TIES = "0, 1, -1 and ties"
    SMALL = "small"
    LARGE = "large"
    NON_FINITE = "some NaN and infinite"
    CONSTANTS = "the model's own constants"
    PIXELS = "between 0 and 255"
    UNIT = "between 0 and 1"
    HUGE = "some huge"
    FRACTIONS = "between 0.4 and 0.9"
    ABOVE_ONE = "between 1.1 and 2"
    TINY = "small and positive"
    DIAGONAL = "near the identity matrix"


MILD_STYLES = (Style.FRACTIONS, Style.ABOVE_ONE, Style.TINY, Style.DIAGONAL)
"""For models that make NaN of the others: a logarithm, an `acosh`, a Cholesky factor."""
_EXTREME_STYLES = (Style.LARGE, Style.NON_FINITE, Style.HUGE)


class Restriction(enum.IntEnum):
    """How far to narrow the values, when the original fails on bolder ones."""

    NONE = 0
    SMALL_INTEGERS = 1
    ZEROS_AND_ONES = 2
    """From here, an input of a few floats is taken for a setting, such as a rate, and is mild."""
    ONES = 3
    ZEROS = 4


@dataclass(frozen=True)
class InputSpec:
    """An input of a model: what it takes, and what the model does with it."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    alias: str = ""
    """Its key in a signature."""
    has_default: bool = False
    usage: Usage = field(default_factory=Usage)

    @property
    def key(self) -> str:
        """The name by which its callers know it."""
        return self.alias or self.name

    @property
    def is_string(self) -> bool:
        return self.dtype.kind == "O"

    @property
    def likely_shape(self) -> Shape | None:
        """Its shape, narrowed by any that the model's weights give it."""
        implied = self.usage.likely_shape
        return (implied and merge_shapes(self.shape, implied)) or self.shape

    def shape_misfit(self, other: Shape | None, *, may_narrow: bool) -> str:
        """How an input of that shape fails to take all that this one does, if it does."""
        if other is None:
            return ""
        merged = merge_shapes(self.shape, other)
        if merged is not None and (merged == self.shape or may_narrow):
            return ""
        own = format_shape(self.shape) or "any shape"
        return f"the input takes only the shape {format_shape(other)}, not {own}"


class ValueMaker:
    """Draws random tensors, also from the numbers and words that the graphs hold."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        constants = (
            constant(Tensor(node), _MAX_WORDS if node.attr("dtype") == DT_STRING else 1)
            for graph in graphs
            for node in graph.with_op("Const")
        )
        numbers = {0.0, 1.0}
        words: set[bytes] = set()
        for value in constants:
            if value is not None and value.dtype.kind == "O":
                words.update(value.ravel())
            elif value is not None and value.size == 1 and value.dtype.kind in "fi":
                numbers.add(float(value.item()))
        # Thresholds are constants, and only an exact hit tells `>` from `>=`.
        self._numbers = np.array(sorted(n for n in numbers if abs(n) < 1e6))
        self._vocabulary = sorted(words)

    def make(
        self,
        spec: InputSpec,
        shape: tuple[int, ...],
        style: Style,
        restriction: Restriction,
        rng: Generator,
    ) -> Array:
        dtype = spec.dtype
        if dtype.kind == "O":
            strings = make_strings(math.prod(shape), spec.usage.parser, self._vocabulary, rng)
            encoded = map(base64.urlsafe_b64encode, strings) if spec.usage.is_base64 else strings
            return np.array(list(encoded), object).reshape(shape)
        is_plain = style not in _EXTREME_STYLES and restriction < Restriction.ONES
        if "mask" in spec.key.lower() and is_plain and not dtype.names:
            # Models add -10,000 times a mask to their scores. Beside a few times that, a score's
            # rounding is a rare and large jump, which the measure of noise would miss.
            return _mask(shape, rng).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.5)
        if dtype.names:  # A quantized type is a record of one integer.
            return self._integers(Usage(), dtype[0], shape, style, restriction, rng).view(dtype)
        if not is_float(dtype) or spec.usage.index_bound:
            integer_type = np.dtype(np.int64) if is_float(dtype) else dtype
            integers = self._integers(spec.usage, integer_type, shape, style, restriction, rng)
            return integers.astype(dtype)
        is_setting = math.prod(shape) <= _SETTING_ELEMENTS
        if (
            is_setting and (spec.usage.sets_sizes or restriction >= Restriction.ZEROS_AND_ONES)
        ) or (spec.usage.steers_loop and restriction > Restriction.NONE):
            return np.asarray(rng.uniform(*_MILD_RANGES[Style.FRACTIONS], shape), dtype)
        if style is Style.NON_FINITE and spec.usage.is_max_pooled:
            style = Style.NORMAL
        values = self._floats(dtype, shape, style, rng)
        if dtype.kind == "c":
            values = values + 1j * rng.normal(size=shape)
        return np.asarray(values).astype(dtype)

    def _floats(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], style: Style, rng: Generator
    ) -> Array:
        normal = np.asarray(rng.normal(size=shape))
        match style:
            case Style.TIES:
                return np.asarray(rng.choice([0, 0, 1, 1, -1, 0.5, 2], shape))
            case Style.UNIT | Style.PIXELS:
                return np.asarray(rng.random(shape) * (255 if style is Style.PIXELS else 1))
            case Style.LARGE | Style.SMALL:
                return normal * (300 if style is Style.LARGE else 1e-3)
            case Style.FRACTIONS | Style.ABOVE_ONE | Style.TINY:
                return np.asarray(rng.uniform(*_MILD_RANGES[style], shape))
            case Style.DIAGONAL:
                rows, columns = (1, 1, *shape)[-2:]
                diagonal = np.eye(rows, columns) if len(shape) > 1 else 1
                return np.asarray(diagonal + rng.uniform(0.1, 0.5, shape) / max(columns, 1))
            case Style.CONSTANTS:
                return np.asarray(rng.choice(self._numbers, shape))
            case Style.NON_FINITE:
                return _sprinkle(normal, [np.nan, np.inf, -np.inf], rng)
            case Style.HUGE:
                # The square of this overflows, and a product with any likely weight does not.
                huge = float(ml_dtypes.finfo(dtype).max) ** 0.52
                return _sprinkle(normal, [huge, -huge], rng)
        return normal

    def _integers(
        self,
        usage: Usage,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        style: Style,
        restriction: Restriction,
        rng: Generator,
    ) -> Array:
        limits = ml_dtypes.iinfo(dtype)
        if restriction >= Restriction.ZEROS_AND_ONES:
            low, high = int(restriction == Restriction.ONES), int(restriction != Restriction.ZEROS)
        elif restriction == Restriction.SMALL_INTEGERS or usage.sets_sizes or usage.steers_loop:
            low, high = int(style is not Style.TIES), 6
        elif usage.index_bound:
            low, high = 0, usage.index_bound - 1
        elif style is Style.CONSTANTS:
            drawn = np.clip(rng.choice(self._numbers, shape), limits.min, limits.max)
            return np.asarray(drawn).astype(dtype)
        else:
            low, high = _INTEGER_RANGES.get(style, (0, 255) if limits.max == 255 else (-9, 9))
        high = min(high, limits.max, (usage.index_bound or high + 1) - 1)
        low = min(max(low, limits.min), high)
        values = np.asarray(rng.integers(low, high, shape, endpoint=True))
        return (_sprinkle(values, [low, high], rng) if values.size > 4 else values).astype(dtype)


_MILD_RANGES = {Style.FRACTIONS: (0.4, 0.9), Style.ABOVE_ONE: (1.1, 2), Style.TINY: (1e-3, 1e-2)}
_INTEGER_RANGES = {
    Style.TIES: (-1, 2),
    Style.UNIT: (0, 1),
    Style.SMALL: (0, 4),
    Style.PIXELS: (0, 255),
    Style.LARGE: (-100_000, 100_000),
    Style.HUGE: (-(2**40), 2**40),
}


def _mask(shape: tuple[int, ...], rng: Generator) -> Array:
    """Ones and zeros, with a one at the start of each row."""
    mask = np.asarray(rng.random(shape) < 0.7)
    if shape:
        mask[..., :1] = True
    return mask


def _sprinkle(values: Array, specials: list[Any], rng: Generator) -> Array:
    """Put each special value in one place. Any more, and they would swamp every output."""
    places = rng.choice(values.size, min(values.size, len(specials)), replace=False)
    values.flat[places] = rng.permutation(specials)[: len(places)]
    return values
