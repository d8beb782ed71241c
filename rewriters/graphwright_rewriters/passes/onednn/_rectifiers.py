"""Where a `Relu` can go into oneDNN's kernel, which would turn NaN into 0, as a `LeakyRelu`.

With the least slope, a negative value becomes 1e-38 of itself, which the next layer's sums round
away, and NaN stays. Minus infinity stays too, and the next layer then gives NaN. So does the
original, as long as an infinite input also leaves it a positive infinity.
"""

from __future__ import annotations

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS, RESHAPE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.onednn._kernels import CONVOLUTION, DEPTHWISE, PRODUCT
from graphwright_rewriters.rewriting import Facts

_CONVOLUTIONS = {CONVOLUTION, "Conv2D", "_FusedConv2D"}
_LAYERS = {*_CONVOLUTIONS, PRODUCT, "MatMul", "_FusedMatMul"}
# Each value that these give depends on one channel alone.
_PER_CHANNEL_OPS = {*ADD_OPS, *RESHAPE_OPS, "BiasAdd", "Pad", "ConcatV2", "Transpose", "Relu"}
_PER_CHANNEL_OPS |= {"MaxPool", "AvgPool", "Mean", "ResizeBilinear", "ResizeNearestNeighbor"}
_PER_CHANNEL_OPS |= {DEPTHWISE, "DepthwiseConv2dNative"}
# Among fewer infinities, all might have one sign, and a sum of them would be no NaN.
_MIN_CHANNELS = 32
_MAX_NODES = 32


def is_summed_away(rectifier: Node, weights: Array, addend: Tensor | None, facts: Facts) -> bool:
    """Whether later layers hide such a tiny value, and make NaN of an infinite input anyway.

    The weights are those of the layer before it, with its outputs along their last axis.
    """
    is_plain_sum = not addend or addend.node.op in _LAYERS | _PER_CHANNEL_OPS
    if weights.shape[-1] < _MIN_CHANNELS or not is_plain_sum or not _is_summed(rectifier, facts):
        return False
    return bool((weights.min(-1) <= 0).all() and (weights.max(-1) >= 0).all())


def _is_summed(rectifier: Node, facts: Facts) -> bool:
    """Whether all its paths lead to layers, by ops that a tiny negative value cannot sway."""
    nodes = [rectifier]
    for node in nodes:
        if node in node.scope.pinned or len(nodes) > _MAX_NODES or not facts.is_plain(node):
            return False
        users = [user for user, _ in node.uses if not _ends_path(user, node, facts)]
        if any(user.op not in _PER_CHANNEL_OPS | _CONVOLUTIONS for user in users):
            return False
        nodes += users
    return True


def _ends_path(user: Node, node: Node, facts: Facts) -> bool:
    """A shortcut ends at the `Relu` after its sum, where a layer's result has joined it."""
    if user.op in _CONVOLUTIONS:  # One with narrow groups sums too few channels.
        shape = facts.shape(user.inputs[1]) or ()
        return len(shape) == 4 and (shape[2] or 0) >= _MIN_CHANNELS
    return user.op in (*_LAYERS, "Shape") or (user.op == "Relu" and node.op in ADD_OPS)
