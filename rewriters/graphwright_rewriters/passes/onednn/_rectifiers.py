"""Where a `Relu` can go into oneDNN's kernel, which would turn NaN into 0, as a `LeakyRelu`.

With the least slope, a negative value becomes 1e-38 of itself, which the next layer's sums round
away, and NaN stays. Minus infinity stays too, and the next layer then gives NaN. So does the
original, as long as an infinite input also leaves it a positive infinity.
"""

from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.traits import (
    ADD_OPS,
    IDENTITY_OPS,
    MEASURING_OPS,
    PRODUCT_OPS,
    RESHAPE_OPS,
)
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.passes.onednn._kernels import CONVOLUTION, DEPTHWISE, PRODUCT
from graphwright_rewriters.rewriting import Facts

_CONVOLUTIONS = {CONVOLUTION, "Conv2D", "_FusedConv2D"}
_LAYERS = {*_CONVOLUTIONS, PRODUCT, "MatMul", "_FusedMatMul"}
# Each value that these give depends on one channel alone.
_PER_CHANNEL_OPS = {*ADD_OPS, *RESHAPE_OPS, "BiasAdd", "Pad", "ConcatV2", "Transpose", "Relu"}
_PER_CHANNEL_OPS |= {"MaxPool", "AvgPool", "Mean", "ResizeBilinear", "ResizeNearestNeighbor"}
_PER_CHANNEL_OPS |= {DEPTHWISE, "DepthwiseConv2dNative"}
# A tiny value in the place of 0 changes nothing that the first give, and little in the others.
_ABSORBING_OPS = {*MEASURING_OPS, "Softmax", "LogSoftmax", "Sigmoid", "Exp", "Erf", "Erfc"}
_SMOOTH_OPS = {*_LAYERS, *_PER_CHANNEL_OPS, *PRODUCT_OPS, *IDENTITY_OPS, "Mul", "Sub", "Neg"}
_SMOOTH_OPS |= {"Sum", "Max", "Square", "SquaredDifference", "Tanh", "Relu6", "LeakyRelu", "Elu"}
# Among fewer infinities, all might have one sign, and a sum of them would be no NaN.
_MIN_CHANNELS = 32
_MAX_NODES = 32
# The least slope leaves next to nothing of this. It would leave -4 of a mask of the least float32.
_LARGEST_ADDEND = 1e12


class Rectifiers:
    """Those of one scope. Make it before any of its layers are fused."""

    def __init__(self, scope: Scope, facts: Facts) -> None:
        self._facts = facts
        abrupt = (node for node in scope if node.op not in _SMOOTH_OPS | _ABSORBING_OPS)
        self._exact = reach((t.node for node in abrupt for t in _floats(node)), self._zeros_from)
        """The nodes whose zeros have to stay 0, as for a later comparison or division."""

    def is_summed_away(self, root: Node, weights: Array, addend: Tensor | None) -> bool:
        """Whether later layers hide such a tiny value, and make NaN of an infinite input anyway.

        The weights are those of the layer before it, with its outputs along their last axis.
        """
        if weights.shape[-1] < _MIN_CHANNELS or root in self._exact or not self._is_summed(root):
            return False
        has_both_signs = (weights.min(-1) <= 0).all() and (weights.max(-1) >= 0).all()
        return bool(has_both_signs) and (not addend or self._is_moderate(addend))

    def _zeros_from(self, node: Node) -> list[Node]:
        """The inputs that decide whether it gives 0. After a bias, none does but by chance."""
        own = node.inputs[2:3] if node.op in _LAYERS else []
        terms = node.inputs if node.op in (*ADD_OPS, "BiasAdd") else own
        biases = (self._facts.weights(term) for term in terms)
        is_biased = any(bias is not None and bias.all() for bias in biases)
        return [] if is_biased or node.op in _ABSORBING_OPS else [t.node for t in _floats(node)]

    def _is_moderate(self, addend: Tensor) -> bool:
        """Whether it is made of layers' results and ordinary constants, and so holds no mask."""
        tensors = [addend]
        for tensor in tensors:
            if (value := self._facts.weights(tensor)) is not None:
                if not (value > -_LARGEST_ADDEND).all():
                    return False
            elif tensor.node.op not in (*_LAYERS, "Relu", "Relu6"):
                if tensor.node.op not in _PER_CHANNEL_OPS or len(tensors) > _MAX_NODES:
                    return False
                tensors += _floats(tensor.node)
        return True

    def _is_summed(self, rectifier: Node) -> bool:
        """Whether all its paths lead to layers, by ops that a tiny negative value cannot sway."""
        nodes, facts = [rectifier], self._facts
        for node in nodes:
            if node in node.scope.pinned or len(nodes) > _MAX_NODES or not facts.is_plain(node):
                return False
            users = [user for user, _ in node.uses if not self._ends_path(user, node)]
            if any(user.op not in _PER_CHANNEL_OPS | _CONVOLUTIONS for user in users):
                return False
            nodes += users
        return True

    def _ends_path(self, user: Node, node: Node) -> bool:
        """A shortcut ends at the `Relu` after its sum, where a layer's result has joined it."""
        if user.op in _CONVOLUTIONS:  # One with narrow groups sums too few channels.
            shape = self._facts.shape(user.inputs[1]) or ()
            return len(shape) == 4 and (shape[2] or 0) >= _MIN_CHANNELS
        return user.op in (*_LAYERS, "Shape") or (user.op == "Relu" and node.op in ADD_OPS)


def _floats(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor.dtype == DT_FLOAT]
