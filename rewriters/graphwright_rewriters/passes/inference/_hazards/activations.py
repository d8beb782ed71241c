"""Activations that oneDNN recognises by their ops, with too little care for their constants."""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.traits import ADD_OPS, SCALE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._hazards.hazard import Hazard, Scaled, hazard
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.rewriting import Match
from graphwright_rewriters.rewriting.patterns import edge, either, op

# By the op at the core of GELU or hard swish, the constants that belong round it.
# A further scale near 1 counts too, since it may be folded into one of the others.
_TRUE_CONSTANTS = {
    "Erf": (0.5**0.5, 0.5, 1.0),
    "Erfc": (0.5**0.5, 0.5, 1.0),
    "Tanh": ((2 / math.pi) ** 0.5, 0.044715, 3.0, 0.5, 1.0),
    "Relu6": (3.0, 1 / 6, 1.0),
}
_ACCEPTED_ERROR = 0.011
_ACCEPTED_FACTOR = 0.07
_HARMLESS_ERROR = 1e-4
_ARITHMETIC = (*ADD_OPS, *SCALE_OPS)
_BETWEEN_LAYER_AND_CORE = frozenset({*_ARITHMETIC, "Neg", "Square", "Pow", "Reshape"})
_LAYERS = frozenset(
    {"BiasAdd", "MatMul", "_FusedMatMul", "Conv2D", "_FusedConv2D", "DepthwiseConv2dNative"}
)
_MAX_NODES = 32
_MAX_OPS_AFTER_CORE = 4
_FLOAT_KINDS = "fV"  # NumPy gives bfloat16 the second.

# Swish and hard swish, or a padded `Conv3D` with no bias: those kernels take no further activation.
_FULL_KERNEL = either(
    op("Mul", Scaled(op(("Sigmoid", "Relu6"), ...)), ...), op("Conv3D", Scaled(op("Pad", ...)), ...)
)
_RESIDUAL = op((*ADD_OPS, "AddN"), Scaled(op(("BiasAdd", *ADD_OPS), ...)), ..., commutes=True)
_SIDES = edge("edge", Scaled("data", "factors")), edge("x", Scaled("other", "other_factors"))


@hazard("activations", op("Maximum", *_SIDES, commutes=True))
def false_leaky_relu(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """`max(x, a * x)` becomes `LeakyRelu` of port 0 of x's node, for any one `a` of 0 or more."""
    factors = match.factors
    if match.data.node is not match.other.node or len(factors) <= len(match.other_factors):
        return
    slope = graph.value(factors[0])
    if slope is not None and slope.size > 1:
        return
    is_leaky_relu = (
        slope is not None
        and not slope.ndim
        and slope <= 1
        and graph.source(match.edge.tensor).node.op == "Mul"
        and (match.data, factors[1:]) == (match.other, match.other_factors)
        and graph.is_first_output(match.x.tensor)
    )
    if not is_leaky_relu or graph.find(_FULL_KERNEL, match.other.node):
        yield match.edge


unfit_leaky_relu = Hazard("activations", op("LeakyRelu", edge("edge", Scaled(_FULL_KERNEL))))
"""`LeakyRelu` joins a fused convolution, whatever that holds already."""


@hazard("activations", op("Softplus", edge("edge", either(_RESIDUAL, Scaled(_FULL_KERNEL)))))
def unfit_mish(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """So does mish, which has no kernel after a residual addition either."""
    if any(user.op == "Tanh" for user, _ in match.root.uses):
        yield match.edge


# Most uses of `Tanh` have nothing to do with GELU, whose own takes a product.
@hazard("activations", either(op(("Erf", "Erfc", "Relu6"), ...), op("Tanh", op(SCALE_OPS, ...))))
def near_miss(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """After a layer, GELU and hard swish are matched by constants that are merely close."""
    core = match.root
    after = [use.node for use in graph.readers(core, _ARITHMETIC)][:_MAX_OPS_AFTER_CORE]
    if not after:
        return
    nodes = [core, *after]
    follows_layer = is_inexact = False
    for node in nodes:
        for slot, tensor in enumerate(node.inputs):
            source = graph.source(tensor).node
            if (value := _single_float(tensor, graph)) is not None:
                numbers = [_as_factor(float(value.item()), node, slot), _joint_scale(node, graph)]
                is_inexact |= any(_is_near_miss(number, value, core.op) for number in numbers)
            elif source.op in _LAYERS:
                follows_layer = True
            elif (
                source.op in _BETWEEN_LAYER_AND_CORE
                and source not in nodes
                and len(nodes) < _MAX_NODES
            ):
                nodes.append(source)
    if follows_layer and is_inexact:
        yield Use(core, 0)


def _single_float(tensor: Tensor, graph: LoadedGraph) -> Array | None:
    value = graph.value(tensor)
    if value is None or value.size != 1 or value.dtype.kind not in _FLOAT_KINDS:
        return None
    return value if value.item() else None


def _as_factor(number: float, node: Node, slot: int) -> float:
    return 1 / number if number and node.op == "RealDiv" and slot == 1 else number


def _joint_scale(node: Node, graph: LoadedGraph, depth: int = _MAX_OPS_AFTER_CORE) -> float:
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


def _is_near_miss(number: float, value: Array, core: str) -> bool:
    """`value` is the constant that the number comes from."""
    for true in _TRUE_CONSTANTS[core]:
        if abs(number - true) <= max(_ACCEPTED_ERROR, true * _ACCEPTED_FACTOR):
            rounded = float(value.dtype.type(true))
            # The fusion also forgets that a constant of high rank broadcasts the result.
            return value.ndim > 1 or abs(number - rounded) > true * _HARMLESS_ERROR
    return False
