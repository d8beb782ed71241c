"""Pads that add nothing, follow one another, or add what a convolution would itself."""

from __future__ import annotations

import numpy as np

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.traits import PAD_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting import Builder, Declined, Match, Outcome, Rule
from graphwright_rewriters.rewriting.patterns import constant, op

_MAX_AMOUNT = 2**30 - 1


def _are_amounts(value: Array) -> bool:
    is_table = value.dtype.kind == "i" and value.shape[1:] == (2,)
    return is_table and all(0 <= amount <= _MAX_AMOUNT for amount in value.ravel().tolist())


class RemovePad(Rule):
    """pad(x, 0) = x."""

    pattern = op(PAD_OPS, "x", constant("amounts", _are_amounts), ...)
    counts_as = "pads removed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        return None if match.amounts.any() else match.x


class JoinPads(Rule):
    """pad(pad(x, p), q) = pad(x, p + q)."""

    pattern = op("Pad", op("Pad", "x", constant("p", _are_amounts)), constant("q", _are_amounts))
    counts_as = "pads joined"

    def check_match(self, match: Match) -> bool:
        return len(match.p) == len(match.q)

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        return build.like(match.root, match.x, build.integers(match.p + match.q, "argument"))


class FoldPad(Rule):
    """conv(pad(x, p), w, VALID) = conv(x, w, SAME), where p is what SAME would add."""

    pattern = op(
        ("Conv2D", "DepthwiseConv2dNative"), op("Pad", "x", "p", name="pad"), "w", padding="VALID"
    )
    counts_as = "pads folded into convolutions"

    def check_match(self, match: Match) -> bool | Declined:
        facts = match.facts
        amounts, weights = facts.constant(match.p), facts.weights(match.w)
        # Kernels differ in whether they multiply their own padding, which shows with an infinity.
        if weights is None or weights.dtype.kind != "f" or not np.isfinite(weights).all():
            return Declined("the filter after it is not known to be finite", match.pad)
        same = _same_padding(match.root, facts.shape(match.x), weights.shape)
        if amounts is None or not _are_amounts(amounts) or amounts.tolist() != same:
            return Declined("it is not known to add just what SAME padding does", match.pad)
        return True

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        return build.like(match.root, match.x, match.w, padding="SAME")


RULES = RemovePad(), JoinPads(), FoldPad()


def _same_padding(
    convolution: Node, shape: Shape | None, filter_shape: tuple[int, ...]
) -> list[list[int]] | None:
    """What `SAME` adds before and after each axis, if that is known."""
    spatial = {b"NHWC": (1, 2), b"NCHW": (2, 3)}.get(convolution.attr("data_format"))
    strides, shape = convolution.attr("strides", []), (None,) * 4 if shape is None else shape
    if spatial is None or not len(shape) == len(strides) == len(filter_shape) == 4:
        return None
    # Not every kernel that reads `SAME` takes account of dilation.
    if convolution.attr("dilations") != [1] * 4:
        return None
    amounts = [[0, 0] for _ in shape]
    for axis, window in zip(spatial, filter_shape, strict=False):
        size, stride = shape[axis], strides[axis]
        if stride < 1 or size == 0 or (size is None and stride > 1):
            return None
        total = max(window - ((size or 0) % stride or stride), 0)
        amounts[axis] = [total // 2, total - total // 2]
    return amounts
