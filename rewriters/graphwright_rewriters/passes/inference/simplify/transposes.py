"""Transposes that do nothing, or follow one another."""

from __future__ import annotations

from graphwright_rewriters.graph.tensors import as_permutation
from graphwright_rewriters.rewriting import Builder, Match, Outcome, Rule
from graphwright_rewriters.rewriting.patterns import constant, op, optional

_INNER = op("Transpose", "x", constant("first"))


class RemoveTranspose(Rule):
    """transpose(x, p) = x, where p moves no axis, or undoes an earlier transpose."""

    pattern = op("Transpose", optional(_INNER), constant("order"))
    counts_as = "transposes removed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        order = _order(match)
        return match.x if order is not None and order == sorted(order) else None


class JoinTransposes(Rule):
    """transpose(transpose(x, p), q) = transpose(x, p[q])."""

    pattern = op("Transpose", _INNER, constant("order"))
    counts_as = "transposes joined"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        if (order := _order(match)) is None:
            return None
        return build.like(match.root, match.x, build.integers(order, "argument"))


RULES = RemoveTranspose(), JoinTransposes()


def _order(match: Match) -> list[int] | None:
    """Where each axis of the root comes from in x."""
    order = as_permutation(match.order)
    if order is None or match.first is None:
        return order
    first = as_permutation(match.first)
    return None if first is None or len(first) != len(order) else [first[axis] for axis in order]
