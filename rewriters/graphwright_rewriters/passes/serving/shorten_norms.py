from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.passes.serving._base import ServingPass, is_tunable
from graphwright_rewriters.rewriting import (
    Builder,
    Facts,
    Match,
    Outcome,
    Rule,
    RuleSet,
    constant,
    either,
    op,
    single_use,
)
from graphwright_rewriters.rewriting.patterns import Op, Pattern

# Adding no more than this to a score changes its weight by less than float32 can show.
_MAX_IDLE_SHIFT = 2.0**-24


@dataclass(frozen=True)
class ShortenNorms(ServingPass, RuleSet):
    """Write layer normalisation and softmax with fewer passes over their data.

    - A layer norm subtracts its mean once, and uses that difference for both the variance and the
      result. `tf.nn.batch_normalization` multiplies the data and the mean by the scale separately.
    - `tf.nn.moments` corrects the variance by the mean of the centred data. That is 0 but for
      rounding, and goes.
    - The tiny number that Hugging Face's models add to every score before a softmax goes.

    Results change by rounding. It works on float32 on the CPU, and on norms over the last axis.
    """

    name = "shorten_norms"
    needs_ops = ("Rsqrt", "Softmax")

    def rules(self) -> Sequence[Rule]:
        return [_CentreFirst(), _ScaleRowsFirst(), _DropCorrection(), _DropShift()]

    def admits(self, node: Node, facts: Facts) -> bool:
        return is_tunable(node, facts)


def _mean(data: Pattern, name: str = "") -> Op:
    return op("Mean", data, constant("axes"), name=name, keep_dims=True)


def _only(ops: str | frozenset[str], *operands: Pattern, name: str = "") -> Op:
    return single_use(op(ops, *operands, name=name))


def _is_over_last_axis(match: Match) -> bool:
    rank = len(match.facts.shape(match.x) or ())
    return rank > 1 and match.axes.reshape(-1).tolist() in ([-1], [rank - 1])


_MEAN = _mean("x", "mean")
_CENTRED = op("Sub", "x", _MEAN, name="centred")
_VARIANCE = single_use(_mean(_only("SquaredDifference", "x", _MEAN), "variance"))
_INVERSE = either(_only("Rsqrt", _only(ADD_OPS, _VARIANCE, "epsilon")), op("Rsqrt", ..., name="r"))
_SCALE = op("Mul", _INVERSE, "gain", name="scale")


class _CentreFirst(Rule):
    """x * s + (b - mean(x) * s) = (x - mean(x)) * s + b."""

    pattern = op(
        ADD_OPS,
        _only("Mul", "x", _SCALE),
        either(
            _only("Sub", "offset", _only("Mul", _MEAN, op("Mul", ..., name="scale"))),
            _only(
                ADD_OPS, _only("Mul", _only("Neg", _MEAN), op("Mul", ..., name="scale")), "offset"
            ),
        ),
    )
    counts_as = "layer norms centred"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        if not _is_over_last_axis(match) or len(match.scale.uses) != 2:
            return None
        centred = build.op("Sub", match.x, Tensor(match.mean), role="centred")
        inverse = match.r and Tensor(match.r)
        if match.variance:
            squares = build.op("Square", centred, role="squares")
            variance = build.like(match.variance, squares, match.variance.inputs[1])
            inverse = build.op("Rsqrt", build.op("AddV2", variance, match.epsilon), role="inverse")
        scale = build.op("Mul", inverse, match.gain, role="scale")
        return build.op("AddV2", build.op("Mul", centred, scale, role="scaled"), match.offset)


class _ScaleRowsFirst(Rule):
    """c * (r * g) + b = bias_add(c * r * g, b), where r has one value a row and g one a column."""

    pattern = op(
        ADD_OPS,
        _only("Mul", _CENTRED, _only("Mul", op("Rsqrt", ..., name="r"), "gain")),
        "offset",
    )
    counts_as = "layer norms scaled in place"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        shape, inverse = match.facts.shape, Tensor(match.r)
        columns = (shape(match.x) or (None,))[-1:]
        fits = columns != (None,) and shape(match.gain) == shape(match.offset) == columns
        if not (fits and _is_over_last_axis(match) and (shape(inverse) or ())[-1:] == (1,)):
            return None
        normal = build.op("Mul", Tensor(match.centred), inverse, role="normal")
        return build.op("BiasAdd", build.op("Mul", normal, match.gain, role="gained"), match.offset)


class _DropCorrection(Rule):
    """max(mean(c²) - mean(c)², 0) = mean(c²), where c = x - mean(x)."""

    pattern = op(
        "Maximum",
        op("Sub", _mean(op("Square", _CENTRED), "variance"), op("Square", _mean(_CENTRED))),
        constant("floor"),
    )
    counts_as = "variances shortened"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        is_zero = match.floor.shape == () and match.floor == 0
        return Tensor(match.variance) if is_zero and _is_over_last_axis(match) else None


class _DropShift(Rule):
    """softmax(x + c) = softmax(x)."""

    pattern = op("Softmax", op(ADD_OPS, "x", constant("c")))
    counts_as = "shifts before a softmax removed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        is_idle = match.c.shape == () and abs(match.c) <= _MAX_IDLE_SHIFT
        return build.like(match.root, match.x) if is_idle else None
