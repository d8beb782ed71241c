"""Activations that oneDNN recognises by their ops, with too little care for their constants."""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.traits import ADD_OPS, SCALE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph

# By the op at the heart of GELU or hard swish, the constants that belong round it.
# A further scale near 1 counts too, since it may be folded into one of the others.
_TRUE_CONSTANTS = {
    "Erf": (0.5**0.5, 0.5, 1.0),
    "Erfc": (0.5**0.5, 0.5, 1.0),
    "Tanh": ((2 / math.pi) ** 0.5, 0.044715, 3.0, 0.5, 1.0),
    "Relu6": (3.0, 1 / 6, 1.0),
}
APPROXIMATED_OPS = tuple(_TRUE_CONSTANTS)
_ACCEPTED_ERROR = 0.011
_ACCEPTED_FACTOR = 0.07
_HARMLESS_ERROR = 1e-4
_ARITHMETIC = (*ADD_OPS, *SCALE_OPS)
_BETWEEN_LAYER_AND_HEART = frozenset({*_ARITHMETIC, "Neg", "Square", "Pow", "Reshape"})
_LAYERS = frozenset(
    {"BiasAdd", "MatMul", "_FusedMatMul", "Conv2D", "_FusedConv2D", "DepthwiseConv2dNative"}
)
_MAX_NODES = 32
_MAX_OPS_AFTER_HEART = 4
_FLOAT_KINDS = "fV"  # NumPy gives bfloat16 the second.


def false_leaky_relu(maximum: Node, graph: LoadedGraph) -> Iterator[Use]:
    """`max(x, a * x)` becomes `LeakyRelu` of port 0 of x's node, for any one `a` of 0 or more."""
    sides = [graph.unscaled(tensor) for tensor in maximum.inputs]
    slot = int(len(sides[1][1]) > len(sides[0][1]))
    (data, factors), (other, other_factors) = sides[slot], sides[1 - slot]
    if data.node is not other.node or len(factors) == len(other_factors):
        return
    slope, x = graph.value(factors[0]), maximum.inputs[1 - slot]
    if slope is not None and slope.size > 1:
        return
    is_leaky_relu = (
        slope is not None
        and not slope.ndim
        and slope <= 1
        and graph.source(maximum.inputs[slot]).node.op == "Mul"
        and (data, factors[1:]) == (other, other_factors)
        and graph.is_first_output(x)
    )
    if not is_leaky_relu or not _takes_activation(x, graph):
        yield Use(maximum, slot)


def unfit_leaky_relu(node: Node, graph: LoadedGraph) -> Iterator[Use]:
    """`LeakyRelu` joins a fused convolution, whatever that holds already."""
    if not _takes_activation(node.inputs[0], graph):
        yield Use(node, 0)


def unfit_mish(softplus: Node, graph: LoadedGraph) -> Iterator[Use]:
    """So does mish, which has no kernel after a residual addition either."""
    if not any(user.op == "Tanh" for user, _ in softplus.uses):
        return
    data = softplus.inputs[0]
    before = graph.source(data).node
    is_residual = before.op in (*ADD_OPS, "AddN") and not _operand_ops(before, graph).isdisjoint(
        ("BiasAdd", *ADD_OPS)
    )
    if is_residual or not _takes_activation(data, graph):
        yield Use(softplus, 0)


def _takes_activation(tensor: Tensor, graph: LoadedGraph) -> bool:
    """False for what may be a swish or a hard swish, and for a padded `Conv3D` with no bias."""
    node = graph.unscaled(tensor)[0].node
    if node.op == "Mul":
        return _operand_ops(node, graph).isdisjoint(("Sigmoid", "Relu6"))
    return node.op != "Conv3D" or "Pad" not in _operand_ops(node, graph)


def _operand_ops(node: Node, graph: LoadedGraph) -> set[str]:
    return {graph.unscaled(operand)[0].node.op for operand in node.inputs}


def near_miss(heart: Node, graph: LoadedGraph) -> Iterator[Use]:
    """After a layer, GELU and hard swish are matched by constants that are merely close."""
    after = [use.node for use in graph.chain(heart, _ARITHMETIC)][:_MAX_OPS_AFTER_HEART]
    # Most uses of `Tanh` have nothing to do with GELU, whose own takes a product.
    if not after or (heart.op == "Tanh" and graph.source(heart.inputs[0]).node.op not in SCALE_OPS):
        return
    nodes = [heart, *after]
    follows_layer = is_inexact = False
    for node in nodes:
        for slot, tensor in enumerate(node.inputs):
            source = graph.source(tensor).node
            if (value := _single_float(tensor, graph)) is not None:
                numbers = [_as_factor(float(value.item()), node, slot), _joint_scale(node, graph)]
                is_inexact |= any(_is_near_miss(number, value, heart.op) for number in numbers)
            elif source.op in _LAYERS:
                follows_layer = True
            elif (
                source.op in _BETWEEN_LAYER_AND_HEART
                and source not in nodes
                and len(nodes) < _MAX_NODES
            ):
                nodes.append(source)
    if follows_layer and is_inexact:
        yield Use(heart, 0)


def _single_float(tensor: Tensor, graph: LoadedGraph) -> Array | None:
    value = graph.value(tensor)
    if value is None or value.size != 1 or value.dtype.kind not in _FLOAT_KINDS:
        return None
    return value if value.item() else None


def _as_factor(number: float, node: Node, slot: int) -> float:
    return 1 / number if number and node.op == "RealDiv" and slot == 1 else number


def _joint_scale(node: Node, graph: LoadedGraph, depth: int = _MAX_OPS_AFTER_HEART) -> float:
    """The one number that the loader may fold the constants of a product into."""
    scale = 1.0
    for slot, tensor in enumerate(node.inputs if depth and node.op in SCALE_OPS else ()):
        value = _single_float(tensor, graph)
        if value is None:
            number = _joint_scale(graph.source(tensor).node, graph, depth - 1)
        else:
            number = float(value.item())
        scale *= _as_factor(number, node, slot)
    return scale


def _is_near_miss(number: float, value: Array, heart: str) -> bool:
    """`value` is the constant that the number comes from."""
    for true in _TRUE_CONSTANTS[heart]:
        if abs(number - true) <= max(_ACCEPTED_ERROR, true * _ACCEPTED_FACTOR):
            rounded = float(value.dtype.type(true))
            # The fusion also forgets that a constant of high rank broadcasts the result.
            return value.ndim > 1 or abs(number - rounded) > true * _HARMLESS_ERROR
    return False
