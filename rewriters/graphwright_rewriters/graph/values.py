"""The values of constants. A weight is decoded only when it is asked for."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray
from tensorflow.python.framework import tensor_util

from graphwright_rewriters.graph.node import Tensor
from graphwright_rewriters.graph.tensors import element_count, weight_shape

Array = NDArray[Any]

_SMALL_ELEMENTS = 4096


def constant(tensor: Tensor, max_elements: int) -> Array | None:
    """The value of a `Const` of at most this size. None for any other tensor, or a damaged one."""
    node = tensor.node
    # The size comes first: a few bytes can describe a huge tensor that repeats one value.
    elements = element_count(weight_shape(node.proto)) if node.op == "Const" else None
    if elements is None or elements > max_elements:
        return None
    try:
        value: Array = tensor_util.MakeNdarray(node.proto.attr["value"].tensor)
    except (TypeError, ValueError, KeyError):
        return None
    return value


def small_constant(tensor: Tensor) -> Array | None:
    """The value of a `Const` that is no larger than a shape or a list of names."""
    return constant(tensor, _SMALL_ELEMENTS)
