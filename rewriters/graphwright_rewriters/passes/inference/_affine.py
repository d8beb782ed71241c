"""Ops that scale and shift a tensor by constants, and when two of them may become one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_DOUBLE, DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._facts import Facts

FLOATS: dict[int, type[np.float32 | np.float64]] = {DT_FLOAT: np.float32, DT_DOUBLE: np.float64}

_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_ARITHMETIC = ("Mul", "RealDiv", "Add", "AddV2", "Sub")
# How far a value on the way may lie outside the range between the first one and the last.
_MAX_DETOUR = 2.0**16
# A shift this much smaller than the one that it joins is an epsilon, and would lose most digits.
_EPSILON_RATIO = 2.0**-13


class UnsafeError(Exception):
    """A fold could change more than rounding. The message is the reason."""


class Affine(NamedTuple):
    """`x * scale + shift`, in float64. Both broadcast against `x` without changing its shape."""

    scale: Array
    shift: Array | None
    largest: Array
    """The largest magnitude that the scale has had after any step, and at least 1."""
    smallest: Array

    def then(self, step: Affine, dtype: int) -> Affine:
        """This followed by another step."""
        parts = [p for p in (self.scale, self.shift, step.scale, step.shift) if p is not None]
        if np.broadcast(*parts).size > max(part.size for part in parts):
            raise UnsafeError("its constants vary along other axes than those before it")
        scale = self.scale * step.scale
        largest = np.maximum(self.largest, abs(scale))
        smallest = np.minimum(self.smallest, abs(scale))
        if (largest > np.maximum(abs(scale), 1) * _MAX_DETOUR).any() or (
            smallest < np.minimum(abs(scale), 1) / _MAX_DETOUR
        ).any():
            raise UnsafeError("it undoes a scale that may overflow or underflow")
        shift = step.shift
        if self.shift is not None:
            scaled = self.shift * step.scale
            shift = scaled if shift is None else _joined(scaled, shift, dtype)
        return _checked(Affine(scale, shift, largest, smallest), dtype)


class Step(NamedTuple):
    node: Node
    data: Tensor
    affine: Affine

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.node.inputs if tensor != self.data]


def read_step(node: Node, facts: Facts) -> Step | None:
    """The node as a scale and shift. None if it is something else."""
    if node.op not in (*_ARITHMETIC, "BiasAdd", *_BATCH_NORMS) or not facts.is_plain(node):
        return None
    variable = [slot for slot, tensor in enumerate(node.inputs) if not facts.constant_path(tensor)]
    may_be_second = node.op in _ARITHMETIC and node.op != "RealDiv"
    if variable != [0] and not (variable == [1] and may_be_second):
        return None
    dtype, data = node.attr("T"), node.inputs[variable[0]]
    if dtype not in FLOATS:
        return None
    found = [facts.constant(tensor) for tensor in node.inputs if tensor != data]
    constants = [c.astype(np.float64) for c in found if c is not None and c.dtype.kind == "f"]
    if len(constants) < len(found) or not all(constant.size for constant in constants):
        return None
    shape = facts.shape(data)
    if node.op in _ARITHMETIC:
        scale, shift = _arithmetic(node.op, constants[0], data_is_first=variable == [0])
    else:
        scale, shift = _per_channel(node, constants, shape)
    if not all(_keeps_shape(part, shape) for part in (scale, shift) if part is not None):
        raise UnsafeError("its constant may broadcast the tensor to another shape")
    affine = Affine(scale, shift, np.maximum(abs(scale), 1), np.minimum(abs(scale), 1))
    return Step(node, data, _checked(affine, dtype))


def varying_axes(value: Array) -> list[int]:
    """The axes that are longer than 1, counted from the end as broadcasting does."""
    return [axis for axis in range(-value.ndim, 0) if value.shape[axis] != 1]


def _arithmetic(op: str, constant: Array, *, data_is_first: bool) -> tuple[Array, Array | None]:
    if op in ("Mul", "RealDiv"):
        return np.asarray(constant if op == "Mul" else 1 / constant), None
    if op != "Sub":
        return np.array(1.0), constant
    return (np.array(1.0), np.asarray(-constant)) if data_is_first else (np.array(-1.0), constant)


def _per_channel(node: Node, constants: list[Array], shape: Shape | None) -> tuple[Array, Array]:
    if node.op in _BATCH_NORMS:
        if node.attr("is_training", True):
            raise UnsafeError("it normalises by the statistics of the batch, as in training")
        read = [use.tensor for use in node.uses]
        if node in node.scope.pinned:
            read += [tensor for tensor in node.scope.graph.outputs if tensor.node is node]
        if any(tensor.port for tensor in read):
            raise UnsafeError("its statistics are read too")
    channels_first = node.attr("data_format", b"").startswith(b"NC")
    if shape is None or len(shape) < 2:
        raise UnsafeError("the rank of its input is not known")
    channels = shape[1 if channels_first else -1]
    if any(constant.shape != (channels,) for constant in constants):
        raise UnsafeError("its input is not known to have as many channels as its constants")
    trailing = (1,) * (len(shape) - 2) * channels_first
    constants = [constant.reshape(-1, *trailing) for constant in constants]
    if node.op == "BiasAdd":
        return np.array(1.0), constants[0]
    gain, offset, mean, variance = constants
    scale = gain / np.sqrt(variance + node.attr("epsilon", np.nan))
    return scale, offset - mean * scale


def _keeps_shape(constant: Array, shape: Shape | None) -> bool:
    if shape is None:
        return constant.ndim == 0
    return constant.ndim <= len(shape) and all(
        constant.shape[axis] == shape[axis] for axis in varying_axes(constant)
    )


def _joined(first: Array, second: Array, dtype: int) -> Array:
    total = np.asarray(first + second)
    rounded = FLOATS[dtype]
    vanishes = (second != 0) & (total.astype(rounded) == np.asarray(first).astype(rounded))
    if vanishes.any() or (second.any() and (abs(second) <= abs(first) * _EPSILON_RATIO).all()):
        raise UnsafeError("its small shift would be lost in the larger one before it")
    if first.any() and (abs(total) <= abs(first) * _EPSILON_RATIO).all():
        raise UnsafeError("it undoes a shift that rounds the values")
    return total


def _checked(affine: Affine, dtype: int) -> Affine:
    limits = np.finfo(FLOATS[dtype])
    if not ((abs(affine.scale) >= limits.tiny) & (abs(affine.scale) <= limits.max)).all():
        raise UnsafeError("its scale is zero, not finite, or out of range")
    if affine.shift is not None and not (abs(affine.shift) <= limits.max).all():
        raise UnsafeError("its shift is not finite, or out of range")
    return affine
