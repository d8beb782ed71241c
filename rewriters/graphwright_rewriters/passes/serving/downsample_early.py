from __future__ import annotations

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.passes.serving._base import ServingPass, is_tunable, only_reader
from graphwright_rewriters.rewriting import Builder, Facts, GraphView, Match, New, Rewriter, Value
from graphwright_rewriters.rewriting.patterns import op, optional, single_use

_UNIT = [1, 1, 1, 1]
# None of these tells 0.0 from -0.0, which a pool does not keep apart.
_PIXELWISE = ("BiasAdd", "Add", "AddV2", "Sub", "Mul", "Relu", "Relu6", "LeakyRelu", "Elu")
_MAX_PIXELWISE = 8
# With fewer filters, pooling the wider input costs more than the convolution saves.
_MIN_FILTERS = 32


class DownsampleEarly(ServingPass):
    """Shrink an image before the convolutions that would compute pixels only to lose them.

    - Where only strided 1 by 1 convolutions read a tensor, as at the end of each stage of a
      ResNet, the stride moves back through biases, activations and sums into the convolutions
      before them.
    - An `AvgPool` with a stride moves before a 1 by 1 convolution of at least 32 filters, as in a
      DenseNet's transitions. This changes results by rounding.

    It works on float32 in NHWC on the CPU. A stride passes only tensors of known height and width.
    """

    name = "downsample_early"
    needs_ops = ("Conv2D",)

    def apply(self, rewriter: Rewriter) -> None:
        view = GraphView(rewriter.facts, is_tunable)
        for scope in rewriter.scopes:
            for pool in scope.with_op("AvgPool"):
                if match := view.find(_POOLED, pool):
                    rewriter.replace(pool, _pooled_first(match))
                    rewriter.changed("pools moved before convolutions")
            _move_strides(scope, rewriter)


def _move_strides(scope: Scope, rewriter: Rewriter) -> None:
    pending = list(scope.with_op("Conv2D"))
    tried: set[Node] = set()
    while pending:
        node = pending.pop()
        if not node.is_live or not _is_subsampler(node, rewriter.facts):
            continue
        if (root := node.inputs[0].node) not in tried:
            tried.add(root)
            strided = _move_stride(root, node.attr("strides"), rewriter)
            rewriter.changed("strides moved to earlier convolutions", len(strided))
            pending += strided
            # A tensor that had an unstrided reader may have none now.
            tried.difference_update(new.inputs[0].node for new in strided)


def _filter_shape(node: Node, facts: Facts) -> tuple[int, ...] | None:
    """That of a plain NHWC convolution with constant weights."""
    if node.op != "Conv2D" or not is_tunable(node, facts) or node.attr("dilations") != _UNIT:
        return None
    if node.attr("data_format") != b"NHWC" or node.attr("padding") not in (b"SAME", b"VALID"):
        return None
    shape = whole(facts.constant_shape(node.inputs[1]))
    return shape if shape and len(shape) == 4 and all(shape) else None


def _is_stride(strides: list[int]) -> bool:
    return len(strides) == 4 and strides[0] == strides[3] == min(strides) == 1 < max(strides)


def _is_subsampler(node: Node, facts: Facts) -> bool:
    if node.op != "Conv2D" or not _is_stride(node.attr("strides", [])):
        return False
    return (_filter_shape(node, facts) or ())[:2] == (1, 1)


def _is_wide_and_pointwise(node: Node, facts: Facts) -> bool:
    shape = _filter_shape(node, facts)
    return shape is not None and shape[:2] == (1, 1) and shape[3] >= _MIN_FILTERS


_POINTWISE = op("Conv2D", "x", ..., name="conv", strides=_UNIT, where=_is_wide_and_pointwise)
_BIASED = op("BiasAdd", single_use(_POINTWISE), ..., name="shift", data_format="NHWC")
_POOLED = op(
    "AvgPool",
    optional(single_use(_BIASED)),
    data_format="NHWC",
    where=lambda pool, _: _is_stride(pool.attr("strides", [])),
)


def _pooled_first(match: Match) -> Value:
    """pool(conv(x, w) + b) = conv(pool(x), w) + b, for a window of 1 by 1."""
    pooled = Builder.like(match.root, match.x, role="early")
    return Builder.replay(pooled, filter(None, (match.conv, match.shift)), "pooled")


def _move_stride(root: Node, strides: list[int], rewriter: Rewriter) -> list[Node]:
    """Compute only the pixels of `root` that its readers take. Gives the newly strided nodes."""
    readers, facts = list(root.uses), rewriter.facts
    if root.control_users or root in root.scope.pinned:
        return []
    if not all(
        slot == 0 and _is_subsampler(user, facts) and user.attr("strides") == strides
        for user, slot in readers
    ):
        return []
    region = _region(root, facts)
    if not any(node.op == "Conv2D" for node in region):
        return []
    copies: dict[Node, New] = {}
    for node in reversed(region):
        if node.op == "Conv2D":
            copies[node] = _strided(node, strides, facts)
        else:
            inputs = [
                copies.get(tensor.node) or _subsampled(tensor, node, strides, facts)
                for tensor in node.inputs
            ]
            copies[node] = Builder.like(node, *inputs, role="strided")
    rewriter.replace_all(
        {
            Tensor(user): Builder.like(user, copies[root], user.inputs[1], strides=_UNIT)
            for user, _ in readers
        }
    )
    return [new.node for new in copies.values() if new.node and new.op == "Conv2D"]


def _region(root: Node, facts: Facts) -> list[Node]:
    """The nodes that only `root` needs and that can make fewer pixels, readers first."""
    region = [root] if _can_skip_pixels(root, facts) else []
    for node in region:
        for source, _ in node.inputs if node.op != "Conv2D" else ():
            is_own = len(region) < _MAX_PIXELWISE and only_reader(source, facts) is node
            if is_own and not _is_per_channel(Tensor(source), facts):
                region += [source] if _can_skip_pixels(source, facts) else []
    return region


def _can_skip_pixels(node: Node, facts: Facts) -> bool:
    if node.op == "Conv2D":
        return _filter_shape(node, facts) is not None and node.attr("strides") == _UNIT
    if node.op not in _PIXELWISE or not is_tunable(node, facts):
        return False
    shape = facts.shape(Tensor(node))
    if not shape or len(shape) != 4 or not all(shape[1:]):
        return False
    return node.attr("data_format", b"NHWC") == b"NHWC" and all(
        _is_per_channel(tensor, facts) or (facts.shape(tensor) or ())[1:] == shape[1:]
        for tensor in node.inputs
    )


def _is_per_channel(tensor: Tensor, facts: Facts) -> bool:
    shape = facts.shape(tensor)
    return shape is not None and all(size == 1 for size in shape[-3:-1])


def _subsampled(tensor: Tensor, user: Node, strides: list[int], facts: Facts) -> Value:
    if _is_per_channel(tensor, facts):
        return tensor
    # A pool of one pixel is several times quicker than a strided slice.
    return Builder(user).op(
        "AvgPool", tensor, role="subsampled", ksize=_UNIT, strides=strides, padding="VALID"
    )


def _strided(convolution: Node, strides: list[int], facts: Facts) -> New:
    new = Builder.like(convolution, *convolution.inputs, role="strided", strides=strides)
    window = (_filter_shape(convolution, facts) or ())[:2]
    if window != (1, 1) and convolution.attr("padding") == b"SAME":
        # With a stride, `SAME` may pad otherwise, and so take other pixels.
        amounts = [amount for size in window for amount in ((size - 1) // 2, size // 2)]
        new.attrs |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *amounts, 0, 0]}
    return new
