"""A layer's weights in int8, with a scale for each output channel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphwright_rewriters.graph.context import Encoding
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.precision._layers import FloatLayer

LARGEST_WEIGHT = 127


class Int8Weights(NamedTuple):
    values: Array
    scales: Array
    sums: Array
    """Those of each output's values."""
    bias_at_mean: Array
    """The exact layer's result where each input channel is at its mean."""
    sums_at_mean: Array
    """What the values make of such an input, in its steps."""


def int8_weights(layer: FloatLayer, data: Encoding) -> Int8Weights:
    """The steps of the data's channels move into the weights."""
    columns = as_columns(layer, layer.weights * data.steps[:, None])
    scales = scales_of(columns)
    values = np.rint(columns / scales)
    means = np.broadcast_to(data.means / data.steps, layer.weights.shape[:3])
    means = means.reshape(len(columns), -1)

    def at_mean(matrix: Array) -> Array:
        return np.asarray((matrix * means).sum(0) if layer.is_depthwise else means[:, 0] @ matrix)

    return Int8Weights(
        values.astype(np.int8).reshape(layer.weights.shape),
        scales,
        values.sum(0),
        layer.bias + at_mean(columns),
        at_mean(values),
    )


def as_columns(layer: FloatLayer, weights: Array) -> Array:
    """A column for each output, in the order in which the kernel sums."""
    return weights.reshape(-1, len(layer.bias))


def scales_of(columns: Array) -> Array:
    """Such that no two neighbours add up to more than one weight may be.

    Without VNNI, a processor adds the products of two neighbours in 16 bits, and saturates. This
    bound costs about half a bit, and gives the same sums on every processor.
    """
    sizes = (np.abs(part).max(0, initial=0) for part in (columns, columns[1:] + columns[:-1]))
    largest = np.maximum(*sizes)
    return np.asarray(np.maximum(largest, largest.max() * 2**-16 or 1) / LARGEST_WEIGHT)
