"""Ops that scale and shift a tensor by constants, and when two of them may become one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_DOUBLE, DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.traits import BATCH_NORM_OPS, SCALE_OPS, SUM_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting import DeclinedError, Facts
from graphwright_rewriters.rewriting.rules import gives_later_outputs

FLOATS: dict[int, type[np.float32 | np.float64]] = {DT_FLOAT: np.float32, DT_DOUBLE: np.float64}

_ARITHMETIC = SCALE_OPS | SUM_OPS
STEP_OPS = _ARITHMETIC | BATCH_NORM_OPS | {"BiasAdd", "BatchNormWithGlobalNormalization"}
_ONE = np.array(1.0)
_RANGES = {
    dtype: (float(np.finfo(kind).tiny), float(np.finfo(kind).max)) for dtype, kind in FLOATS.items()
}
# How far a value on the way may lie outside the range between the first one and the last.
_MAX_DETOUR = 2.0**16
# A shift this much smaller than the one that it joins is an epsilon, and would lose most digits.
EPSILON_RATIO = 2.0**-13


class Affine(NamedTuple):
    """`x * scale + shift`, in float64. Both broadcast against `x` without changing its shape."""

    scale: Array
    shift: Array | None
    scales: bool
    """Whether the scale is anything but 1."""
    extremes: tuple[Array, Array] | None = None
    """The least and the greatest magnitude that the scale had before its last step, and 1."""

    def then(self, step: Affine, dtype: int) -> Affine:
        """This followed by another step."""
        parts = [p for p in (self.scale, self.shift, step.scale, step.shift) if p is not None]
        shapes = {part.shape for part in parts} - {()}
        if len(shapes) > 1 and np.broadcast(*parts).size > max([part.size for part in parts]):
            raise DeclinedError("its constants vary along other axes than those before it")
        scale, shift, scales, extremes = self
        if step.scale is not _ONE:
            if scale is _ONE:
                scale, scales = step.scale, step.scales
            else:
                scale, extremes = self._scaled(step.scale, dtype)
                scales = _any(scale != 1)
            shift = None if shift is None else shift * step.scale
        if step.shift is not None:
            shift = step.shift if shift is None else _joined(shift, step.shift, dtype)
        if shift is not step.shift and shift is not self.shift:
            checked_shift(shift, dtype)
        return Affine(scale, shift, scales, extremes)

    def _scaled(self, factor: Array, dtype: int) -> tuple[Array, tuple[Array, Array]]:
        before, scale = abs(self.scale), _checked_scale(self.scale * factor, dtype)
        smallest, largest = self.extremes or (_ONE, _ONE)
        smallest, largest = np.minimum(smallest, before), np.maximum(largest, before)
        size = abs(scale)
        if _any(largest > np.maximum(size, 1) * _MAX_DETOUR) or _any(
            smallest < np.minimum(size, 1) / _MAX_DETOUR
        ):
            raise DeclinedError("it undoes a scale that may overflow or underflow")
        return scale, (smallest, largest)


class AffineStep(NamedTuple):
    node: Node
    data: Tensor
    affine: Affine


def read_step(node: Node, facts: Facts) -> AffineStep | None:
    """The node as a scale and shift. None if it is something else."""
    if node.op not in STEP_OPS or not facts.is_plain(node):
        return None
    found = [facts.constant(tensor) for tensor in node.inputs]
    variable = [slot for slot, value in enumerate(found) if value is None]
    may_be_second = node.op in _ARITHMETIC and node.op != "RealDiv"
    if variable != [0] and not (variable == [1] and may_be_second):
        return None
    dtype, data = (node.output_dtypes or [0])[0], node.inputs[variable[0]]
    if dtype not in FLOATS or facts.constant_path(data):
        return None
    constants = [
        c.astype(np.float64) for c in found if c is not None and c.dtype.kind == "f" and c.size
    ]
    if len(constants) < len(found) - 1:
        return None
    # One number fits any shape.
    shape = facts.shape(data) if constants[0].ndim or node.op not in _ARITHMETIC else None
    if node.op in _ARITHMETIC:
        scale, shift = _arithmetic(node.op, constants[0], data_is_first=variable == [0])
    else:
        scale, shift = _per_channel(node, constants, shape)
    for part in (scale, shift):
        if part is not None and part.ndim and not _keeps_shape(part, shape):
            raise DeclinedError("its constant may broadcast the tensor to another shape")
    scales = scale is not _ONE and _any(_checked_scale(scale, dtype) != 1)
    return AffineStep(node, data, Affine(scale, checked_shift(shift, dtype), scales))


def varying_axes(value: Array) -> list[int]:
    """The axes that are longer than 1, counted from the end as broadcasting does."""
    return [axis for axis, size in enumerate(value.shape, -value.ndim) if size != 1]


def _arithmetic(op: str, constant: Array, *, data_is_first: bool) -> tuple[Array, Array | None]:
    if op in SCALE_OPS:
        return np.asarray(constant if op == "Mul" else 1 / constant), None
    if op != "Sub":
        return _ONE, constant
    return (_ONE, np.asarray(-constant)) if data_is_first else (np.array(-1.0), constant)


def _per_channel(node: Node, constants: list[Array], shape: Shape | None) -> tuple[Array, Array]:
    if node.op in BATCH_NORM_OPS:
        if node.attr("is_training", True):
            raise DeclinedError("it normalises by the statistics of the batch, as in training")
        if gives_later_outputs(node):
            raise DeclinedError("its statistics are read too")
    channels_first = node.attr("data_format", b"").startswith(b"NC")
    if shape is None or len(shape) < 2:
        raise DeclinedError("the rank of its input is not known")
    channels = shape[1 if channels_first else -1]
    if any(constant.shape != (channels,) for constant in constants):
        raise DeclinedError("its input is not known to have as many channels as its constants")
    trailing = (1,) * (len(shape) - 2) * channels_first
    constants = [constant.reshape(-1, *trailing) for constant in constants]
    if node.op == "BiasAdd":
        return _ONE, constants[0]
    if node.op in BATCH_NORM_OPS:
        (gain, offset, mean, variance), epsilon = constants, node.attr("epsilon", np.nan)
    else:
        (mean, variance, offset, gain), epsilon = constants, node.attr("variance_epsilon", np.nan)
        gain = gain if node.attr("scale_after_normalization") else _ONE
    scale = gain / np.sqrt(variance + epsilon)
    return scale, offset - mean * scale


def _keeps_shape(constant: Array, shape: Shape | None) -> bool:
    if shape is None or constant.ndim > len(shape):
        return False
    return all(constant.shape[axis] == shape[axis] for axis in varying_axes(constant))


def _joined(first: Array, second: Array, dtype: int) -> Array:
    total = np.asarray(first + second)
    rounded, epsilon = FLOATS[dtype], abs(first) * EPSILON_RATIO
    vanishes = (second != 0) & (total.astype(rounded) == np.asarray(first).astype(rounded))
    if _any(vanishes) or (_any(second) and not _any(abs(second) > epsilon)):
        raise DeclinedError("its small shift would be lost in the larger one before it")
    if _any(first) and not _any(abs(total) > epsilon):
        raise DeclinedError("it undoes a shift that rounds the values")
    return total


def _checked_scale(scale: Array, dtype: int) -> Array:
    size, (least, most) = abs(scale), _RANGES[dtype]
    if np.count_nonzero((size >= least) & (size <= most)) < size.size:
        raise DeclinedError("its scale is zero, not finite, or out of range")
    return scale


def checked_shift(shift: Array | None, dtype: int) -> Array | None:
    if shift is not None and np.count_nonzero(abs(shift) <= _RANGES[dtype][1]) < shift.size:
        raise DeclinedError("its shift is not finite, or out of range")
    return shift


def _any(values: Array) -> bool:
    """The method of this name takes four times as long on a small array."""
    return bool(np.count_nonzero(values))
