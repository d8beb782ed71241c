"""Ops that NumPy computes to the same bits as TensorFlow, in a fifth of the time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphwright_rewriters.analysis.shapes.rules import ruled_shapes, whole
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.values import Array

# IEEE 754 fixes the results of these. TensorFlow only approximates some others, such as `Sqrt`.
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
}
_TINY = np.finfo(np.float32).tiny
_MAX_RANK = 5
_MAX_ELEMENTS = 4096


def exact_result(node: Node, inputs: Sequence[Array]) -> Array | None:
    """The output of a well-formed node, or None if it takes TensorFlow's kernel."""
    if node.op not in ("Reshape", "Squeeze") and node.op not in _ARITHMETIC:
        return None
    if node.input_dtypes != [tensor.dtype for tensor in node.inputs]:
        return None
    if node.op == "Squeeze":
        shapes = ruled_shapes(node, [inputs[0].shape], [None])
        return inputs[0].reshape(whole(shapes[0])) if shapes else None
    return _reshaped(*inputs) if node.op == "Reshape" else _computed(node.op, inputs)


def _reshaped(data: Array, sizes: Array) -> Array | None:
    if sizes.dtype.kind != "i" or sizes.ndim != 1 or not 0 < sizes.size <= _MAX_RANK:
        return None
    shape = sizes.tolist()
    return data.reshape(shape) if min(shape) > 0 and math.prod(shape) == data.size else None


def _computed(op: str, inputs: Sequence[Array]) -> Array | None:
    for value in inputs:
        if value.dtype != np.float32 or value.ndim > _MAX_RANK or value.size > _MAX_ELEMENTS:
            return None
    try:
        result = np.asarray(_ARITHMETIC[op](*inputs))
    except ValueError:
        return None
    # TensorFlow flushes subnormal numbers to zero, and the bits of a NaN are not fixed.
    sizes = abs(np.concatenate([result, *inputs], axis=None))
    return result if np.count_nonzero(sizes > _TINY) == np.count_nonzero(sizes) else None
