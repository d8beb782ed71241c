"""Attention's products, with their scale and mask, and the softmax between them."""

from __future__ import annotations

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.onednn._kernels import (
    BATCH_PRODUCT,
    FUSED_BATCH_PRODUCT,
    SOFTMAX,
    kernel,
)
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes, identity_of
from graphwright_rewriters.rewriting import Builder, GraphView, Match, New, Value
from graphwright_rewriters.rewriting.patterns import PREVIOUS, chain, constant, op, optional

# The fused kernel crashes on any other.
_FUSED_RANK = 4
_MAX_RANK = 5


def _is_scale(value: Array) -> bool:
    return not value.ndim and bool(1e-30 < abs(value) < 1e30)


_PRODUCT = chain(
    op("BatchMatMulV2", "a", "b", name="product"),
    optional(op(("Mul", "RealDiv"), PREVIOUS, constant("scale", _is_scale), name="scaled")),
    optional(op(ADD_OPS, PREVIOUS, "mask")),
)
# In a row with one NaN, oneDNN's softmax has numbers too. The product's sum makes all of it NaN.
_SOFTMAX = chain(op("Softmax", "x"), op("BatchMatMulV2", PREVIOUS, ..., adj_x=False))


def fused_product(
    product: Node, view: GraphView, symbols: SymbolicShapes
) -> tuple[Node, Value] | None:
    """The last node that the kernel takes in, with its value. Not for a product with weights."""
    facts = view.facts
    ranks = {len(facts.shape(tensor) or ()) for tensor in product.inputs}
    if ranks not in ({3}, {4}, {5}) or any(map(facts.constant_path, product.inputs)):
        return None
    match = next(filter(_has_kernel, view.matches(_PRODUCT, product)), None)
    if not match:
        return None
    build, flags = Builder(product), {name: product.attr(name) for name in ("adj_x", "adj_y")}
    if match.root is product:
        return product, kernel(build, BATCH_PRODUCT, match.a, match.b, **flags)
    scale = 1 if not match.scaled else match.scale ** (1 if match.scaled.op == "Mul" else -1)
    if match.mask:
        mask = match.mask
        for _ in range(_FUSED_RANK - len(facts.shape(match.mask) or ())):
            mask = build.op("ExpandDims", mask, build.integers(0, "axis"))
        operands = _as_wide_as(mask, match, symbols)
    else:  # The kernel aborts without one. Adding -0.0 changes no value's bits.
        mask = build.constant(np.full([1] * _FUSED_RANK, -0.0), DT_FLOAT, "mask")
        operands = [match.a, match.b]
    operands += [build.constant(np.float32(scale), DT_FLOAT, "scale"), mask]
    steps = ["Mul", "Add"]
    return match.root, kernel(build, FUSED_BATCH_PRODUCT, *operands, fused_ops=steps, **flags)


def softmax_kernel(softmax: Node, view: GraphView) -> New | None:
    match = view.find(_SOFTMAX, softmax)
    is_known = match and 0 < len(view.facts.shape(match.x) or ()) <= _MAX_RANK
    return kernel(Builder(softmax), SOFTMAX, softmax.inputs[0]) if is_known else None


def small_form(node: Node, view: GraphView) -> New | None:
    """For the attention of one query, to which the loader would give kernels that wake threads."""
    facts, build, shape = view.facts, Builder(node), view.facts.shape(Tensor(node)) or ()
    if not view.allows(node) or len(shape) not in (3, 4) or shape[-2] != 1:
        return None
    if node.op == "BatchMatMulV2":
        flags = {name: node.attr(name) for name in ("adj_x", "adj_y")}
        is_layer = any(map(facts.constant_path, node.inputs))
        return None if is_layer else build.op("BatchMatMulV3", *node.inputs, Tout=DT_FLOAT, **flags)
    if not view.find(_SOFTMAX, node):
        return None
    scores, last = node.inputs[0], build.integers(-1, "axis")
    powers = build.op("Exp", build.op("Sub", scores, build.op("Max", scores, last, keep_dims=True)))
    return build.op("RealDiv", powers, build.op("Sum", powers, last, keep_dims=True))


def _has_kernel(match: Match) -> bool:
    if match.root is match.product:
        return True
    first = match.facts.shape(match.a) or ()
    mask = match.facts.shape(match.mask) if match.mask else ()
    # With nothing to sum, the kernel gives zeros without its mask.
    has_depth = first[-2 if match.product.attr("adj_x") else -1]
    if len(first) != _FUSED_RANK or not has_depth or mask is None or len(mask) > _FUSED_RANK:
        return False
    # oneDNN takes hundreds of times longer over a mask that is broadcast in these ways.
    _, heads, rows, columns = (1, 1, 1, 1, *mask)[-_FUSED_RANK:]
    return not match.mask or (columns != 1 and (heads == 1 or rows != 1))


def _as_wide_as(mask: Value, match: Match, symbols: SymbolicShapes) -> list[Value]:
    """The operands, broadcast so that their product has every axis of the mask.

    The kernel would read past the end of a mask that does not fit. Where the sizes agree, as they
    nearly always do, nothing is copied.
    """
    product, build = match.product, Builder(match.product)
    sizes = (symbols.shape(tensor) or () for tensor in (Tensor(product), match.mask))
    doubtful = [
        axis
        for axis, own, other in zip(range(3, -1, -1), *map(reversed, sizes), strict=False)
        if other != 1 and identity_of(own) != identity_of(other)
    ]
    # Where each operand has the axes of the product that it gives.
    places = (
        {0: 0, 1: 1, 2: 3 if product.attr("adj_x") else 2},
        {3: 2 if product.attr("adj_y") else 3},
    )
    sizes_and_one = build.op(
        "ConcatV2", build.op("Shape", mask), build.integers([1], "one"), build.integers(0, "axis")
    )
    operands: list[Value] = [match.a, match.b]
    for slot, own in enumerate(places):
        if wanted := {own[axis]: axis for axis in doubtful if axis in own}:
            picks = build.integers([wanted.get(place, 4) for place in range(4)], "picks")
            least = build.op("GatherV2", sizes_and_one, picks, build.integers(0, "axis"))
            shape = build.op("BroadcastArgs", build.op("Shape", operands[slot]), least)
            operands[slot] = build.op("BroadcastTo", operands[slot], shape)
    return operands
