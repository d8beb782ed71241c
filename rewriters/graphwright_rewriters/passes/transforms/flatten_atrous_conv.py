from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.options import Check
from graphwright_rewriters.rewriting import (
    Builder,
    Declined,
    Match,
    Outcome,
    PatternPass,
    Value,
    option,
)
from graphwright_rewriters.rewriting.patterns import constant, op

_MAX_UPSAMPLED_BYTES = 256 << 20
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


@dataclass(frozen=True)
class FlattenAtrousConv(PatternPass):
    """Make one convolution of `SpaceToBatchND`, a convolution and `BatchToSpaceND`.

    A `Conv2D` gets `dilations`, which is exact and costs no more. TensorFlow's depthwise kernel
    ignores those, so a depthwise filter is upsampled with zeros. NaN and infinity then spread to
    more outputs than they did, so verification tries finite inputs alone, and says so.

    The paddings must be constant. Where they are computed from the image's size, fix that with
    `pin_inputs`, and run `fold_constants` first.
    """

    name = "flatten_atrous_conv"
    needs_guards = True
    needs_constants = True
    pattern = op(
        "BatchToSpaceND",
        op(_CONVOLUTIONS, op("SpaceToBatchND", "x", constant("rate"), "pads"), "w", name="conv"),
        constant("rate"),
        "crops",
    )
    counts_as = "convolutions flattened"

    upsample: bool = option(False, "Upsample a `Conv2D`'s filter too, for a runtime that needs it.")

    def check_match(self, match: Match) -> bool | Declined:
        conv, facts, rate = match.conv, match.facts, match.rate
        is_dense = conv.attr("strides") == conv.attr("dilations") == [1] * 4
        is_usual = conv.attr("padding") == b"VALID" and conv.attr("data_format") == b"NHWC"
        if not (is_dense and is_usual and rate.shape == (2,) and rate.min() >= 1):
            return Declined("it is not a plain dilated convolution over height and width")
        if not conv.has_single_use:
            return Declined("something else needs the result of its convolution")
        pads, crops = facts.constant(match.pads), facts.constant(match.crops)
        if pads is None or crops is None or not pads.shape == crops.shape == (2, 2):
            return Declined(
                "its paddings are not constant. Run pin_inputs and fold_constants first"
            )
        if (pads < crops).any() or crops.min() < 0:
            return Declined("it crops more than it pads")
        shape = facts.shape(match.w)
        if shape is None or len(shape) != 4 or None in shape[:2]:
            return Declined("the size of its filter is not known")
        match.amounts, match.spans = pads.astype(np.int64) - crops, (np.array(shape[:2]) - 1) * rate
        return True

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        conv, facts, rate, spans = match.conv, match.facts, match.rate, match.spans
        data, padding = _padded(match.x, match.amounts, spans, build)
        if conv.op == "Conv2D" and not self.upsample:
            dilations = [1, *rate.tolist(), 1]
            return build.like(conv, data, match.w, padding=padding, dilations=dilations)
        weights = facts.weights(match.w)
        if weights is None or not np.isfinite(weights).all():
            return Declined("its filter is not a finite constant, so it cannot be upsampled")
        if weights.nbytes * int(rate[0]) * int(rate[1]) > _MAX_UPSAMPLED_BYTES:
            return Declined("its filter would take over 256 MiB when upsampled")
        upsampled = np.zeros((*(spans + 1), *weights.shape[2:]), weights.dtype)
        upsampled[:: rate[0], :: rate[1]] = weights
        facts.graph.context.assume(Check(finite_only=True))
        return build.like(conv, data, build.constant(upsampled, role="filter"), padding=padding)


def _padded(data: Value, amounts: Array, spans: Array, build: Builder) -> tuple[Value, str]:
    if not amounts.any():
        return data, "VALID"
    if amounts.tolist() == [[span // 2, span - span // 2] for span in spans.tolist()]:
        return data, "SAME"
    return build.op("Pad", data, build.integers([[0, 0], *amounts, [0, 0]], "paddings")), "VALID"
