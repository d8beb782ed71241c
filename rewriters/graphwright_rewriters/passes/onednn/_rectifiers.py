"""Where a `Relu` can go into oneDNN's kernel, which would turn NaN into 0, as a `LeakyRelu`.

With the least slope, a negative value becomes 1e-38 of itself, which the next layer's sums round
away, and NaN stays. Minus infinity stays too, and the next layer then gives NaN. So does the
original, as long as an infinite input also leaves it a positive infinity.
"""

from __future__ import annotations

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS, RESHAPE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.onednn._kernels import LAYERS
from graphwright_rewriters.rewriting import Facts

_LAYERS = {*LAYERS, "Conv2D", "_FusedConv2D", "DepthwiseConv2dNative", "MatMul", "_FusedMatMul"}
_LINEAR_OPS = {*ADD_OPS, *RESHAPE_OPS, "BiasAdd", "Pad", "MaxPool", "AvgPool", "Mean", "ConcatV2"}
_LINEAR_OPS |= {"Transpose", "ResizeBilinear", "ResizeNearestNeighbor"}
_ENDS = _LAYERS | {"Relu", "Shape"}
# Among fewer infinities, all might have one sign, and a sum of them would be no NaN.
_MIN_CHANNELS = 32
_MAX_NODES = 32


def may_leak(rectifier: Node, weights: Array, addend: Tensor | None, facts: Facts) -> bool:
    """The weights are those of the layer before it, with its outputs along their last axis."""
    is_plain_sum = not addend or addend.node.op in _ENDS | _LINEAR_OPS
    if weights.shape[-1] < _MIN_CHANNELS or not is_plain_sum or not _is_summed(rectifier, facts):
        return False
    return bool((weights.min(-1) <= 0).all() and (weights.max(-1) >= 0).all())


def _is_summed(rectifier: Node, facts: Facts) -> bool:
    """Whether all its paths lead to layers, by ops that a tiny negative value cannot sway."""
    nodes = [rectifier]
    for node in nodes:
        if node in node.scope.pinned or len(nodes) > _MAX_NODES or not facts.is_plain(node):
            return False
        users = [user for user, _ in node.uses if user.op not in _ENDS]
        if any(user.op not in _LINEAR_OPS for user in users):
            return False
        nodes += users
    return True
