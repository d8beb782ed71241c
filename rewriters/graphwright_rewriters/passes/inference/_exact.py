"""Ops that are computed here to the same bits as TensorFlow, in a fifth of the time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_rewriters.analysis.shapes.rules import ruled_shapes, whole
from graphwright_rewriters.analysis.shapes.sizes import SIZE_OPS, ruled_sizes, sizes_in
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.traits import RESHAPE_OPS
from graphwright_rewriters.graph.values import Array

# IEEE 754 fixes the results of these. TensorFlow only approximates some others, such as `Sqrt`.
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
}
_EXACT_OPS = SIZE_OPS | {*_ARITHMETIC, "Transpose"}
_TINY = np.finfo(np.float32).tiny
_MAX_RANK = 5
_MAX_ELEMENTS = 4096


def exact_result(node: Node, inputs: Sequence[Array]) -> Array | None:
    """The output of a well-formed node, or None if it takes TensorFlow's kernel."""
    op = node.op
    if op not in _EXACT_OPS or node.input_dtypes != [tensor.dtype for tensor in node.inputs]:
        return None
    if op == "Reshape":
        return _reshaped(*inputs)
    if op in _ARITHMETIC and inputs[0].dtype.kind == "f":
        return _computed(op, inputs)
    if any(value.ndim > _MAX_RANK or not value.size for value in inputs):
        return None
    shapes, contents = [value.shape for value in inputs], list(map(sizes_in, inputs))
    outputs = ruled_shapes(node, shapes, contents)
    if not outputs or len(outputs) > 1 or (shape := whole(outputs[0])) is None:
        return None
    if op in RESHAPE_OPS:
        return inputs[0].reshape(shape)
    if op == "Transpose":
        return inputs[0].transpose(inputs[1]).copy()
    sizes = ruled_sizes(node, shapes, contents, outputs)
    elements = whole(sizes[0]) if sizes else None
    return None if elements is None else np.array(elements, _kind(node)).reshape(shape)


def _kind(node: Node) -> type[np.int32 | np.int64]:
    return np.int32 if node.output_dtypes == [DT_INT32] else np.int64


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
