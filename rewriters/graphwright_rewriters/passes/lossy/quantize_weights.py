from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_QUINT8

from graphwright_rewriters.graph import Graph, Node, Scope
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.lossy._base import RoundingPass
from graphwright_rewriters.rewriting import Builder, New, option

_STEPS = 255
_LEAST_A_CHANNEL = 8
# A range takes 64 bits. Each bit that those add to an element has to buy this much of a bit.
_BITS_A_RANGE, _WORTH_OF_A_BIT = 64, 1 / 8


@dataclass(frozen=True)
class QuantizeWeights(RoundingPass):
    """Store each large float32 weight in 8 bits, or as float16.

    A `Dequantize` or a `Cast` takes the weight's name, and the model still computes in float32. An
    8-bit weight has a range for each channel, along whichever axis is closest, or else just one.
    For a `.tflite` output, the file is quantized after it has been converted: 8 bits are then
    TFLite's dynamic-range quantization. The result is [approximate](accuracy.md).

    It leaves masks, the statistics of batch norms, and functions that XLA compiles. Run it after
    `inference` or `serving`, which fold those statistics away.
    """

    name = "quantize_weights"
    counts_as = "weights quantized"

    dtype: str = option("int8", "`int8` or `float16`.")
    minimum_size: int = option(1024, "Leave the weights with fewer elements.", minimum=0)
    per_channel: bool = option(True, "False gives one range, for OpenCV and TensorFlow before 2.1.")

    def __post_init__(self) -> None:
        if self.dtype not in ("int8", "float16"):
            raise ValueError(f"dtype must be int8 or float16, not {self.dtype!r}")

    def scopes(self, graph: Graph) -> list[Scope]:
        compiled = functions_set_apart(graph)
        scopes = [] if graph.findings.is_converted else graph.scopes()
        return [scope for scope in scopes if scope.name not in compiled]

    def least_elements(self) -> int:
        return self.minimum_size

    def rounded(self, value: Array) -> Array:
        if self.dtype == "float16":
            return value.astype(np.float16).astype(np.float32)
        grid = self._grid(value)
        return np.asarray(grid.least + grid.indices(value) * grid.step, np.float32)

    def stored(self, node: Node, value: Array) -> New | str:
        build = Builder(node)
        if is_compiled(node.proto):
            return "it is compiled by XLA or replicated"
        if self.dtype == "float16":
            halved = build.constant(value.astype(np.float16), role="float16")
            return build.op("Cast", halved, DstT=DT_FLOAT)
        grid = self._grid(value)
        shape = () if grid.axis is None else (-1,)
        ends = {"min": grid.least, "max": grid.least + _STEPS * grid.step}
        inputs = [
            build.constant(grid.indices(value), DT_QUINT8, "quantized"),
            *(build.constant(end.reshape(shape), DT_FLOAT, role) for role, end in ends.items()),
        ]
        # On this grid the modes agree. Old readers know only the first, which takes no axis.
        if grid.axis is None:
            return build.op("Dequantize", *inputs, mode="MIN_FIRST")
        return build.op("Dequantize", *inputs, mode="MIN_COMBINED", axis=grid.axis)

    def _grid(self, value: Array) -> _Grid:
        whole = _Grid.along(value, None)
        axes = [
            a for a, size in enumerate(value.shape) if 1 < size <= value.size / _LEAST_A_CHANNEL
        ]

        def lost_bits(grid: _Grid) -> float:
            # What follows may scale a small channel up, so each counts by its own precision.
            coarseness = np.log2(np.maximum(grid.step, whole.step / 2**12)).mean()
            return float(coarseness + _WORTH_OF_A_BIT * _BITS_A_RANGE * grid.step.size / value.size)

        grids = [_Grid.along(value, axis) for axis in axes if self.per_channel]
        return min([whole, *grids], key=lost_bits)


class _Grid(NamedTuple):
    """256 values for each channel. They are multiples of its step, so that zero is among them."""

    axis: int | None
    least: Array
    step: Array

    @classmethod
    def along(cls, value: Array, axis: int | None) -> _Grid:
        others = tuple(other for other in range(value.ndim) if other != axis)
        low, high = value.min(others, keepdims=True), value.max(others, keepdims=True)
        finest = np.maximum(np.maximum(-low, high) * 2**-16, np.float32(2**-100))
        step = np.maximum((high - low) / (_STEPS - 1), finest)
        return cls(axis, np.floor(low / step) * step, step)

    def indices(self, value: Array) -> Array:
        found: Array = np.rint((value - self.least) / self.step).clip(0, _STEPS).astype(np.uint8)
        return found
