from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.tensors import Shape, as_reshape_argument, element_count
from graphwright_rewriters.graph.traits import ADD_OPS, BATCH_PRODUCT_OPS, PRODUCT_OPS, RESHAPE_OPS
from graphwright_rewriters.passes.inference._hazards.nans import must_keep_nan
from graphwright_rewriters.passes.inference._linear import (
    is_one_group,
    keeps_last_axis,
    may_convolve_padding_alone,
    transpose_flags,
)
from graphwright_rewriters.passes.inference._products import FUSED_ACTIVATIONS
from graphwright_rewriters.passes.serving._base import ServingRules, is_tunable
from graphwright_rewriters.rewriting import (
    Builder,
    Declined,
    DeclinedError,
    Facts,
    Match,
    New,
    Outcome,
    Rule,
    Value,
)
from graphwright_rewriters.rewriting.patterns import (
    PREVIOUS,
    chain,
    edge,
    either,
    op,
    optional,
    repeated,
)
from graphwright_rewriters.targets import Feature

_KERNEL_OPS = PRODUCT_OPS | {"Conv2D", "Einsum"}
_MOVING_OPS = RESHAPE_OPS | {"BatchToSpaceND"}
_FOLLOWING_OPS = _MOVING_OPS | ADD_OPS | {"BiasAdd", *FUSED_ACTIVATIONS}
# The batch, the axes that are summed, and those of the result, as in "abc,cde->abde".
_DENSE_EQUATION = re.compile(rb"((?:\.\.\.)?[a-zA-Z]{0,8})([a-zA-Z]{1,8}),\2([a-zA-Z]{1,8})->\1\3")


class FuseKernels(ServingRules):
    """Join a convolution or a matrix product, its bias and its activation into one kernel.

    `Conv2D` becomes `_FusedConv2D`. `MatMul`, a batch of products with one matrix, and an `Einsum`
    that is a dense layer become `_FusedMatMul`. Reshapes in between, and the `BatchToSpaceND` of a
    dilated convolution, move after the kernel. The last node keeps its name.

    A node with no device goes to a GPU where there is one, so it gets only what a GPU has too: a
    bias and `Relu`, or for a product the bias alone. Any other layer is left as the op, `BiasAdd`
    and its activation in a row, which TensorFlow fuses once it has placed them. Nodes that are
    placed on the CPU also take `Relu6`, `Elu` and `LeakyRelu`. With oneDNN a fused rectifier turns
    NaN into 0, so it stays outside the kernel wherever `guard_fusions` would keep it there.

    It emits only what runs from TensorFlow 2.13 on, both with oneDNN and without: float32, NHWC, no
    groups, nothing depthwise, and no `Tanh` or `Sigmoid`. It leaves nodes that are placed off the
    CPU or compiled by XLA. The fused ops are private to TensorFlow and have no gradients, so the
    result is not for converters or training.
    """

    name = "fuse_kernels"
    requires = Feature.TENSORFLOW | Feature.CPU

    def rules(self) -> list[Rule]:
        return [_FuseLayer()]

    def admits(self, node: Node, facts: Facts) -> bool:
        # The report says why a layer of another kind is left.
        return facts.is_plain(node) if node.op in _KERNEL_OPS else is_tunable(node, facts)


def _may_lead_to_fusion(node: Node, facts: Facts) -> bool:
    return any(user.op in _FOLLOWING_OPS for user, _ in node.uses)


def _has_plain_slope(activation: Node, facts: Facts) -> bool:
    return activation.op != "LeakyRelu" or 0 < activation.attr("alpha", 0) <= 1


_MOVES = repeated(op(_MOVING_OPS, PREVIOUS, ...), at_most=4)
_SHIFT = either(
    op("BiasAdd", edge("unbiased", PREVIOUS), "bias", name="shift", data_format="NHWC"),
    op(ADD_OPS, edge("unbiased", PREVIOUS), "bias", name="shift"),
)
_ACTIVATION = op(FUSED_ACTIVATIONS, PREVIOUS, name="activation", where=_has_plain_slope)


class _FuseLayer(Rule):
    """f(move(x @ w) + b) = move(fused(x, w, b, f)), where a move keeps each value's channel."""

    pattern = chain(
        op(_KERNEL_OPS, "x", "w", name="head", where=_may_lead_to_fusion),
        optional(chain(_MOVES, _SHIFT)),
        optional(chain(_MOVES, _ACTIVATION)),
    )

    def check_match(self, match: Match) -> bool | Declined:
        head, facts = match.head, match.facts
        if (matrix := _as_matrix(head, facts)) is None:
            return False
        if match.root is head:
            return not head.has_single_use and Declined("something else needs its result")
        if match.shift and not _is_per_channel(match, matrix.channels):
            return False
        if not all(_keeps_channels(move, matrix.channels, facts) for move in _moves(match)):
            return False
        ops = [node.op for node in match.nodes if node is not match.activation]
        is_in_a_row = not match.shift or ops in (["Conv2D", "BiasAdd"], ["MatMul", "BiasAdd"])
        match.matrix, match.fused_ops = matrix, _fused_ops(match)
        if not is_in_a_row or match.fused_ops:
            return True
        if match.activation and must_keep_nan(match.activation):
            return Declined("fused with its activation, it would turn NaN into 0")
        if facts.graph.context.target.has(Feature.ONEDNN):
            return Declined("it is left for `use_onednn`, which has more kernels")
        return Declined("a GPU lacks that kernel, so it is left for TensorFlow to fuse")

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        head, facts, build = match.head, match.facts, Builder(match.head)
        matrix, data, weights = match.matrix, match.x, match.w
        sizes = as_reshape_argument(facts.shape(Tensor(head))) or []
        is_batch = head.op == "Einsum" or (head.op in BATCH_PRODUCT_OPS and len(sizes) != 2)
        if head.op == "Einsum" and len(facts.shape(weights) or ()) > 2:
            weights = build.reshape(weights, matrix)
        if is_batch:
            data = build.reshape(data, [-1, matrix.depth])
        bias = _bias_vector(match.bias, matrix.channels, build, facts)
        result = _layer(match, data, weights, bias, build)
        result = build.reshape(result, sizes) if is_batch else result
        return build.replay(result, _moves(match), "moved")

    def counted_as(self, match: Match) -> str:
        kind = "convolutions" if match.head.op == "Conv2D" else "products"
        return f"{kind} fused" if match.fused_ops else f"{kind} lined up for fusion"


class _Matrix(NamedTuple):
    """How many inputs and outputs an op's weights have, for each row or pixel."""

    depth: int
    channels: int


def _moves(match: Match) -> list[Node]:
    return [node for node in match.nodes if node.op in _MOVING_OPS]


def _fused_ops(match: Match) -> list[str]:
    """What the kernel takes in. Nothing, if it would not run wherever the layer may be placed."""
    head, activation = match.head, match.activation
    steps = ["BiasAdd", *([activation.op] if activation and not must_keep_nan(activation) else [])]
    on_gpu_too = steps == ["BiasAdd", "Relu"] or (steps == ["BiasAdd"] and head.op != "Conv2D")
    device = parse_device(head.device)
    return steps if (on_gpu_too or (device and device.type)) and (match.shift or steps[1:]) else []


def _as_matrix(node: Node, facts: Facts) -> _Matrix | None:
    """The op's weights as a fused kernel sees them. None if it is no layer."""
    if not is_tunable(node, facts):
        raise DeclinedError(
            "the fused kernels are for float32 on the CPU, outside XLA and reference variables"
        )
    data, declared = (facts.shape(tensor) for tensor in node.inputs)
    if node.op in BATCH_PRODUCT_OPS and declared and len(declared) > 2:
        return None
    summed = _summed_axes(node, data, declared) if node.op == "Einsum" else 1
    if not summed:
        return None
    # With no products to add up, the fused kernel would skip the bias too.
    is_matrix = len(declared or ()) == 2 or node.op in ("Conv2D", "Einsum")
    if not (weights := whole(declared)) or not is_matrix or 0 in weights:
        raise DeclinedError("the shape of its weights is not known, or is empty")
    if node.op == "Conv2D":
        if refusal := _convolution_refusal(node, facts):
            raise DeclinedError(refusal)
        return _Matrix(*weights[2:])
    first, second = map(node.attr, transpose_flags(node))
    weights = weights[::-1] if second else weights
    if node.op != "MatMul" and (
        first
        or (data or ())[-summed:] != weights[:summed]
        or as_reshape_argument(facts.shape(Tensor(node))) is None
    ):
        raise DeclinedError("its batch cannot be made one matrix and back by constant shapes")
    return _Matrix(math.prod(weights[:summed]), math.prod(weights[summed:]))


def _convolution_refusal(node: Node, facts: Facts) -> str | None:
    if node.attr("data_format") != b"NHWC":
        return "the fused kernel takes NHWC only"
    if not is_one_group(node, facts.shape):
        return "its input is not known to be one group of rank 4, which the fused kernel needs"
    if may_convolve_padding_alone(node, facts.shape):
        return "its padding is as wide as its window, so an empty image would crash the kernel"
    return None


def _summed_axes(einsum: Node, data: Shape | None, weights: Shape | None) -> int:
    """How many of the data's last axes meet the weights' first, if it is a dense layer, or 0."""
    match = _DENSE_EQUATION.fullmatch(einsum.attr("equation", b""))
    if not match or not data or not weights:
        return 0
    batch, summed, free = match.groups()
    labels = batch.replace(b"...", b"") + summed + free
    is_dense = len(set(labels)) == len(labels) and len(summed + free) == len(weights)
    return len(summed) if is_dense else 0


def _keeps_channels(move: Node, channels: int, facts: Facts) -> bool:
    """Whether it leaves each element at its place in a run of channels."""
    if move.op in RESHAPE_OPS:
        return True
    return keeps_last_axis(move, facts) and (facts.shape(move.inputs[0]) or ())[-1] == channels


def _is_per_channel(match: Match, channels: int) -> bool:
    """Whether what is added is one value for each channel."""
    facts = match.facts
    shape, moved = facts.shape(match.bias), facts.shape(match.unbiased.tensor)
    if not shape or not moved or len(shape) > len(moved) or element_count(shape) != channels:
        return False
    if len(shape) > 1 and facts.constant(match.bias) is None:
        return False
    sizes = shape[next((axis for axis, size in enumerate(shape) if size != 1), -1) :]
    return moved[-len(sizes) :] == sizes


def _layer(match: Match, data: Value, weights: Value, bias: Value, build: Builder) -> New:
    """The fused kernel, or else the standard ops in a row."""
    steps, activation = match.fused_ops, match.activation
    kernel, attrs = "Conv2D" if match.head.op == "Conv2D" else "MatMul", _attributes(match.head)
    if steps:
        attrs |= {"num_args": 1, "fused_ops": steps}
        if "LeakyRelu" in steps:
            attrs["leakyrelu_alpha"] = activation.attr("alpha")
        result = build.op(f"_Fused{kernel}", data, weights, bias, role="fused", **attrs)
    else:
        result = build.op("BiasAdd", build.op(kernel, data, weights, **attrs), bias)
    return build.like(activation, result, role="early") if activation and not steps[1:] else result


def _bias_vector(bias: Tensor | None, channels: int, build: Builder, facts: Facts) -> Value:
    if bias and len(facts.shape(bias) or ()) == 1:
        return bias
    # Adding -0.0 changes no value's bits.
    value = facts.constant(bias) if bias else np.full(channels, -0.0)
    assert value is not None
    return build.constant(value.reshape(-1), DT_FLOAT, "bias")


def _attributes(head: Node) -> dict[str, Any]:
    if head.op == "Conv2D":
        return {name: value for name, value in head.proto.attr.items() if name in head.attr_names}
    flags = zip(("transpose_a", "transpose_b"), transpose_flags(head), strict=True)
    return {name: head.attr(flag, False) for name, flag in flags}
