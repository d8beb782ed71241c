from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import starmap

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_DOUBLE, DT_FLOAT, DT_HALF, DT_INT32

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.traits import ADD_OPS, MEASURING_OPS, PRODUCT_OPS, RESHAPE_OPS
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.passes.inference.simplify.slices import clamped
from graphwright_rewriters.rewriting import (
    Builder,
    Declined,
    Match,
    Outcome,
    Rule,
    RuleSet,
    Skip,
    Value,
)
from graphwright_rewriters.rewriting.patterns import constant, op, optional

# The Chebyshev fit of log(erfc(z) / t) + z^2 in t = 1 / (1 + z / 2) from "Numerical Recipes",
# the highest power first. Its relative error is under 1.2e-7.
_ERFC_TAIL = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)
# 2 * atanh(s) / s in powers of s^2. For |s| <= 1/3, the next term is below float32's rounding.
_ATANH_SERIES = tuple(2 / n for n in range(13, 0, -2))
_MAX_BOUNDARIES = 100
_SUMMING_OPS = PRODUCT_OPS | {"Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_ON_THE_WAY = RESHAPE_OPS | {"Mul", "Identity", "Transpose", "Pad", "Cast"}


class DecomposeOps(RuleSet):
    """Write some ops that ONNX lacks with ops that it and TFLite both have, and as accurately.

    | Op | It becomes |
    | --- | --- |
    | `Erfc` | `exp(-x * x)` times a fitted function, or 2 less that for a negative `x` |
    | `Expm1` | `tanh(x / 2) * (exp(x) + 1)` |
    | `Log1p` | The series of `2 * atanh(x / (2 + x))` near 0, and elsewhere `log(1 + x)` |
    | `Bucketize`, with up to 100 boundaries | A count of the boundaries that `x` is not below |
    | `XlaDynamicUpdateSlice`, as in a generator | A choice between `x` and the padded update |

    A GELU straight after a layer, or that only layers read, gets `1 + erf(-x)`, which runtimes
    fuse. That loses values under 1e-7 or so, as the layer's sums and oneDNN's own GELU do.

    The first three are computed in float32, also for float16 and bfloat16. In other dtypes they
    stay. It leaves the functions that XLA compiles.
    """

    name = "decompose_ops"
    needs_guards = True
    skips = Skip.COMPILED

    def rules(self) -> list[Rule]:
        formulas = {"Erfc": _erfc, "Expm1": _expm1, "Log1p": _log1p}
        return [_Gelu(), *starmap(_Decomposition, formulas.items()), _Bucketize(), _UpdateSlice()]


class _Gelu(Rule):
    """x * erfc(-x * c) = x * (1 + erf(x * c)), up to an absolute error."""

    pattern = op("Erfc", op("Mul", optional(op("Neg", "x", name="negation")), constant("c")))
    counts_as = "GELUs written with Erf"

    def check_match(self, match: Match) -> bool:
        if match.c.ndim or not match.root.has_single_use:
            return False
        [(gated, slot)] = match.root.uses
        if gated.op != "Mul" or not (_follows_layer(match.x.node) or _is_only_summed(gated)):
            return False
        other, facts = gated.inputs[1 - slot], match.facts
        factors = other.node.inputs if other.node.op == "Mul" else [other]
        return [t for t in factors if facts.constant_shape(t) != ()] == [match.x]

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        scale = build.constant(match.c if match.negation else -match.c, role="scale")
        one = build.constant(np.ones((), match.c.dtype), role="one")
        return build.op("AddV2", build.op("Erf", build.op("Mul", match.x, scale)), one)


def _follows_layer(node: Node) -> bool:
    def sources(node: Node) -> list[Node]:
        is_passed = node.op in RESHAPE_OPS or node.op in ADD_OPS or node.op == "BiasAdd"
        return [source for source, _ in node.inputs] if is_passed else []

    return any(other.op in _SUMMING_OPS for other in reach([node], sources))


def _is_only_summed(node: Node) -> bool:
    def readers(node: Node) -> list[Node]:
        return [user for user, _ in node.uses] if node.op in _ON_THE_WAY else []

    return all(
        other not in other.scope.pinned
        if other.op in _ON_THE_WAY
        else other.op in _SUMMING_OPS or other.op in MEASURING_OPS
        for other in reach([node], readers)
    )


class _Float32:
    """Builds formulas, in which a number stands for a constant."""

    def __init__(self, build: Builder) -> None:
        self._build = build

    def __call__(self, op: str, *inputs: Value | float) -> Value:
        constant = self._build.constant
        values = (constant(np.float32(x)) if isinstance(x, int | float) else x for x in inputs)
        return self._build.op(op, *values)

    def polynomial(self, coefficients: Sequence[float], x: Value) -> Value | float:
        value: Value | float = coefficients[0]
        for coefficient in coefficients[1:]:
            value = self("AddV2", self("Mul", x, value), coefficient)
        return value


class _Decomposition(Rule):
    counts_as = "ops decomposed"

    def __init__(self, name: str, formula: Callable[[_Float32, Value], Value]) -> None:
        self.pattern, self._formula = op(name, "x"), formula

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        dtype = match.root.attr("T")
        if dtype == DT_FLOAT:
            return self._formula(_Float32(build), match.x)
        if dtype not in (DT_HALF, DT_BFLOAT16):
            return Declined("its dtype needs more digits than float32 has")
        wide = build.op("Cast", match.x, DstT=DT_FLOAT)
        return build.op("Cast", self._formula(_Float32(build), wide), DstT=dtype)


def _erfc(f: _Float32, x: Value) -> Value:
    t = f("RealDiv", 2, f("AddV2", f("Abs", x), 2))
    tail = f("Mul", t, f("Exp", f("Sub", f.polynomial(_ERFC_TAIL, t), f("Square", x))))
    return f("SelectV2", f("Less", x, 0), f("Sub", 2, tail), tail)


def _expm1(f: _Float32, x: Value) -> Value:
    return f("Mul", f("Tanh", f("Mul", x, 0.5)), f("AddV2", f("Exp", x), 1))


def _log1p(f: _Float32, x: Value) -> Value:
    # tf2onnx selects by multiplying with 0 and 1, so what is not selected must be finite.
    small = f("Maximum", f("Minimum", x, 0.5), -0.5)
    ratio = f("RealDiv", small, f("AddV2", small, 2))
    near = f("Mul", ratio, f.polynomial(_ATANH_SERIES, f("Square", ratio)))
    return f("SelectV2", f("Less", f("Abs", x), 0.5), near, f("Log", f("AddV2", x, 1)))


class _Bucketize(Rule):
    """NaN is below no boundary, and so stays in the last bucket."""

    pattern = op("Bucketize", "x")
    counts_as = "ops decomposed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        boundaries, dtype = list(match.root.attr("boundaries", ())), match.root.attr("T")
        if not 0 < len(boundaries) <= _MAX_BOUNDARIES or boundaries != sorted(boundaries):
            return Declined("its boundaries are too many, or are not in order")
        # The kernel compares an integer with a boundary as a float32.
        x = match.x if dtype in (DT_FLOAT, DT_DOUBLE) else build.op("Cast", match.x, DstT=DT_FLOAT)
        edges = build.constant(np.array(boundaries, "f8" if dtype == DT_DOUBLE else "f4"))
        last = build.integers(-1, "axis")
        below = build.op("Less", build.op("ExpandDims", x, last), edges)
        above = build.op("Sum", build.op("Cast", below, DstT=DT_INT32), last)
        return build.op("Sub", build.integers(len(boundaries), "count"), above)


class _UpdateSlice(Rule):
    pattern = op("XlaDynamicUpdateSlice", "x", "update", "start")
    counts_as = "ops decomposed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        whole, part = (
            build.op("Shape", tensor, out_type=match.start.dtype)
            for tensor in (match.x, match.update)
        )
        room = build.op("Sub", whole, part, role="room")
        start = clamped(build, match.start, room)
        margins = build.op("Pack", start, build.op("Sub", room, start), axis=1)
        # Not every runtime pads booleans.
        f = _Float32(build)
        is_inside = f("Greater", f("Pad", f("Fill", part, 1), margins), 0)
        return f("SelectV2", is_inside, f("Pad", match.update, margins), match.x)
