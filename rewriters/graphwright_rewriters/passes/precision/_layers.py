"""What int8 needs to know of a product or a convolution. It is all read before any edit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.marks import GUARD_ATTR
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.onednn._kernels import (
    CONVOLUTION,
    DEPTHWISE,
    LAYERS,
    NAN_KEEPING_SLOPE,
    PRODUCT,
    RECTIFIERS,
    SWISH,
    window_of,
)
from graphwright_rewriters.passes.precision._units import Unit
from graphwright_rewriters.rewriting import Facts

GELUS = ("GeluExact", "GeluApproximate")
GELU_WIDTH = 8
_ACTIVATIONS = ("", *RECTIFIERS, *GELUS, "LeakyRelu", "Elu", "Tanh", SWISH)


@dataclass
class FloatLayer:
    node: Node
    data: Tensor
    addend: Tensor | None
    weights: Array
    """As a convolution has them. A product is a pointwise one."""
    bias: Array
    activation: str
    slope: float
    window: dict[str, Any]
    paddings: list[int] | None
    """Its padding before and after each axis, if that is known."""
    shape: Shape
    reshape: Node | None
    """The one that corrects the shape of an empty result."""
    requantizes: bool = False
    """Whether its kernel writes bytes, for the next convolution to read as they are."""
    sums_bytes: bool = False
    """Whether its kernel also takes its addend, as bytes."""

    @property
    def is_product(self) -> bool:
        return not self.window

    @property
    def is_depthwise(self) -> bool:
        return bool(self.weights.shape[3] != len(self.bias))

    @property
    def result(self) -> Tensor:
        return Tensor(self.reshape or self.node)


def float_layers(units: Sequence[Unit], facts: Facts) -> dict[Node, FloatLayer]:
    """Those that have a form in int8."""
    found = (_layer(unit.node, facts) for unit in units if unit.node.op in LAYERS)
    layers = {layer.node: layer for layer in found if layer}
    convolutions = [layer for layer in layers.values() if not layer.is_product]
    read = {tensor for layer in convolutions for tensor in (layer.data, layer.addend)}
    capped = {layer.result for layer in convolutions if layer.activation == "Relu6"}
    summed = set()
    for layer in convolutions:
        layer.requantizes = layer.result in read and layer.activation in ("", *RECTIFIERS)
        if layer.requantizes and layer.addend:
            # The kernel has one scale for its addend, and needs that addend's buffer to itself.
            is_free = capped.isdisjoint((layer.addend, layer.result)) and layer.addend not in summed
            layer.requantizes = layer.sums_bytes = is_free
            summed.add(layer.addend)
    return layers


def _layer(node: Node, facts: Facts) -> FloatLayer | None:
    data, weights, bias = node.inputs[0], *map(facts.weights, node.inputs[1:3])
    addend = next(iter(node.inputs[3:]), None)
    activation = b"".join(node.attr("fused_ops")[1 + bool(addend) :]).decode()
    slope = node.attr("leakyrelu_alpha", 0.0)
    if activation == "LeakyRelu" and slope == NAN_KEEPING_SLOPE:
        activation = "Relu"
    if weights is None or bias is None or activation not in _ACTIVATIONS:
        return None
    if not np.isfinite(weights).all() or (activation in GELUS and len(bias) % GELU_WIDTH):
        return None
    if node.op == PRODUCT:
        matrix = weights.T if node.attr("transpose_b") else weights
        parts = matrix[None, None], bias, activation, slope
        return FloatLayer(node, data, addend, *parts, {}, [0] * 8, (), None)
    shape = facts.shape(data) or (None,) * 4
    if node.op == CONVOLUTION and weights.shape[2:] == (1, shape[-1]):
        weights = weights.swapaxes(2, 3)  # With a group for each channel, it is a depthwise one.
    if shape[-1] != weights.shape[2] or (node.op == DEPTHWISE and weights.shape[3] != 1):
        return None
    window = window_of(node)
    marked = (n for n, _ in node.uses if n.op == "Reshape" and GUARD_ATTR in n.proto.attr)
    parts = weights, bias, activation, slope
    paddings = _paddings(window, shape, weights.shape)
    own = (*(facts.shape(Tensor(node)) or (None,) * 4)[:3], len(bias))
    return FloatLayer(node, data, addend, *parts, window, paddings, own, next(marked, None))


def _paddings(
    window: dict[str, Any], image: Sequence[int | None], weights: Sequence[int]
) -> list[int] | None:
    amounts = list(window.get("explicit_paddings", [0] * 8))
    for axis in (1, 2) if window["padding"] == b"SAME" else ():
        stride, size = window["strides"][axis], image[axis]
        if stride > 1 and not size:
            return None
        span = (weights[axis - 1] - 1) * window["dilations"][axis]
        total = max(span - ((size or 1) - 1) % stride, 0)
        amounts[2 * axis : 2 * axis + 2] = total // 2, total - total // 2
    return amounts
