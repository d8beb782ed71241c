"""oneDNN's ops, as TensorFlow registers them."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.marks import GUARD_ATTR
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.rewriting import Builder, New, Value

PRODUCT = "_MklNativeFusedMatMul"
CONVOLUTION = "_MklNativeFusedConv2D"
DEPTHWISE = "_MklNativeFusedDepthwiseConv2dNative"
LAYERS = (PRODUCT, CONVOLUTION, DEPTHWISE)
"""Each takes its data, weights and bias, and then an addend if its `fused_ops` have `Add`."""
PLAIN_PRODUCT = "_MklMatMul"
BATCH_PRODUCT, FUSED_BATCH_PRODUCT = "_MklBatchMatMulV2", "_MklFusedBatchMatMulV2"
LAYER_NORM, SOFTMAX, SWISH = "_MklLayerNorm", "_MklSoftmax", "_MklSwish"
INT8_CONVOLUTION, INT8_DEPTHWISE = "_FusedQuantizedConv2D", "_FusedQuantizedDepthwiseConv2D"

RECTIFIERS = ("Relu", "Relu6")
NAN_KEEPING_SLOPE = 2.0**-126
"""A fused `LeakyRelu` with this, the least normal float32, is a `Relu` that hands NaN on."""

# These have a kernel only under a label.
_LABELLED = (*LAYERS, PLAIN_PRODUCT, BATCH_PRODUCT, SOFTMAX)


def kernel(build: Builder, op: str, *inputs: Value, **attrs: Any) -> New:
    label = {"_kernel": "MklNameChangeOp"} if op in _LABELLED else {}
    return build.op(op, *inputs, role=op.strip("_"), **attrs, **label)


def kept(build: Builder, op: str, *inputs: Value) -> New:
    """An op that looks needless to TensorFlow's optimizers, and that they have to leave."""
    marked: dict[str, Any] = {GUARD_ATTR: True}
    return build.op(op, *inputs, **marked)


def window_of(convolution: Node) -> dict[str, Any]:
    """The attributes that say where its window goes."""
    explicit = ["explicit_paddings"] * (convolution.attr("padding") == b"EXPLICIT")
    return {name: convolution.attr(name) for name in ("strides", "dilations", "padding", *explicit)}


def keeps_shape(depth: int | None, shape: Shape, weights: Shape, attrs: dict[str, Any]) -> bool:
    """Whether a convolution of so many channels gives a result of its data's shape."""
    is_pointwise = weights[:2] == (1, 1) and attrs["padding"] == b"VALID"
    keeps_image = set(attrs["strides"]) == {1} and (is_pointwise or attrs["padding"] == b"SAME")
    return keeps_image and depth == shape[3]


def with_shape_if_empty(
    build: Builder, result: Value, data: Value, shape: Shape, weights: Shape, attrs: dict[str, Any]
) -> New:
    """oneDNN gives an empty convolution the shape of its data, so a `Reshape` corrects that."""
    if all(image := [size or 0 for size in shape[1:]]):
        return kept(build, "Reshape", result, build.integers([-1, *image], "sizes"))
    amounts, strides = attrs.get("explicit_paddings") or [0] * 8, attrs["strides"]
    margins = [0] * 4
    for axis, window in zip((1, 2), weights, strict=False):
        span = ((window or 1) - 1) * attrs["dilations"][axis] * (attrs["padding"] != b"SAME")
        margins[axis] = sum(amounts[2 * axis :][:2]) - span
    offsets = build.integers(np.add(margins, strides) - 1, "offsets")
    padded = build.op("AddV2", build.op("Shape", data), offsets)
    windows = build.op("TruncateDiv", padded, build.integers(strides, "strides"))
    counts = build.op("Unpack", windows, num=4)
    # Packed one by one, the sizes that are known stay so for shape inference.
    parts = (
        counts.output(axis) if size is None else build.integers(size, "size")
        for axis, size in enumerate(shape)
    )
    sizes = build.op("Pack", *parts)
    if min(margins) < 0:  # An image may be too small for one window, and yet have pixels.
        extent = build.op("Minimum", build.op("Shape", result), sizes)
        result = build.op("Slice", result, build.integers([0] * 4, "origin"), extent)
    return kept(build, "Reshape", result, sizes)
