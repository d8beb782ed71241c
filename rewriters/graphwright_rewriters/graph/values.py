"""The values of constants. A weight is decoded only when it is asked for."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.framework import tensor_util

from graphwright_rewriters.graph.ir import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape, element_count, shape_from_proto
from graphwright_rewriters.graph.weights import MIN_WEIGHT_BYTES, Weight, Weights
from graphwright_rewriters.graph.weights import Array as Array

_SMALL_ELEMENTS = 4096
# TensorFlow's own conversions take ten times as long as these commonest dtypes need.
_COMMON: dict[int, tuple[np.dtype[Any], str]] = {
    types_pb2.DT_FLOAT: (np.dtype(np.float32), "float_val"),
    types_pb2.DT_DOUBLE: (np.dtype(np.float64), "double_val"),
    types_pb2.DT_INT32: (np.dtype(np.int32), "int_val"),
    types_pb2.DT_INT64: (np.dtype(np.int64), "int64_val"),
}
# These are stored as the bytes of their arrays.
_PACKED: dict[int, np.dtype[Any]] = {
    dtype.as_datatype_enum: np.dtype(dtype.as_numpy_dtype)
    for dtype in tensor_util._TENSOR_CONTENT_TYPES
    if not dtype.is_quantized
}


class Constant:
    """What has been read of a `Const` so far. Only a small value is kept."""

    __slots__ = ("content_bytes", "dtype", "elements", "shape", "value")

    def __init__(self, shape: Shape | None, elements: int | None, dtype: int) -> None:
        self.shape, self.elements, self.dtype = shape, elements, dtype
        self.content_bytes = 0
        self.value: Array | None = None


def constant_of(node: Node) -> Constant:
    """The record of a `Const`."""
    known: Constant | None = node.constant
    if known is not None:
        return known
    stored = node.proto.attr
    value = stored["value"].tensor if "value" in stored else None
    dtype = 0 if value is None else value.dtype
    # TensorFlow aborts on a value of another dtype than its node's, so that counts as damaged.
    if value is None or node.output_dtypes not in ([dtype], None):
        node.constant = known = Constant(None, None, dtype)
    else:
        shape = shape_from_proto(value.tensor_shape)
        node.constant = known = Constant(shape, element_count(shape), dtype)
    return known


def constant(tensor: Tensor, max_elements: int) -> Array | None:
    """The value of a `Const` of at most this size. None for any other tensor, or a damaged one.

    The array may be shared, and is read-only.
    """
    node = tensor.node
    if node.op != "Const":
        return None
    # The size comes first: a few bytes can describe a huge tensor that repeats one value.
    elements = constant_of(node).elements
    return None if elements is None or elements > max_elements else spelled_out(node, max_elements)


def small_constant(tensor: Tensor) -> Array | None:
    """The value of a `Const` that is no larger than a shape or a list of names."""
    return constant(tensor, _SMALL_ELEMENTS)


def spelled_out(node: Node, max_repeated: int) -> Array | None:
    """The value of a `Const` of any size, unless a few bytes in the file stand for a huge one."""
    known = constant_of(node)
    if known.value is not None or known.elements is None:
        return known.value
    try:
        proto = node.proto.attr["value"].tensor
        value = _decode(proto, node.scope.graph.weights, known, max_repeated)
    except (TypeError, ValueError, KeyError):
        return None
    if known.elements <= _SMALL_ELEMENTS:
        known.value = value
    return value


def stored_bytes(node: Node) -> int:
    """The room that a `Const` takes in the file. Finding that out anew would serialize it."""
    known = constant_of(node)
    if not known.content_bytes:
        stored = node.proto.attr["value"]
        size = stored.ByteSize()
        weight = weight_of(node) if size < MIN_WEIGHT_BYTES else None
        known.content_bytes = size if weight is None else weight.size
    return known.content_bytes


def weight_of(node: Node) -> Weight | None:
    """The bytes of a `Const` whose value is held outside its node."""
    weights, stored = node.scope.graph.weights, node.proto.attr
    if not weights or "value" not in stored:
        return None
    return weights.get(stored["value"].tensor.tensor_content)


def tensor_proto(node: Node) -> TensorProto | None:
    """The value of a `Const` as a file has it. That of a large one is a copy."""
    proto = node.attr("value")
    return proto and node.scope.graph.weights.resolved(proto)


def write_constant(node: Node, value: Array, dtype: int) -> None:
    """Give a value to a `Const` that has none. A large array is kept, and must not change."""
    stored = node.edit_attrs()
    stored["dtype"].type = dtype
    proto = stored["value"].tensor
    graph, kind = node.scope.graph, _PACKED.get(dtype)
    is_weight = (
        graph.holds_weights_apart
        and kind is not None
        and value.size * kind.itemsize >= MIN_WEIGHT_BYTES
    )
    if dtype not in _COMMON and not (is_weight and value.dtype == kind):
        proto.CopyFrom(tensor_util.make_tensor_proto(value, dtype, value.shape))
        return
    value = np.asarray(value, kind)
    proto.dtype = dtype
    shape = proto.tensor_shape
    shape.SetInParent()
    for size in value.shape:
        shape.dim.add().size = size
    known = node.constant = Constant(value.shape, value.size, dtype)
    if is_weight:
        value.flags.writeable = False
        proto.tensor_content = graph.weights.add(Weight.of_array(value))
        known.content_bytes = value.nbytes
    elif value.size == 1:
        getattr(proto, _COMMON[dtype][1]).append(value.item())
    else:
        proto.tensor_content = content = value.tobytes()
        known.content_bytes = len(content)
        if value.size <= _SMALL_ELEMENTS:
            known.value = np.ndarray(value.shape, kind, content)


def _decode(
    proto: TensorProto, weights: Weights, known: Constant, max_repeated: int
) -> Array | None:
    shape, elements = cast("tuple[int, ...]", known.shape), known.elements or 0
    kind, field = _COMMON.get(known.dtype, (None, ""))
    content = proto.tensor_content
    if (weight := weights.get(content)) is not None:
        known.content_bytes = weight.size
        if proto.dtype in _PACKED:
            return weight.array(_PACKED[proto.dtype], shape)
        proto = weights.resolved(proto)
    elif field and content:
        known.content_bytes = len(content)
        return np.frombuffer(content, kind).reshape(shape)
    value: Array
    listed = getattr(proto, field) if field else []
    if field and elements == len(listed) <= _SMALL_ELEMENTS:
        value = np.array(listed[:], kind).reshape(shape)
    elif len(listed) == 1 < elements <= max_repeated:
        value = np.full(shape, listed[0], kind)
    elif elements <= max_repeated or elements <= proto.ByteSize():
        value = tensor_util.MakeNdarray(proto)
    else:
        return None
    value.flags.writeable = False
    return value
