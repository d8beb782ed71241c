from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.tensors import Shape, as_reshape_argument, element_count
from graphwright_rewriters.graph.traits import ADD_OPS, BATCH_PRODUCT_OPS, PRODUCT_OPS, RESHAPE_OPS
from graphwright_rewriters.passes.inference._hazards.nans import must_keep_nan
from graphwright_rewriters.passes.inference._linear import may_convolve_padding_alone
from graphwright_rewriters.passes.inference._products import FUSED_ACTIVATIONS
from graphwright_rewriters.passes.serving._base import (
    ServingPass,
    is_tunable,
    only_reader,
    transpose_flags,
)
from graphwright_rewriters.rewriting import Builder, Facts, New, Rewriter, Value
from graphwright_rewriters.targets import Feature

_SHIFTS = ADD_OPS | {"BiasAdd"}
_MAX_MOVES = 4
# The batch, the axes that are summed, and those of the result, as in "abc,cde->abde".
_DENSE_EQUATION = re.compile(rb"((?:\.\.\.)?[a-zA-Z]{0,8})([a-zA-Z]{1,8}),\2([a-zA-Z]{1,8})->\1\3")


@dataclass(frozen=True)
class FuseKernels(ServingPass):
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

    def apply(self, rewriter: Rewriter) -> None:
        facts, heads = rewriter.facts, ("Conv2D", "Einsum", *PRODUCT_OPS)
        for node in (node for scope in rewriter.scopes for node in scope.with_op(*heads)):
            if not facts.is_plain(node) or len(node.inputs) != 2 or not _may_lead_to_fusion(node):
                continue
            matrix = _as_matrix(node, facts)
            if isinstance(matrix, str):
                rewriter.declined(node, matrix)
            elif matrix and (tail := _tail_of(node, matrix.channels, facts)):
                _join(node, matrix, tail, rewriter)
            elif matrix and not node.has_single_use:
                rewriter.declined(node, "something else needs its result")


class _Matrix(NamedTuple):
    """How many inputs and outputs an op's weights have, for each row or pixel."""

    depth: int
    channels: int


class _Tail(NamedTuple):
    """The nodes after a convolution or a product that its kernel takes in."""

    nodes: list[Node]
    moves: list[Node]
    bias: Tensor | None
    activation: Node | None


def _join(head: Node, matrix: _Matrix, tail: _Tail, rewriter: Rewriter) -> None:
    kind, activation = "convolutions" if head.op == "Conv2D" else "products", tail.activation
    keeps_nan = activation is not None and must_keep_nan(activation)
    steps = ["BiasAdd", *([activation.op] if activation and not keeps_nan else [])]
    on_gpu_too = steps == ["BiasAdd", "Relu"] or (steps == ["BiasAdd"] and head.op != "Conv2D")
    device = parse_device(head.device)
    is_fused = (on_gpu_too or bool(device and device.type)) and bool(tail.bias or steps[1:])
    ops = [node.op for node in (head, *tail.nodes) if node is not activation]
    is_in_a_row = not tail.bias or ops in (["Conv2D", "BiasAdd"], ["MatMul", "BiasAdd"])
    if is_fused or not is_in_a_row:
        layer = _layer(head, matrix, tail, steps if is_fused else [], rewriter.facts)
        rewriter.replace(tail.nodes[-1], layer)
        rewriter.changed(f"{kind} fused" if is_fused else f"{kind} lined up for fusion")
    elif keeps_nan:
        rewriter.declined(head, "fused with its activation, it would turn NaN into 0")
    else:
        rewriter.declined(head, "a GPU lacks that kernel, so it is left for TensorFlow to fuse")


def _may_lead_to_fusion(node: Node) -> bool:
    followers = (*_SHIFTS, *FUSED_ACTIVATIONS, *RESHAPE_OPS, "BatchToSpaceND")
    return any(user.op in followers for user, _ in node.uses)


def _as_matrix(node: Node, facts: Facts) -> _Matrix | str | None:
    """The op's weights as a fused kernel sees them, or the reason that none can be used."""
    if not is_tunable(node, facts):
        return "the fused kernels are for float32 on the CPU, outside XLA and reference variables"
    data, declared = (facts.shape(tensor) for tensor in node.inputs)
    if node.op in BATCH_PRODUCT_OPS and declared and len(declared) > 2:
        return None
    summed = _summed_axes(node, data, declared) if node.op == "Einsum" else 1
    if not summed:
        return None
    # With no products to add up, the fused kernel would skip the bias too.
    is_matrix = len(declared or ()) == 2 or node.op in ("Conv2D", "Einsum")
    if not declared or not is_matrix or not element_count(declared):
        return "the shape of its weights is not known, or is empty"
    weights = tuple(size or 0 for size in declared)
    if node.op == "Conv2D":
        if node.attr("data_format") != b"NHWC":
            return "the fused kernel takes NHWC only"
        if not data or not len(data) == len(weights) == 4 or data[3] != weights[2]:
            return "its input is not known to be one group of rank 4, which the fused kernel needs"
        if may_convolve_padding_alone(node, facts.shape):
            return "its padding is as wide as its window, so an empty image would crash the kernel"
        return _Matrix(*weights[2:])
    first, second = (node.attr(flag) for flag in transpose_flags(node))
    weights = weights[::-1] if second else weights
    has_sizes = as_reshape_argument(facts.shape(Tensor(node))) is not None
    if node.op != "MatMul" and (
        first or (data or ())[-summed:] != weights[:summed] or not has_sizes
    ):
        return "its batch cannot be made one matrix and back by constant shapes"
    return _Matrix(math.prod(weights[:summed]), math.prod(weights[summed:]))


def _summed_axes(einsum: Node, data: Shape | None, weights: Shape | None) -> int:
    """How many of the data's last axes meet the weights' first, if it is a dense layer, or 0."""
    match = _DENSE_EQUATION.fullmatch(einsum.attr("equation", b""))
    if not match or not data or not weights:
        return 0
    batch, summed, free = match.groups()
    labels = batch.replace(b"...", b"") + summed + free
    is_dense = len(set(labels)) == len(labels) and len(summed + free) == len(weights)
    return len(summed) if is_dense else 0


def _tail_of(head: Node, channels: int, facts: Facts) -> _Tail | None:
    nodes: list[Node] = []
    moves: list[Node] = []
    bias, tail, last = None, None, head
    while (node := only_reader(last, facts)) and len(moves) <= _MAX_MOVES:
        nodes.append(node)
        if node.op in FUSED_ACTIVATIONS:
            return _Tail(nodes, moves, bias, node) if _has_plain_slope(node) else tail
        if node.inputs[0].node is last and _keeps_channels(node, channels, facts):
            moves.append(node)
        elif bias is None and (bias := _bias(node, Tensor(last), channels, facts)):
            tail = _Tail(nodes[:], moves[:], bias, None)
        else:
            break
        last = node
    return tail


def _has_plain_slope(activation: Node) -> bool:
    return activation.op != "LeakyRelu" or 0 < activation.attr("alpha", 0) <= 1


def _keeps_channels(node: Node, channels: int, facts: Facts) -> bool:
    """Whether the op only moves elements, and leaves each at its place in a run of channels."""
    if node.op != "BatchToSpaceND":
        return node.op in RESHAPE_OPS
    shape, block = facts.shape(node.inputs[0]), facts.constant(node.inputs[1])
    if not shape or block is None:
        return False
    return shape[-1] == channels and block.size + 1 < len(shape)


def _bias(node: Node, data: Tensor, channels: int, facts: Facts) -> Tensor | None:
    """What the node adds, if that is one value for each channel."""
    if node.op not in _SHIFTS or (node.op == "BiasAdd" and node.inputs[0] != data):
        return None
    if node.op == "BiasAdd" and node.attr("data_format") != b"NHWC":
        return None
    bias = node.inputs[node.inputs[0] == data]
    shape, moved = facts.shape(bias), facts.shape(data)
    if not shape or not moved or len(shape) > len(moved) or element_count(shape) != channels:
        return None
    if len(shape) > 1 and facts.constant(bias) is None:
        return None
    sizes = shape[next((axis for axis, size in enumerate(shape) if size != 1), -1) :]
    return bias if moved[-len(sizes) :] == sizes else None


def _layer(head: Node, matrix: _Matrix, tail: _Tail, steps: list[str], facts: Facts) -> New:
    """A kernel with these steps, or with none the standard ops."""
    build = Builder(head)
    data: Value = head.inputs[0]
    weights: Value = head.inputs[1]
    sizes = as_reshape_argument(facts.shape(Tensor(head))) or []
    is_batch = head.op == "Einsum" or (head.op in BATCH_PRODUCT_OPS and len(sizes) != 2)
    if head.op == "Einsum" and len(facts.shape(head.inputs[1]) or ()) > 2:
        weights = build.reshape(weights, matrix)
    if is_batch:
        data = build.reshape(data, [-1, matrix.depth])
    op, attributes = "Conv2D" if head.op == "Conv2D" else "MatMul", _attributes(head)
    bias, activation = _bias_vector(tail.bias, matrix.channels, build, facts), tail.activation
    if steps:
        attributes |= {"num_args": 1, "fused_ops": steps}
        if activation and "LeakyRelu" in steps:
            attributes["leakyrelu_alpha"] = activation.attr("alpha")
        result = build.op(f"_Fused{op}", data, weights, bias, role="fused", **attributes)
    else:
        result = build.op("BiasAdd", build.op(op, data, weights, **attributes), bias)
    if activation and not steps[1:]:
        result = build.like(activation, result, role="early")
    if is_batch:
        result = build.reshape(result, sizes)
    for move in tail.moves:
        result = build.like(move, result, *move.inputs[1:], role="moved")
    return result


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
