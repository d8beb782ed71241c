"""Activations that oneDNN recognises by their ops, with too little care for their constants."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.traits import ADD_OPS, SCALE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph

# By the op at the heart of GELU or hard swish, the constants that belong round it.
# A further scale near 1 counts too, since it may be folded into one of the others.
_TRUE_CONSTANTS = {
    "Erf": (0.5**0.5, 0.5, 1.0),
    "Relu6": (3.0, 1 / 6, 1.0),
}
APPROXIMATED_OPS = tuple(_TRUE_CONSTANTS)
_ACCEPTED_ERROR = 0.011
_ACCEPTED_FACTOR = 0.07
_HARMLESS_ERROR = 1e-4
_ARITHMETIC = (*ADD_OPS, *SCALE_OPS)
_LAYERS = frozenset({"BiasAdd", "MatMul", "Conv2D", "DepthwiseConv2dNative"})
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
    nodes = [heart, *after] if after else []
    follows_layer = is_inexact = False
    for node in nodes:
        for slot, tensor in enumerate(node.inputs):
            source = graph.source(tensor).node
            value = graph.value(tensor)
            if value is not None and value.size == 1:
                is_divisor = node.op == "RealDiv" and slot == 1
                is_inexact |= _is_near_miss(value, heart.op, is_divisor=is_divisor)
            elif source.op in _LAYERS:
                follows_layer = True
            elif source.op in _ARITHMETIC and source not in nodes and len(nodes) < _MAX_NODES:
                nodes.append(source)
    if follows_layer and is_inexact:
        yield Use(heart, 0)


def _is_near_miss(value: Array, heart: str, *, is_divisor: bool) -> bool:
    if value.dtype.kind not in _FLOAT_KINDS or not value.item():
        return False
    number = float(value.item()) ** (-1 if is_divisor else 1)
    for true in _TRUE_CONSTANTS[heart]:
        if abs(number - true) <= max(_ACCEPTED_ERROR, true * _ACCEPTED_FACTOR):
            rounded = float(value.dtype.type(true))
            # The fusion also forgets that a constant of high rank broadcasts the result.
            return value.ndim > 1 or abs(number - rounded) > true * _HARMLESS_ERROR
    return False
