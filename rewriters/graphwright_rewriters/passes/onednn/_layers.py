"""Products and convolutions, each as one kernel with its bias, residual and activation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.host_needs import can_fuse
from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS, SCALE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._linear import may_convolve_padding_alone
from graphwright_rewriters.passes.onednn._activations import activation_of, is_elementwise
from graphwright_rewriters.passes.onednn._kernels import (
    CONVOLUTION,
    DEPTHWISE,
    NAN_KEEPING_SLOPE,
    PRODUCT,
    RECTIFIERS,
    keeps_shape,
    kernel,
    window_of,
    with_shape_if_empty,
)
from graphwright_rewriters.passes.onednn._rectifiers import Rectifiers
from graphwright_rewriters.passes.onednn._sizes import Sizes
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes
from graphwright_rewriters.rewriting import Builder, DeclinedError, GraphView, Match, Value
from graphwright_rewriters.rewriting.patterns import (
    PREVIOUS,
    chain,
    constant,
    edge,
    either,
    op,
    optional,
    region,
    single_use,
)

KERNELS = {
    **dict.fromkeys(("MatMul", "_FusedMatMul"), PRODUCT),
    **dict.fromkeys(("Conv2D", "_FusedConv2D"), CONVOLUTION),
    "DepthwiseConv2dNative": DEPTHWISE,
}
_AFTER_ADDEND = {*RECTIFIERS, "Elu", "LeakyRelu"}
_ACTIVATIONS = {
    PRODUCT: {*_AFTER_ADDEND, "Tanh", "GeluExact", "GeluApproximate"},
    CONVOLUTION: {*_AFTER_ADDEND, "_MklSwish", "_FusedHardSwish", "Mish"},
    DEPTHWISE: {*RECTIFIERS, "Elu", "_FusedHardSwish"},
}
# A smaller product is as quick in TensorFlow's own kernel.
_MIN_WEIGHTS = 1024
# A second thread would save about as much as it takes to wake it.
_SMALL_MULTIPLICATIONS = 8e6

_GATE = chain(
    region(op(SCALE_OPS, ...), name="gate", where=is_elementwise),
    optional(op(SCALE_OPS, PREVIOUS, constant("factor"), where=is_elementwise)),
)
_LAYER = chain(
    op(KERNELS, "x", "w", ..., name="head"),
    optional(op("BiasAdd", PREVIOUS, "bias", data_format="NHWC")),
    optional(op("Reshape", PREVIOUS, "sizes", name="reshape")),
    optional(op(ADD_OPS, edge("summed", PREVIOUS), "addend")),
    optional(either(op({*_AFTER_ADDEND, "Tanh"}, PREVIOUS, name="activation"), _GATE)),
)
_PADDED = op(
    ("Conv2D", "_FusedConv2D"),
    single_use(op("Pad", "x", constant("amounts"))),
    ...,
    padding="VALID",
)


@dataclass
class Layer:
    """What one kernel takes the place of."""

    match: Match
    op: str
    weights: Array
    activation: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def channels(self) -> int:
        shape = self.weights.shape
        if self.op == DEPTHWISE:
            return int(shape[2] * shape[3])
        return int(shape[0 if self.match.head.attr("transpose_b") else -1])


def find_layer(
    head: Node, view: GraphView, symbols: SymbolicShapes, sizes: Sizes, rectifiers: Rectifiers
) -> Layer | None:
    """The longest chain from this op that a kernel has. Raises why the op itself has none."""
    weights = view.facts.weights(head.inputs[1]) if view.allows(head) else None
    if weights is None or (KERNELS[head.op] == PRODUCT and weights.size < _MIN_WEIGHTS):
        return None
    if refusal := _refusal(head, weights, view):
        raise DeclinedError(refusal)

    def longest(kernel: str, weights: Array = weights) -> Layer | None:
        layers = (Layer(match, kernel, weights) for match in view.matches(_LAYER, head))
        return next((layer for layer in layers if _takes_chain(layer, symbols, rectifiers)), None)

    layer = longest(KERNELS[head.op])
    if layer and layer.op == DEPTHWISE and not layer.activation and weights.shape[3] == 1:
        # A convolution with a group for each channel is as quick, and has more activations.
        grouped = longest(CONVOLUTION, weights.swapaxes(2, 3))
        is_better = grouped and grouped.activation and not grouped.match.addend
        return grouped if is_better and view.facts.is_sole_reader(head.inputs[1]) else layer
    if not (layer and layer.op == CONVOLUTION and _is_small_pointwise(layer, sizes)):
        return layer
    # oneDNN keeps a small product on one thread, but wakes them all for any convolution.
    product, is_one_pixel = longest(PRODUCT), sizes.shape(Tensor(head))[1:3] == (1, 1)
    is_better = product and (is_one_pixel or product.match.root is layer.match.root)
    return product if is_better else layer


def fused(layer: Layer, view: GraphView) -> Value:
    """The value of the layer's last node."""
    match, head, build = layer.match, layer.match.head, Builder(layer.match.head)
    shape = (*(view.facts.shape(Tensor(head)) or (None,) * 4)[:3], layer.channels)
    is_flattened = layer.op == PRODUCT != KERNELS[head.op]
    # Adding -0.0 changes no value's bits.
    zeros = build.constant(np.full(layer.channels, -0.0), DT_FLOAT, "bias")
    extras = [match.bias or next(iter(head.inputs[2:]), zeros)]
    if match.addend:
        rows = build.reshape(match.addend, [-1, layer.channels])
        extras.append(rows if match.reshape or is_flattened else match.addend)
    steps = ["BiasAdd", *["Add"] * bool(match.addend), *filter(None, [layer.activation])]
    attrs = layer.attrs | {"fused_ops": steps, "num_args": len(extras)}
    if is_flattened:
        rows = build.reshape(match.x, [-1, layer.weights.shape[2]])
        matrix = build.constant(layer.weights[0, 0], DT_FLOAT, "weights")
        result = kernel(build, PRODUCT, rows, matrix, *extras, **attrs)
        result = build.reshape(result, [-1, *(whole(shape[1:]) or ())])
    elif layer.op == PRODUCT:
        attrs["transpose_b"] = head.attr("transpose_b")
        result = kernel(build, PRODUCT, match.x, match.w, *extras, **attrs)
    else:
        data, window = _window(layer, view)
        is_regrouped = layer.op != KERNELS[head.op]
        weights = build.constant(layer.weights, DT_FLOAT, "weights") if is_regrouped else match.w
        result = kernel(build, layer.op, data, weights, *extras, **attrs, **window)
        if not all(shape) and not keeps_shape(_depth(layer), shape, layer.weights.shape, window):
            result = with_shape_if_empty(build, result, data, shape, layer.weights.shape, window)
    if _left_activation(layer):
        result = build.op(_own_steps(head)[1], result, role="activation")
    return build.like(match.reshape, result, match.sizes) if match.reshape else result


def _is_small_pointwise(layer: Layer, sizes: Sizes) -> bool:
    data, result = sizes.shape(layer.match.x), Tensor(layer.match.head)
    return (
        layer.weights.shape[:3] == (1, 1, data[3])
        and set(layer.match.head.attr("strides")) == {1}
        and all(data[1:3])
        and data[1:3] == sizes.shape(result)[1:3]
        and sizes.elements(result) * layer.weights.shape[2] <= _SMALL_MULTIPLICATIONS
        and layer.match.facts.is_sole_reader(layer.match.w)
    )


def _refusal(head: Node, weights: Array, view: GraphView) -> str | None:
    if not weights.size or _own_steps(head) not in _known_steps(head):
        return "oneDNN has no kernel for it"
    if KERNELS[head.op] == PRODUCT:
        is_plain = weights.ndim == 2 and not head.attr("transpose_a")
        return None if is_plain else "oneDNN's kernel does not transpose its data"
    shape, strides = view.facts.shape(head.inputs[0]) or (), head.attr("strides")
    if head.attr("data_format") != b"NHWC" or not len(shape) == weights.ndim == len(strides) == 4:
        return "its input is not known to be an NHWC image"
    if not shape[3] or shape[3] % weights.shape[2]:
        return "the number of its input's channels is not known"
    if head.op == "DepthwiseConv2dNative":
        is_plain = head.attr("padding") != b"EXPLICIT" and set(head.attr("dilations")) == {1}
        return None if is_plain else "oneDNN's kernel takes no such padding or dilation"
    if head.op == "Conv2D" and may_convolve_padding_alone(head, view.facts.shape):
        return "its padding is as wide as its window, so an empty image would crash the kernel"
    return None


def _own_steps(head: Node) -> list[str]:
    return [step.decode(errors="replace") for step in head.attr("fused_ops", [])]


def _known_steps(head: Node) -> Iterator[list[str]]:
    if len(head.inputs) == 2 and not head.op.startswith("_"):
        yield []
    elif len(head.inputs) == 3:
        yield from (["BiasAdd"], *(["BiasAdd", name] for name in _AFTER_ADDEND))


def _takes_chain(layer: Layer, symbols: SymbolicShapes, rectifiers: Rectifiers) -> bool:
    """It also fills in the layer's activation."""
    match, facts = layer.match, layer.match.facts
    head, own = match.head, _own_steps(match.head)
    if (own and match.bias) or (own[1:] and match.root is not head):
        return False
    if match.bias and facts.constant_shape(match.bias) != (layer.channels,):
        return False
    if match.reshape and (KERNELS[head.op] != PRODUCT or match.root is match.reshape):
        return False
    # The kernel adds in place, and would write past the end of a smaller addend.
    if match.addend and (
        layer.op == DEPTHWISE or not symbols.same(match.summed.tensor, match.addend)
    ):
        return False
    if match.gate:
        start = match.nodes.index(match.gate[0])
        data = Tensor(match.nodes[start - 1])
        name = activation_of(match.nodes[start:], data, facts) or "unknown"
    else:
        name = match.activation.op if match.activation else "".join(own[1:])
    if not name:
        return True
    after_addend = _AFTER_ADDEND if layer.op == CONVOLUTION else ()
    if name not in (after_addend if match.addend else _ACTIVATIONS[layer.op]):
        return False
    # A rectifier that the op had of its own can also follow the kernel.
    return _takes_activation(layer, name, rectifiers) or (bool(own[1:]) and name in RECTIFIERS)


def _takes_activation(layer: Layer, name: str, rectifiers: Rectifiers) -> bool:
    match, graph = layer.match, layer.match.facts.graph
    if not can_fuse(name, graph.context.target):
        return False
    if name == "LeakyRelu":
        own = match.activation
        slope = own.attr("alpha") if own else match.head.attr("leakyrelu_alpha")
        if not NAN_KEEPING_SLOPE <= slope <= 1:
            return False
        layer.attrs["leakyrelu_alpha"] = slope
    elif name in RECTIFIERS and not (graph.context.may_drop_nan or match.root in graph.nan_tested):
        if name != "Relu" or not _is_summed_away(layer, rectifiers):
            return False
        name, layer.attrs["leakyrelu_alpha"] = "LeakyRelu", NAN_KEEPING_SLOPE
    elif name == "GeluExact" and not _is_summed_away(layer, rectifiers):
        return False  # With AVX-512 it turns infinity into NaN.
    layer.activation = name
    return True


def _is_summed_away(layer: Layer, rectifiers: Rectifiers) -> bool:
    match, weights = layer.match, layer.weights
    is_one_group = layer.op == CONVOLUTION and _depth(layer) == weights.shape[2]
    weights = weights.T if match.head.attr("transpose_b") else weights
    mixes_channels = is_one_group or layer.op == PRODUCT
    return mixes_channels and rectifiers.is_summed_away(match.root, weights, match.addend)


def _depth(layer: Layer) -> int | None:
    return (layer.match.facts.shape(layer.match.x) or (None,))[-1]


def _left_activation(layer: Layer) -> bool:
    """Whether the op had an activation of its own, which must now follow the kernel."""
    return bool(_own_steps(layer.match.head)[1:]) and not layer.activation


def _window(layer: Layer, view: GraphView) -> tuple[Tensor, dict[str, Any]]:
    """A convolution's data and attributes, with any `Pad` before it as padding of its own."""
    head = layer.match.head
    attrs, padded = window_of(head), view.find(_PADDED, head)
    if not padded or padded.amounts.shape != (4, 2) or padded.amounts[[0, 3]].any():
        return head.inputs[0], attrs
    # Padding alone must give no pixel, and kernels differ in whether they multiply it.
    is_narrow = (padded.amounts[1:3].max(1) < layer.weights.shape[:2]).all()
    image = (view.facts.shape(padded.x) or (None,) * 4)[1:3]
    is_narrow &= all(image) or (padded.amounts[1:3].sum(1) < layer.weights.shape[:2]).all()
    if not is_narrow or padded.amounts.min() < 0 or not np.isfinite(layer.weights).all():
        return head.inputs[0], attrs
    amounts = padded.amounts.ravel().tolist()
    return padded.x, attrs | {"padding": b"EXPLICIT", "explicit_paddings": amounts}
