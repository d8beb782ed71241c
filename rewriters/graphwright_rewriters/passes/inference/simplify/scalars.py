"""Checks, counts and masks that do nothing, which exports leave behind."""

from __future__ import annotations

from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting import Builder, Match, Outcome, Rule
from graphwright_rewriters.rewriting.patterns import constant, op


def _is_one(value: Array) -> bool:
    return not value.ndim and value.dtype.kind == "i" and bool(value == 1)


class RemoveAssert(Rule):
    """An assertion of a constant that is true does nothing."""

    pattern = op("Assert", constant("holds", lambda value: not value.ndim and bool(value)), ...)
    counts_as = "true assertions removed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        return build.op("NoOp")


class ShortRange(Rule):
    """range(n, n + 1) = [n], whose shape is known."""

    pattern = op(
        "Range", "start", op(ADD_OPS, "start", constant("one", _is_one)), constant("step", _is_one)
    )
    counts_as = "ranges of one value packed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        return build.op("Pack", match.start) if match.facts.shape(match.start) == () else None


class RemoveOnes(Rule):
    """x * ones_like(x) = x. That is the dropout of Keras 2's recurrent layers, switched off."""

    pattern = op("Mul", "x", op("OnesLike", "x"))
    counts_as = "masks of ones removed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        # A complex infinity would have become NaN.
        return None if as_dtype(match.root.attr("T")).is_complex else match.x


RULES = RemoveAssert(), ShortRange(), RemoveOnes()
