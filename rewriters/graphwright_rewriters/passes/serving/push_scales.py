from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.host_needs import can_fuse
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS, PRODUCT_OPS, RESHAPE_OPS, SCALE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._affine import (
    AffineStep,
    checked_shift,
    read_step,
    varying_axes,
)
from graphwright_rewriters.passes.inference._linear import (
    LINEAR_OPS,
    Linear,
    read_linear,
    transpose_flags,
)
from graphwright_rewriters.passes.serving._base import ServingRules
from graphwright_rewriters.rewriting import (
    Builder,
    DeclinedError,
    Facts,
    GraphView,
    Match,
    Outcome,
    Rule,
    Value,
)
from graphwright_rewriters.rewriting.patterns import PREVIOUS, chain, either, op, repeated
from graphwright_rewriters.targets import NOTHING

_RECTIFIERS = ("Relu", "LeakyRelu")
_SHIFTS = ADD_OPS | {"BiasAdd"}
# Leaving out a more extreme scale could overflow or underflow the values on the way.
_MAX_SCALE = 2.0**16


class PushScales(ServingRules):
    """Fold a scale into the weights of a later op, across a rectifier or a product.

    For a positive `a`, `relu(a * x + b)` is `a * relu(x + b / a)`, so the batch normalisation
    before the `Relu` of a DenseNet loses its multiplication. Any scale passes a multiplication by
    another tensor, and a single number passes a reshape too. The half in a GELU stays, since oneDNN
    has a kernel for the whole, and so does the sixth in a hard swish under a target that has one.
    A scale and a shift just before a matrix product become its weights and a bias.

    Results change by rounding. It works on float32 on the CPU, and declines as `fold_affine` does,
    and also where a scale is beyond 65,536 or its inverse.
    """

    name = "push_scales"
    requires = NOTHING  # It is less work on any device.

    def rules(self) -> list[Rule]:
        return [_IntoProduct(), _AcrossCarriers()]


def _has_constant(node: Node, facts: Facts) -> bool:
    return any(map(facts.constant_path, node.inputs))


def _ends_no_activation(node: Node, facts: Facts) -> bool:
    """One that oneDNN has a kernel for has to stay whole."""
    gates = [_GATED, *[_HARD_SWISH] * can_fuse("_FusedHardSwish", facts.graph.context.target)]
    return node.op != "Mul" or not any(GraphView(facts).find(gate, node) for gate in gates)


# What a GELU multiplies its input by, in any spelling.
_GATED = op("Mul", either(op("Erfc", ...), op(ADD_OPS, op(("Erf", "Tanh"), ...), ...)), ...)
_HARD_SWISH = op("Mul", "x", op(SCALE_OPS, op("Relu6", op(ADD_OPS, "x", ...)), ...))
_SCALE = op(SCALE_OPS, ..., where=_has_constant)
_SHIFT = op(_SHIFTS, PREVIOUS, ..., name="shift")
_CARRIER = op(("Mul", *_RECTIFIERS, *RESHAPE_OPS), PREVIOUS, ..., where=_ends_no_activation)


class _IntoProduct(Rule):
    """(a * x + b) @ w = x @ (a * w) + b @ w. A convolution's padding would not be shifted."""

    pattern = chain(_SCALE, _SHIFT, op(PRODUCT_OPS, PREVIOUS, "w"))
    counts_as = "scales folded into later weights"

    def check_match(self, match: Match) -> bool:
        is_transposed = any(map(match.root.attr, transpose_flags(match.root)))
        return not is_transposed and _has_constant_weights(match)

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        (first, last), linear = match.steps, match.linear
        weights, shift = match.facts.weights(match.w), last.affine.shift
        if weights is None or weights.ndim != 2 or shift is None:
            return None
        if shift.shape[-1:] != weights.shape[:1] or varying_axes(shift) != [-1]:
            return None
        scaled = linear.scaled_weights(linear.input, first.affine.scale, match.facts)
        bias = checked_shift(shift.reshape(-1) @ weights, DT_FLOAT)
        assert bias is not None
        unshifted = linear.on(first.data, scaled, role="unshifted")
        return build.op("AddV2", unshifted, build.constant(bias, DT_FLOAT, "shift"))


class _AcrossCarriers(Rule):
    """f(a * x + b) @ w = f(x + b / a) @ (a * w), where f(a * y) = a * f(y)."""

    pattern = chain(_SCALE, either(_SHIFT, _CARRIER), repeated(_CARRIER, 2), op(LINEAR_OPS, ...))
    counts_as = "scales folded into later weights"

    def check_match(self, match: Match) -> bool:
        return match.nodes[-2] is not match.shift and _has_constant_weights(match)

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        linear: Linear = match.linear
        steps: list[AffineStep] = match.steps
        scale, shift = steps[0].affine.scale, steps[-1].affine.shift
        carriers = match.nodes[len(steps) : -1]
        _check_passage(scale, carriers)
        shift = None if shift is None else _shift_before(scale, shift)
        weights = linear.scaled_weights(linear.input, scale, match.facts)
        result: Value = steps[0].data
        if shift is not None:
            build = Builder(match.shift)
            amount = build.constant(shift, DT_FLOAT, "shift")
            result = build.op("AddV2", result, amount, role="unscaled")
        return linear.on(build.clone(carriers, Tensor(steps[-1].node), result, "unscaled"), weights)


def _has_constant_weights(match: Match) -> bool:
    """Of the op at the end, the scale and any shift. It leaves those as `linear` and `steps`."""
    linear, nodes = read_linear(match.root, match.facts), match.nodes[: 2 if match.shift else 1]
    if not linear or linear.data.node is not match.nodes[-2]:
        return False
    match.linear, match.steps = linear, [read_step(node, match.facts) for node in nodes]
    return all(match.steps)


def _check_passage(scale: Array, carriers: list[Node]) -> None:
    if not 1 / _MAX_SCALE <= abs(scale).min() <= abs(scale).max() <= _MAX_SCALE:
        raise DeclinedError("its scale is too large or too small to leave out on the way")
    if scale.min() < 0 and any(node.op in _RECTIFIERS for node in carriers):
        raise DeclinedError("a negative scale cannot pass a rectifier")
    if scale.size > 1 and any(node.op in RESHAPE_OPS for node in carriers):
        raise DeclinedError("only a single number can pass a reshape")


def _shift_before(scale: Array, shift: Array) -> Array | None:
    if (quotient := shift / scale).size > max(shift.size, scale.size):
        raise DeclinedError("its shift varies along other axes than its scale")
    return checked_shift(quotient, DT_FLOAT)
