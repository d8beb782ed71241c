"""Layers and lookups in int8.

Products run as pointwise convolutions, since oneDNN's int8 product is hundreds of times slower
without VNNI. Each row of their data is scaled by itself. Convolutions have fixed ranges, so that
one hands its bytes straight to the next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import (
    DT_FLOAT,
    DT_INT32,
    DT_QINT8,
    DT_QINT32,
    DT_QUINT8,
    DT_UINT8,
)

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.context import Encoding
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.lossy._grids import Grid
from graphwright_rewriters.passes.lossy._tables import narrow_lookups
from graphwright_rewriters.passes.onednn._kernels import (
    INT8_CONVOLUTION,
    INT8_DEPTHWISE,
    PRODUCT,
    SWISH,
    keeps_shape,
    kept,
    kernel,
    with_shape_if_empty,
)
from graphwright_rewriters.passes.precision._calibration import LARGEST_BYTE, tensors_to_watch
from graphwright_rewriters.passes.precision._layers import GELU_WIDTH, GELUS, FloatLayer
from graphwright_rewriters.passes.precision._weights import LARGEST_WEIGHT, int8_weights
from graphwright_rewriters.rewriting import Builder, New, Rewriter, Value

_POINTWISE = {"strides": [1, 1, 1, 1], "padding": b"VALID"}
_LEAST_ROW_SCALE = 1e-30


class Bytes(NamedTuple):
    """An image, encoded."""

    value: Value
    tests: tuple[Value, ...]
    """Each has a sum for each example, which is NaN where the bytes have lost a NaN."""


def has_encodings(layer: FloatLayer, encodings: Mapping[str, Encoding]) -> bool:
    """Whether the samples have given it all that it needs."""
    if not all(tensor.label in encodings for tensor in tensors_to_watch([layer])):
        return False
    return layer.paddings is not None or not encodings[layer.data.label].zero


class Int8Builder:
    """Each tensor is encoded once, however many layers read it."""

    def __init__(
        self, encodings: Mapping[str, Encoding], source: Callable[[Tensor], Value] = lambda t: t
    ) -> None:
        """`source` gives what to read in place of a tensor."""
        self._encodings, self._source = encodings, source
        self._rows: dict[Tensor, tuple[Value, Value]] = {}
        self.images: dict[Tensor, Bytes] = {}

    def lowered(self, layer: FloatLayer) -> New:
        """Its result, in float32."""
        build = Builder(layer.node)
        return self._product(build, layer) if layer.is_product else self._convolution(build, layer)

    def _product(self, build: Builder, layer: FloatLayer) -> New:
        encoding = self._encodings[layer.data.label]
        if layer.data not in self._rows:
            self._rows[layer.data] = _encoded_rows(build, self._source(layer.data), encoding)
        (data, row_scales), weights = self._rows[layer.data], int8_weights(layer, encoding)
        bias = -encoding.zero * weights.sums
        sums = _convolved(build, layer, data, weights.values, bias, _POINTWISE)
        sums = build.op("Cast", build.reshape(sums, [-1, len(bias)]), DstT=DT_FLOAT)
        scaled = build.op("Mul", sums, row_scales, role="unscaled")
        return self._finished(build, layer, scaled, weights.scales, weights.bias_at_mean)

    def _convolution(self, build: Builder, layer: FloatLayer) -> New:
        encoding, (data, tests) = self._encodings[layer.data.label], self._image(build, layer.data)
        weights, window = int8_weights(layer, encoding), layer.window
        if encoding.zero and layer.paddings and any(layer.paddings):
            amounts = build.integers(np.reshape(layer.paddings, (4, 2)), "paddings")
            data = build.op("PadV2", data, amounts, build.constant(np.uint8(encoding.zero)))
            window = {key: window[key] for key in ("strides", "dilations")} | {"padding": b"VALID"}
        # At the data's mean the result is exact, which corrects the bias that rounding gives it.
        scales = weights.scales
        bias = weights.bias_at_mean - scales * (weights.sums_at_mean + encoding.zero * weights.sums)
        if not layer.requantizes:
            sums = _convolved(build, layer, data, weights.values, np.zeros_like(bias), window)
            wide = build.op("Cast", sums, DstT=DT_FLOAT)
            return _with_nans(build, self._finished(build, layer, wide, scales, bias), tests)
        own, addend = self._encodings[layer.result.label], None
        bias = bias / own.steps + own.zero
        if layer.addend:
            other, image = self._encodings[layer.addend.label], self._image(build, layer.addend)
            addend = image.value, float(other.steps[0] / own.steps[0])
            bias, tests = bias - addend[1] * other.zero, tuple(dict.fromkeys(tests + image.tests))
        parts = weights.values, bias, window, scales / own.steps, addend
        result = _convolved(build, layer, data, *parts)
        self.images[layer.result] = Bytes(result, tests)
        wide = build.op("Cast", result, DstT=DT_FLOAT)
        return _with_nans(build, _affine(build, wide, own.steps, -own.zero * own.steps), tests)

    def _image(self, build: Builder, tensor: Tensor) -> Bytes:
        if tensor not in self.images:
            encoding, data = self._encodings[tensor.label], self._source(tensor)
            # A cast rounds down.
            steps = build.op("Mul", data, _floats(build, 1 / encoding.steps, "per_step"))
            steps = build.op("AddV2", steps, _floats(build, encoding.zero + 0.5, "zero"))
            steps = build.op("Maximum", steps, _floats(build, 0, "least"))
            steps = build.op("Minimum", steps, _floats(build, LARGEST_BYTE, "most"))
            test = build.op("Sum", data, build.integers([1, 2, 3], "axes"), role="nan_test")
            self.images[tensor] = Bytes(build.op("Cast", steps, DstT=DT_UINT8), (test,))
        return self.images[tensor]

    def _finished(
        self, build: Builder, layer: FloatLayer, sums: Value, scales: Array, bias: Array
    ) -> New:
        result = _affine(build, sums, scales, bias)
        if layer.addend:
            result = build.op("AddV2", result, self._source(layer.addend), role="residual")
        if layer.activation in GELUS:
            # oneDNN has GELU only behind a product, and with the identity that is still quickest.
            unit = _floats(build, np.eye(GELU_WIDTH), "identity")
            zeros = _floats(build, np.zeros(GELU_WIDTH), "zeros")
            narrow, steps = build.reshape(result, [-1, GELU_WIDTH]), ["BiasAdd", layer.activation]
            gated = kernel(build, PRODUCT, narrow, unit, zeros, fused_ops=steps, num_args=1)
            return build.reshape(gated, [-1, len(bias)])
        if layer.activation == SWISH:
            return kernel(build, SWISH, result)
        slope: dict[str, Any] = {"alpha": layer.slope} if layer.activation == "LeakyRelu" else {}
        return build.op(layer.activation, result, **slope) if layer.activation else result


def int8_lookups(
    lookups: Sequence[Node], rewriter: Rewriter, source: Callable[[Tensor], Value] = lambda t: t
) -> dict[Node, New]:
    """Those of one table, each of whose rows gets a range."""
    table = rewriter.facts.constant_path(lookups[0].inputs[0])[-1]
    value = rewriter.facts.weights(Tensor(table))
    assert value is not None
    return narrow_lookups(table, Grid.along(value, 0).parts(value), lookups, rewriter, source)


def _encoded_rows(build: Builder, data: Value, encoding: Encoding) -> tuple[Value, Value]:
    """The rows as an image of bytes, and the scale of each. That of a row with NaN is NaN."""
    centred = _affine(build, data, 1 / encoding.steps, -encoding.means / encoding.steps)
    axis, ends = build.integers(1, "axis"), {"Max": LARGEST_BYTE, "Min": 0}
    scales = _floats(build, _LEAST_ROW_SCALE, "least")
    for op, end in ends.items():
        extremes = build.op(op, centred, axis, keep_dims=True)
        needed = build.op("Mul", extremes, _floats(build, 1 / (end - encoding.zero), "per_step"))
        scales = build.op("Maximum", needed, scales, role="row_scales")
    steps = build.op("RealDiv", centred, scales)
    steps = build.op("AddV2", steps, _floats(build, encoding.zero + 0.5, "zero"))
    encoded = build.op("Cast", steps, DstT=DT_UINT8)
    return build.reshape(encoded, [1, 1, -1, len(encoding.steps)]), scales


def _convolved(
    build: Builder,
    layer: FloatLayer,
    data: Value,
    weights: Array,
    bias: Array,
    window: dict[str, Any],
    scales: Array | None = None,
    addend: tuple[Value, float] | None = None,
) -> New:
    """The sums in int32. With `scales`, bytes: those times the sums, plus the bias and the addend.

    The kernel takes ranges for scales. Old ones cache by the scalars among them alone, so those
    are made to differ from layer to layer.
    """
    unit = 1.0 if scales is None else float(scales.mean())
    spans = LARGEST_WEIGHT * (np.ones(()) if scales is None else scales / unit)
    spans = np.broadcast_to(spans, bias.shape)
    ranges = [0, LARGEST_BYTE, -spans, spans]
    stored = build.constant(weights, role="int8")
    inputs = [build.op("Bitcast", data, type=DT_QUINT8), build.op("Bitcast", stored, type=DT_QINT8)]
    inputs.append(_floats(build, bias / unit, "bias"))
    dtypes, steps, output = [DT_QUINT8, DT_QINT8, DT_FLOAT], ["BiasAdd"], (DT_QINT32, DT_INT32)
    if addend:
        # The kernel adds in place, and crashes if anything else holds that buffer. This copy is
        # stateful, so it is never folded into a constant.
        inputs.append(build.op("Bitcast", kept(build, "DeepCopy", addend[0]), type=DT_QUINT8))
        dtypes, steps = [*dtypes, DT_QUINT8], [*steps, "Sum"]
        ranges += 0, addend[1] * LARGEST_BYTE / unit
    if scales is not None:
        steps, output = [*steps, "Relu", "Requantize"], (DT_QUINT8, DT_UINT8)
        ranges += 0, LARGEST_BYTE / unit
    result = build.op(
        INT8_DEPTHWISE if layer.is_depthwise else INT8_CONVOLUTION,
        *inputs,
        *(_floats(build, end, "range") for end in ranges),
        role="int8_kernel",
        Tdevice_inputs=[],
        Thost_inputs=dtypes + [DT_FLOAT] * len(ranges),
        Thost_outputs=[output[0], DT_FLOAT, DT_FLOAT],
        Tbias=DT_FLOAT,
        Tsummand=output[0],
        out_type=output[0],
        fused_ops=steps,
        **window,
    )
    result = build.op("Bitcast", result, type=output[1])
    shapes = layer.shape, weights.shape, window
    if all(layer.shape) or keeps_shape(weights.shape[2], *shapes):
        return result
    return with_shape_if_empty(build, result, data, *shapes)


def _with_nans(build: Builder, result: Value, tests: tuple[Value, ...]) -> New:
    """Each example that had NaN or infinity becomes NaN. With none such, nothing is written."""
    total = functools.reduce(lambda first, second: build.op("AddV2", first, second), tests)
    places = build.op("Where", build.op("LogicalNot", build.op("IsFinite", total)))
    nans = build.op("Mul", build.op("GatherNd", result, places), _floats(build, np.nan, "nan"))
    return build.op("TensorScatterUpdate", result, places, nans)


def _affine(build: Builder, data: Value, scales: Array, offsets: Array) -> New:
    scaled = build.op("Mul", data, _floats(build, scales, "scales"), role="scaled")
    if not offsets.any():
        return scaled
    return build.op("BiasAdd", scaled, _floats(build, offsets, "offsets"), role="shifted")


def _floats(build: Builder, value: Any, role: str) -> New:
    return build.constant(np.asarray(value, np.float32), DT_FLOAT, role)
