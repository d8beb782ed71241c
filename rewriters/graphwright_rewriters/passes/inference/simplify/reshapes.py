"""Reshapes that do nothing, follow one another, or compute a shape that is known."""

from __future__ import annotations

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.marks import is_guard
from graphwright_rewriters.graph.tensors import as_reshape_argument, element_count
from graphwright_rewriters.graph.traits import RESHAPE_OPS
from graphwright_rewriters.passes.inference._reshapes import may_hold_zero_and_wildcard
from graphwright_rewriters.rewriting import Builder, Declined, GraphView, Match, Outcome, Rule
from graphwright_rewriters.rewriting.patterns import op, optional

_DATA = optional(op(RESHAPE_OPS, "x", ..., name="inner"))


class RemoveReshape(Rule):
    """reshape(x, s) = x, where x has that shape. An earlier reshape may lie between them."""

    pattern = op(RESHAPE_OPS, _DATA, ...)
    counts_as = "reshapes removed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        sizes = None if is_guard(match.root) else _sizes_of(Tensor(match.root), match)
        return match.x if sizes is not None and sizes == _sizes_of(match.x, match) else None


class FixShape(Rule):
    """reshape(x, s) = reshape(x, c), where c is a constant with -1 for the one unknown size."""

    pattern = op(RESHAPE_OPS, _DATA, ...)
    counts_as = "reshapes given a constant shape"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        root, inner = match.root, match.inner
        if root.op == "Reshape":
            gains = not match.facts.constant_path(root.inputs[1])
        else:
            gains = inner and inner.has_single_use
        sizes = _sizes_of(Tensor(root), match) if gains else None
        if sizes is None:
            return None
        return build.op("Reshape", match.x, build.integers(sizes, "argument"))


class JoinReshapes(Rule):
    """reshape(reshape(x, r), s) = reshape(x, s)."""

    pattern = op("Reshape", op(RESHAPE_OPS, "x", ..., name="inner"), "sizes")
    counts_as = "reshapes joined"

    def check_match(self, match: Match) -> bool | Declined:
        facts = match.facts
        if (
            match.inner.op == "Reshape"
            and not element_count(facts.shape(match.x))
            and may_hold_zero_and_wildcard(match.sizes, GraphView(facts))
        ):
            return Declined("if its input is empty, that shape decides what -1 means")
        return True

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        return build.like(match.root, match.x, match.sizes)


RULES = RemoveReshape(), FixShape(), JoinReshapes()


def _sizes_of(tensor: Tensor, match: Match) -> list[int] | None:
    return as_reshape_argument(match.facts.shape(tensor))
