from __future__ import annotations

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.serving._base import ServingRules
from graphwright_rewriters.rewriting import Builder, Match, Outcome, Pattern, Rule
from graphwright_rewriters.rewriting.matcher import OpPattern
from graphwright_rewriters.rewriting.patterns import constant, either, op, single_use
from graphwright_rewriters.targets import NOTHING


class ShortenNorms(ServingRules):
    """Write layer normalisation and softmax with fewer passes over their data.

    - A layer norm subtracts its mean once, and uses that difference for both the variance and the
      result. `tf.nn.batch_normalization` multiplies the data and the mean by the scale separately.
    - `tf.nn.moments` corrects the variance by the mean of the centred data. That is 0 but for
      rounding, and goes.
    - The tiny number that Hugging Face's models add to every score before a softmax goes.

    Results change by rounding. It works on float32 on the CPU, and on norms over the last axis.
    One `FusedBatchNormV3` would be quicker only with oneDNN, from about 1,000 rows on.
    """

    name = "shorten_norms"
    requires = NOTHING  # It is less work on any device.
    needs_ops = ("Rsqrt", "Softmax")

    def rules(self) -> list[Rule]:
        return [_CentreFirst(), _ScaleRowsFirst(), _DropCorrection(), _DropShift()]


def mean(data: Pattern | str, name: str = "") -> OpPattern:
    return op("Mean", data, constant("axes"), name=name, keep_dims=True)


def _only(ops: str | frozenset[str], *operands: Pattern | str, name: str = "") -> OpPattern:
    return single_use(op(ops, *operands, name=name))


def _is_over_last_axis(match: Match) -> bool:
    rank = len(match.facts.shape(match.x) or ())
    return rank > 1 and match.axes.reshape(-1).tolist() in ([-1], [rank - 1])


MEAN = mean("x", "mean")
CENTRED = op("Sub", "x", MEAN, name="centred")
_VARIANCE = single_use(mean(_only("SquaredDifference", "x", MEAN), "variance"))
_INVERSE = either(_only("Rsqrt", _only(ADD_OPS, _VARIANCE, "epsilon")), op("Rsqrt", ..., name="r"))
_SCALE = op("Mul", _INVERSE, "gain", name="scale")


class _CentreFirst(Rule):
    """x * s + (b - mean(x) * s) = (x - mean(x)) * s + b."""

    pattern = op(
        ADD_OPS,
        _only("Mul", "x", _SCALE),
        either(
            _only("Sub", "offset", _only("Mul", MEAN, op("Mul", ..., name="scale"))),
            _only(
                ADD_OPS, _only("Mul", _only("Neg", MEAN), op("Mul", ..., name="scale")), "offset"
            ),
        ),
    )
    counts_as = "layer norms centred"

    def check_match(self, match: Match) -> bool:
        return _is_over_last_axis(match) and len(match.scale.uses) == 2

    def rewrite(self, match: Match, build: Builder) -> Outcome:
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
        _only("Mul", CENTRED, _only("Mul", op("Rsqrt", ..., name="r"), "gain")),
        "offset",
    )
    counts_as = "layer norms scaled in place"

    def check_match(self, match: Match) -> bool:
        shape = match.facts.shape
        columns = (shape(match.x) or (None,))[-1:]
        fits = columns != (None,) and shape(match.gain) == shape(match.offset) == columns
        return fits and _is_over_last_axis(match) and (shape(Tensor(match.r)) or ())[-1:] == (1,)

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        normal = build.op("Mul", Tensor(match.centred), Tensor(match.r), role="normal")
        return build.op("BiasAdd", build.op("Mul", normal, match.gain, role="gained"), match.offset)


class _DropCorrection(Rule):
    """max(mean(c²) - mean(c)², 0) = mean(c²), where c = x - mean(x)."""

    pattern = op(
        "Maximum",
        op("Sub", mean(op("Square", CENTRED), "variance"), op("Square", mean(CENTRED))),
        constant("floor", lambda floor: not floor.ndim and floor == 0),
    )
    counts_as = "variances shortened"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        return Tensor(match.variance) if _is_over_last_axis(match) else None


def _is_negligible(shift: Array) -> bool:
    """Whether adding it to a score changes its weight by less than float32 can show."""
    return not shift.ndim and bool(abs(shift) <= 2.0**-24)


class _DropShift(Rule):
    """softmax(x + c) = softmax(x)."""

    pattern = op("Softmax", op(ADD_OPS, "x", constant("c", _is_negligible)))
    counts_as = "softmax shifts removed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        return build.like(match.root, match.x)
