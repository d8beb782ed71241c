"""The 256 values that an 8-bit weight may have."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphwright_rewriters.graph.values import Array

STEPS = 255
_LEAST_A_CHANNEL = 8
# A range takes 64 bits. Each bit that those add to an element has to buy this much of a bit.
_BITS_A_RANGE, _WORTH_OF_A_BIT = 64, 1 / 8


class Grid(NamedTuple):
    """256 values for each channel. They are multiples of its step, so that zero is among them."""

    axis: int | None
    least: Array
    step: Array

    @classmethod
    def along(cls, value: Array, axis: int | None) -> Grid:
        others = tuple(other for other in range(value.ndim) if other != axis)
        low, high = value.min(others, keepdims=True), value.max(others, keepdims=True)
        finest = np.maximum(np.maximum(-low, high) * 2**-16, np.float32(2**-100))
        step = np.maximum((high - low) / (STEPS - 1), finest)
        return cls(axis, np.floor(low / step) * step, step)

    def indices(self, value: Array) -> Array:
        found: Array = np.rint((value - self.least) / self.step).clip(0, STEPS).astype(np.uint8)
        return found

    def parts(self, value: Array) -> dict[str, Array]:
        """By role: the first times the second, plus the third, is the rounded value."""
        return {"quantized": self.indices(value), "step": self.step, "min": self.least}


def closest_grid(value: Array) -> Grid:
    whole = Grid.along(value, None)
    axes = [a for a, size in enumerate(value.shape) if 1 < size <= value.size / _LEAST_A_CHANNEL]

    def lost_bits(grid: Grid) -> float:
        # What follows may scale a small channel up, so each counts by its own precision.
        coarseness = np.log2(np.maximum(grid.step, whole.step / 2**12)).mean()
        return float(coarseness + _WORTH_OF_A_BIT * _BITS_A_RANGE * grid.step.size / value.size)

    return min([whole, *(Grid.along(value, axis) for axis in axes)], key=lost_bits)
