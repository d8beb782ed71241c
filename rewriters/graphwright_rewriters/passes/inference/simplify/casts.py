"""Casts that change no value."""

from __future__ import annotations

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.tensors import dtype_name
from graphwright_rewriters.rewriting import Builder, Declined, Match, Outcome, Rule
from graphwright_rewriters.rewriting.patterns import either, op

# For each dtype, those that hold every one of its values.
_WIDER = {
    "bool": ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
    "uint8": ("uint16", "int16", "int32", "int64", "float16", "float32", "float64"),
    "int8": ("int16", "int32", "int64", "float16", "float32", "float64"),
    "uint16": ("int32", "int64", "float32", "float64"),
    "int16": ("int32", "int64", "float32", "float64"),
    "int32": ("int64", "float64"),
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}


class RemoveCast(Rule):
    """cast(x, t) = x, where x is a t. A cast to a wider dtype may lie between them."""

    pattern = op("Cast", either("x", op("Cast", "x", name="inner")))
    counts_as = "casts removed"

    def check_match(self, match: Match) -> bool | Declined:
        between, target = match.root.attr("SrcT"), match.root.attr("DstT")
        if (match.inner or match.root).attr("SrcT") != target:
            return False
        if match.inner and dtype_name(between) not in _WIDER.get(dtype_name(target), ()):
            return Declined("the dtype in between does not hold every value")
        return True

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        x: Tensor = match.x
        return x


RULES = (RemoveCast(),)
