"""Ops that are linear in constant weights, and which axis of the weights each channel meets."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.traits import PRODUCT_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._affine import varying_axes
from graphwright_rewriters.rewriting import Builder, DeclinedError, Facts, New, Value
from graphwright_rewriters.rewriting.facts import SMALL_ELEMENTS

# The rank of each op's filter.
_CONVOLUTIONS = {"Conv2D": 4, "Conv3D": 5, "DepthwiseConv2dNative": 4}
_TRANSPOSED_CONVOLUTIONS = {"Conv2DBackpropInput": 4, "Conv3DBackpropInputV2": 5}
_PRODUCTS = PRODUCT_OPS | {"BatchMatMulV3", "Einsum"}
LINEAR_OPS = frozenset({*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS, *_PRODUCTS})
_OUT_OF_RANGE = "the scaled weights would overflow or underflow"
_EQUATION = re.compile(r"([a-zA-Z.]*),([a-zA-Z.]*)->([a-zA-Z.]*)")


class AxisMap(NamedTuple):
    """How the input or the output of an op lines up with its weights."""

    weight_shape: tuple[int, ...]
    """The shape in which to view the weights."""
    axes: dict[int, int]
    """The axis of that view for each axis of the tensor. Both count from the end."""

    def multiplier(self, scale: Array) -> Array | None:
        """A scale of the tensor as one of the weights, if it is one."""
        varying = varying_axes(scale)
        if any(
            axis not in self.axes or scale.shape[axis] != self.weight_shape[self.axes[axis]]
            for axis in varying
        ):
            return None
        targets = [self.axes[axis] for axis in varying]
        shape = [1] * len(self.weight_shape)
        for target in targets:
            shape[target] = self.weight_shape[target]
        if len(targets) > 1:
            scale = np.squeeze(scale).transpose(np.argsort(targets))
        return scale.reshape(shape)


class Linear(NamedTuple):
    node: Node
    data_slot: int
    weight_slot: int
    input: AxisMap
    output: AxisMap

    @property
    def weights(self) -> Tensor:
        return self.node.inputs[self.weight_slot]

    @property
    def data(self) -> Tensor:
        return self.node.inputs[self.data_slot]

    def on(self, data: Value, weights: Value, role: str = "rewritten") -> New:
        """The same op, on other data and weights."""
        inputs: list[Value] = list(self.node.inputs)
        inputs[self.data_slot], inputs[self.weight_slot] = data, weights
        return Builder.like(self.node, *inputs, role=role)

    def scaled_weights(
        self, side: AxisMap, scale: Array, facts: Facts, *, replaces_all: bool = False
    ) -> New:
        """`replaces_all` says that every reader of the weights is going to take the result."""
        multiplier = side.multiplier(scale)
        if multiplier is None:
            raise DeclinedError("its scale does not vary along the channels of the weights alone")
        if not replaces_all and not facts.is_sole_reader(self.weights):
            size = facts.constant_size(self.weights) or 0
            itemsize = tf.as_dtype(self.weights.dtype).size
            if size > SMALL_ELEMENTS or not facts.copies.take(size * itemsize):
                raise DeclinedError("the weights are shared, and too large to copy")
        weights = facts.weights(self.weights)
        if weights is None or weights.dtype.kind != "f":
            raise DeclinedError("the weights are damaged, or too large to spell out")
        try:
            with np.errstate(over="raise", under="raise"):
                scaled = weights.reshape(side.weight_shape) * multiplier.astype(weights.dtype)
        except FloatingPointError:
            scaled = _scaled_with_care(weights.reshape(side.weight_shape), multiplier)
        if not -np.inf < scaled.min() <= scaled.max() < np.inf:
            raise DeclinedError(_OUT_OF_RANGE)
        dtype = self.weights.dtype or 0
        return Builder(self.node).constant(scaled.reshape(weights.shape), dtype, "scaled_weights")


def _scaled_with_care(weights: Array, multiplier: Array) -> Array:
    """Underflow does no harm to a weight that was too small to count already."""
    scaled = np.asarray(weights * multiplier.astype(weights.dtype))
    tiny = np.finfo(weights.dtype).tiny
    if ((abs(scaled) < tiny) & (abs(weights) >= tiny)).any():
        raise DeclinedError(_OUT_OF_RANGE)
    return scaled


def read_linear(node: Node, facts: Facts) -> Linear | None:
    """The node as a linear op with constant weights. None if it is something else."""
    if node.op not in LINEAR_OPS or not facts.is_plain(node) or len(node.inputs) < 2:
        return None
    slot = 0 if node.op in _PRODUCTS and not facts.constant_path(node.inputs[1]) else 1
    shape = whole(facts.constant_shape(node.inputs[slot]))
    if shape is None or 0 in shape:
        return None
    if node.op not in _PRODUCTS:
        return _convolution(node, shape)
    is_one_dtype = len({*(node.input_dtypes or ()), *(node.output_dtypes or ())}) == 1
    return _product(node, slot, shape) if is_one_dtype else None


def transpose_flags(product: Node) -> tuple[str, str]:
    """The attributes that say whether a product transposes each of its operands."""
    return ("transpose_a", "transpose_b") if product.op == "MatMul" else ("adj_x", "adj_y")


def is_one_group(conv2d: Node, shape_of: Callable[[Tensor], Shape | None]) -> bool:
    """Whether each filter is known to span all the channels of the input."""
    shapes = [shape_of(tensor) or () for tensor in conv2d.inputs]
    if list(map(len, shapes)) != [4, 4]:
        return False
    data, weights = shapes
    channels = data[1 if conv2d.attr("data_format") == b"NCHW" else 3]
    return channels is not None and channels == weights[2]


def keeps_last_axis(batch_to_space: Node, facts: Facts) -> bool:
    """Whether a `BatchToSpaceND` is known to move whole pixels, with all their channels."""
    shape, block = facts.shape(batch_to_space.inputs[0]), facts.constant(batch_to_space.inputs[1])
    return shape is not None and block is not None and block.size + 1 < len(shape)


def may_convolve_padding_alone(conv2d: Node, shape_of: Callable[[Tensor], Shape | None]) -> bool:
    """Whether an empty image may give pixels, on which the fused kernel divides by zero."""
    if conv2d.attr("padding") != b"EXPLICIT":
        return False
    amounts, dilations = conv2d.attr("explicit_paddings", []), conv2d.attr("dilations", [])
    if len(amounts) != 8 or len(dilations) != 4:
        return False
    data, weights = ((*(shape_of(tensor) or ()), *[None] * 4) for tensor in conv2d.inputs)
    axes = (2, 3) if conv2d.attr("data_format") == b"NCHW" else (1, 2)
    return any(
        not data[axis] and sum(amounts[2 * axis :][:2]) > ((window or 1) - 1) * dilations[axis]
        for axis, window in zip(axes, weights, strict=False)
    )


def _convolution(node: Node, shape: tuple[int, ...]) -> Linear | None:
    layout = node.attr("data_format")
    channel = {b"NHWC": -1, b"NDHWC": -1, b"NCHW": -3, b"NCDHW": -4}.get(layout)
    if channel is None or len(shape) != (_CONVOLUTIONS | _TRANSPOSED_CONVOLUTIONS)[node.op]:
        return None
    # With groups, one side has more channels than the filter's axis, which `multiplier` refuses.
    inner, outer = AxisMap(shape, {channel: -2}), AxisMap(shape, {channel: -1})
    if node.op in _TRANSPOSED_CONVOLUTIONS:
        return Linear(node, 2, 1, outer, inner)
    if node.op == "DepthwiseConv2dNative":
        outer = AxisMap((*shape[:2], shape[2] * shape[3]), {channel: -1})
    return Linear(node, 0, 1, inner, outer)


def _product(node: Node, slot: int, shape: tuple[int, ...]) -> Linear | None:
    if node.op == "Einsum":
        match = _EQUATION.fullmatch(node.attr("equation", b"").decode(errors="replace"))
        if match is None:
            return None
        # What follows an ellipsis has a known place from the end.
        *operands, result = (labels.rpartition(".")[2] for labels in match.groups())
        if any(len(set(labels)) < len(labels) for labels in match.groups() if "." not in labels):
            return None
    else:
        first, second = map(node.attr, transpose_flags(node))
        operands, result = ["ki" if first else "ik", "jk" if second else "kj"], "ij"
    own = operands[slot]
    if len(own) > len(shape):
        return None

    def side(labels: str) -> AxisMap:
        shared = [c for c in labels if labels.count(c) == own.count(c) == 1]
        return AxisMap(
            shape, {labels.index(c) - len(labels): own.index(c) - len(own) for c in shared}
        )

    return Linear(node, 1 - slot, slot, side(operands[1 - slot]), side(result))
