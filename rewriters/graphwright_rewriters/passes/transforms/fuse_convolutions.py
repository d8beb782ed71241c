from __future__ import annotations

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Graph, Scope
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting import Builder, Declined, Match, Outcome, PatternPass, Skip
from graphwright_rewriters.rewriting.patterns import either, op, optional, single_use
from graphwright_rewriters.targets import Feature

_RESIZED = op("ResizeBilinear", "x", "size", name="resize")
_PADDED = op("MirrorPad", optional(single_use(_RESIZED)), "pads", name="pad")
# The kernel keeps as many rows of its input as the filter is high, in a buffer of 8 MiB.
_BUFFER_ELEMENTS = 2 << 20
_WIDEST_IMAGE = 16_384


class FuseConvolutions(PatternPass):
    """Fuse a `ResizeBilinear`, a `MirrorPad` or both into the `Conv2D` that follows.

    The fused kernels never hold the enlarged image, which saves memory. They are for float32 on a
    CPU, and have no gradient.

    TensorFlow's kernels answer every image of a batch as if it were the first. So the batch has to
    be fixed at 1, in the model or with `pin_inputs`.

    It also declines what the kernels lack: half-pixel centres, which TensorFlow 2 resizes with,
    dilations, groups, explicit padding, and rows of over 8 MiB. An unknown width counts as 16,384.
    """

    name = "fuse_convolutions"
    requires = Feature.TENSORFLOW | Feature.CPU
    pattern = op("Conv2D", either(_PADDED, _RESIZED), "w")
    counts_as = "convolutions fused"
    skips = Skip.DIFFERENTIATED | Skip.COMPILED

    def scopes(self, graph: Graph) -> list[Scope]:
        saved = graph.reachable_functions((), graph.pinned_functions)
        return [scope for scope in super().scopes(graph) if scope.name not in saved]

    def check_match(self, match: Match) -> bool | Declined:
        amounts = match.facts.constant(match.pads) if match.pad else np.zeros((4, 2), np.int32)
        match.amounts = amounts
        if amounts is None or amounts.shape != (4, 2) or amounts[[0, 3]].any():
            return Declined("it is not known to pad the height and the width alone")
        refusal = _refusal(match) or _size_refusal(match, amounts)
        return Declined(refusal) if refusal else True

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        conv, pad, resize = match.root, match.pad, match.resize
        attrs = {
            "mode": pad.attr("mode") if pad else "REFLECT",
            "strides": conv.attr("strides"),
            "padding": conv.attr("padding"),
        }
        paddings = build.integers(match.amounts, "paddings")
        if not resize:
            return build.op("FusedPadConv2D", match.x, paddings, match.w, **attrs)
        attrs["resize_align_corners"] = resize.attr("align_corners")
        return build.op("FusedResizeAndPadConv2D", match.x, match.size, paddings, match.w, **attrs)


def _refusal(match: Match) -> str | None:
    conv, first = match.root, match.pad or match.resize
    if not first.has_single_use or first.device != conv.device:
        return "something else needs its input, or that is on another device"
    if is_compiled(conv.proto) or "gpu" in conv.device.lower():
        return "it is compiled or on a GPU, and the fused kernels are for a CPU"
    if not conv.attr("T") == match.x.dtype == DT_FLOAT:
        return "the fused kernels are for float32"
    if match.resize and match.resize.attr("half_pixel_centers"):
        return "its resize has half-pixel centres, which the fused kernel lacks"
    if conv.attr("data_format") != b"NHWC" or conv.attr("dilations") != [1] * 4:
        return "the fused kernels take neither dilations nor channels first"
    if conv.attr("padding") not in (b"VALID", b"SAME"):
        return "the fused kernels take no explicit padding"
    return None


def _size_refusal(match: Match, amounts: Array) -> str | None:
    facts = match.facts
    filters, image = facts.shape(match.w), facts.shape(match.root.inputs[0])
    if filters is None or image is None or None in filters or not len(filters) == len(image) == 4:
        return "the shape of its filter or its input is not known"
    height, width, depth, _ = (size or 0 for size in filters)
    if image[0] != 1:
        return "the fused kernels are wrong for a batch of several. Fix it at 1 with pin_inputs"
    if image[3] != depth or not depth:
        return "it may have groups, which the fused kernels lack"
    if height * max(image[2] or _WIDEST_IMAGE, width) * depth > _BUFFER_ELEMENTS:
        return "its rows may not fit the fused kernel's buffer. Fix their width with pin_inputs"
    is_same = match.root.attr("padding") == b"SAME"
    strides = match.root.attr("strides", [])[1:3]
    for window, stride, size, pads in zip(
        (height, width), strides, image[1:], amounts[1:], strict=False
    ):
        if is_same and window < stride:
            return "it strides past its window, which the fused kernels pad wrongly"
        if not is_same and (1 + pads.sum() if size is None else size) < window:
            return "its result may be empty, which the fused kernels refuse"
    return None
