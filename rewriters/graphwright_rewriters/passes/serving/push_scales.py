from __future__ import annotations

from dataclasses import dataclass

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.traits import ADD_OPS, PRODUCT_OPS, RESHAPE_OPS, SCALE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._affine import (
    Step,
    UnsafeError,
    checked_shift,
    read_step,
    varying_axes,
)
from graphwright_rewriters.passes.inference._linear import LINEAR_OPS, Linear, read_linear
from graphwright_rewriters.passes.serving._base import (
    ServingPass,
    is_tunable,
    only_reader,
    transpose_flags,
)
from graphwright_rewriters.rewriting import Builder, Facts, New, Rewriter, Value

_RECTIFIERS = ("Relu", "LeakyRelu")
_SHIFTS = ADD_OPS | {"BiasAdd"}
_MAX_CARRIERS = 4
# Leaving out a more extreme scale could overflow or underflow the values on the way.
_MAX_SCALE = 2.0**16


@dataclass(frozen=True)
class PushScales(ServingPass):
    """Fold a scale into the weights of a later op, across a rectifier or a product.

    For a positive `a`, `relu(a * x + b)` is `a * relu(x + b / a)`, so the batch normalisation
    before the `Relu` of a DenseNet loses its multiplication. Any scale passes a multiplication by
    another tensor, and a single number passes a reshape too. The half in a GELU stays, since oneDNN
    has a kernel for the whole.
    A scale and a shift just before a matrix product become its weights and a bias.

    Results change by rounding. It works on float32 on the CPU, and declines as `fold_affine` does,
    and also where a scale is beyond 65,536 or its inverse.
    """

    name = "push_scales"

    def apply(self, rewriter: Rewriter) -> None:
        facts = rewriter.facts
        for node in (node for scope in rewriter.scopes for node in scope.with_op(*SCALE_OPS)):
            has_constant = any(map(facts.constant_path, node.inputs))
            if has_constant and is_tunable(node, facts) and (found := _path_from(node, facts)):
                path, linear = found
                try:
                    if result := _pushed(path, linear, facts):
                        rewriter.replace(linear.node, result)
                        rewriter.changed("scales folded into later weights")
                except UnsafeError as error:
                    rewriter.declined(node, str(error))


def _path_from(scale: Node, facts: Facts) -> tuple[list[Node], Linear] | None:
    """The scale, any shift and the ops that a scale can pass, and the linear op that ends them."""
    path = [scale]
    while (node := only_reader(path[-1], facts)) and len(path) <= _MAX_CARRIERS:
        [(_, slot)] = path[-1].uses
        if node.op in LINEAR_OPS:
            linear = read_linear(node, facts)
            return (path, linear) if linear and linear.data_slot == slot and path[1:] else None
        is_shift = node.op in _SHIFTS and len(path) == 1
        if not is_shift and node.op not in ("Mul", *_RECTIFIERS, *RESHAPE_OPS):
            break
        if node.op == "Mul" and _is_gate(node.inputs[1 - slot].node):
            break
        path.append(node)
    return None


def _is_gate(node: Node) -> bool:
    """Whether it is what a GELU multiplies its input by, in any spelling."""
    operands = [source for source, _ in node.inputs] if node.op in ADD_OPS else []
    return node.op == "Erfc" or any(source.op in ("Erf", "Tanh") for source in operands)


def _pushed(path: list[Node], linear: Linear, facts: Facts) -> New | None:
    has_shift = path[1].op in _SHIFTS
    steps = [step for node in path[: 1 + has_shift] if (step := read_step(node, facts))]
    carriers = path[len(steps) :]
    if len(steps) <= has_shift:
        return None
    if not carriers:
        return _into_product(steps, linear, facts)
    scale = steps[0].affine.scale
    _check_passage(scale, carriers)
    shift = steps[-1].affine.shift
    shift = None if shift is None else _shift_before(scale, shift)
    weights = linear.scaled_weights(linear.input, scale, facts)
    result: Value = steps[0].data
    previous = steps[-1].node
    if shift is not None:
        build = Builder(previous)
        result = build.op(
            "AddV2", result, build.constant(shift, DT_FLOAT, "shift"), role="unscaled"
        )
    for node in carriers:
        inputs = [result if tensor.node is previous else tensor for tensor in node.inputs]
        result, previous = Builder.like(node, *inputs, role="unscaled"), node
    return linear.on(result, weights)


def _into_product(steps: list[Step], linear: Linear, facts: Facts) -> New | None:
    """`(a * x + b) @ w` is `x @ (a * w) + b @ w`. A convolution's padding would not be shifted."""
    product, shift = linear.node, steps[-1].affine.shift
    if product.op not in PRODUCT_OPS or any(map(product.attr, transpose_flags(product))):
        return None
    weights = facts.weights(linear.weights)
    if weights is None or weights.ndim != 2 or linear.data_slot or shift is None:
        return None
    if shift.shape[-1:] != weights.shape[:1] or varying_axes(shift) != [-1]:
        return None
    scaled = linear.scaled_weights(linear.input, steps[0].affine.scale, facts)
    bias = checked_shift(shift.reshape(-1) @ weights, DT_FLOAT)
    assert bias is not None
    build, unshifted = Builder(product), linear.on(steps[0].data, scaled, role="unshifted")
    return build.op("AddV2", unshifted, build.constant(bias, DT_FLOAT, "shift"))


def _check_passage(scale: Array, carriers: list[Node]) -> None:
    if not 1 / _MAX_SCALE <= abs(scale).min() <= abs(scale).max() <= _MAX_SCALE:
        raise UnsafeError("its scale is too large or too small to leave out on the way")
    if scale.min() < 0 and any(node.op in _RECTIFIERS for node in carriers):
        raise UnsafeError("a negative scale cannot pass a rectifier")
    if scale.size > 1 and any(node.op in RESHAPE_OPS for node in carriers):
        raise UnsafeError("only a single number can pass a reshape")


def _shift_before(scale: Array, shift: Array) -> Array | None:
    if (quotient := shift / scale).size > max(shift.size, scale.size):
        raise UnsafeError("its shift varies along other axes than its scale")
    return checked_shift(quotient, DT_FLOAT)
