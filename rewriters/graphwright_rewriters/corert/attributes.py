"""TensorFlow's attributes and dtypes, as a program holds them."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.tensor_pb2 import TensorProto

from graphwright_rewriters.corert.program import DenseAttr, FloatAttr, ShapeAttr, TypeAttr
from graphwright_rewriters.graph import Node, attrs, tensors
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.support.limits import MAX_PROTO_BYTES

_NUMBERS = {
    tf.bfloat16: "bf16",
    tf.half: "f16",
    tf.float32: "f32",
    tf.float64: "f64",
    tf.bool: "i1",
    tf.int8: "i8",
    tf.int16: "i16",
    tf.int32: "i32",
    tf.int64: "i64",
    tf.uint8: "ui8",
    tf.uint16: "ui16",
    tf.uint32: "ui32",
    tf.uint64: "ui64",
    tf.complex64: "complex<f32>",
    tf.complex128: "complex<f64>",
}
STORAGE = {
    tf.quint8: tf.uint8,
    tf.quint16: tf.uint16,
    tf.qint8: tf.int8,
    tf.qint16: tf.int16,
    tf.qint32: tf.int32,
}
"""The integer type that holds each quantized one."""
_OTHERS = {
    dtype: f"!corert.{dtype.name}" for dtype in (tf.string, tf.resource, tf.variant, *STORAGE)
}
TYPES = {dtype.as_datatype_enum: TypeAttr(name) for dtype, name in (_NUMBERS | _OTHERS).items()}
DTYPES = {kind: tf.as_dtype(number) for number, kind in TYPES.items()}

# Only shape inference, the optimizer or a debugger reads these.
_UNREAD = frozenset({"config", "config_proto", "executor_type", "debug_name"})


class UnsupportedError(Exception):
    """A value has no form in a program. The message completes "It ..."."""


def convert_attrs(node: Node) -> tuple[list[list[Any]], list[list[Any]]]:
    """A node's `op_attrs` and `op_func_attrs`, with defaults filled in."""
    declared = {attr.name for attr in node.op_def.attr} if node.op_def else set(node.proto.attr)
    plain: list[list[Any]] = []
    functions: list[list[Any]] = []
    for name in sorted(declared - _UNREAD):
        if name.startswith("_"):
            continue
        value = attrs.lookup(node.proto, node.op_def, name)
        try:
            if value is None:
                raise UnsupportedError("is missing")
            if value.HasField("func"):
                functions.append([name.encode(), _function_name(value.func)])
            elif value.list.func:
                functions.append([name.encode(), list(map(_function_name, value.list.func))])
            else:
                plain.append([name.encode(), _convert(value)])
        except UnsupportedError as error:
            raise UnsupportedError(f"has the attribute {name!r}, which {error}") from None
    return plain, functions


def convert_type(dtype: int) -> TypeAttr:
    if dtype not in TYPES:
        raise UnsupportedError(f"is of the unsupported type {tensors.dtype_name(dtype) or dtype}")
    return TYPES[dtype]


def convert_dense(proto: TensorProto) -> DenseAttr:
    """A tensor of numbers. A quantized one gives the integers that hold it."""
    dtype = DTYPES[convert_type(proto.dtype)]
    stored = STORAGE.get(dtype, dtype)
    if stored not in _NUMBERS:
        raise UnsupportedError(f"is a tensor of {dtype.name}")
    sizes = tuple(dim.size for dim in proto.tensor_shape.dim)
    # A few bytes can stand for a huge tensor of one value, and here they still do.
    listed = sum(len(values) for field, values in proto.ListFields() if field.is_repeated)
    if not proto.tensor_content and listed <= 1 + dtype.is_complex and min(sizes, default=1) > 0:
        proto = TensorProto.FromString(proto.SerializeToString())
        proto.ClearField("tensor_shape")
    return DenseAttr(TYPES[stored.as_datatype_enum], sizes, decode(proto).tobytes())


def decode(proto: TensorProto) -> Array:
    elements = tensors.element_count(tensors.shape_from_proto(proto.tensor_shape))
    if elements is None or elements * tf.as_dtype(proto.dtype).size > MAX_PROTO_BYTES:
        raise UnsupportedError("is a tensor of unknown size, or of over 2 GiB")
    try:
        return np.asarray(tf.make_ndarray(proto))
    except (TypeError, ValueError):
        raise UnsupportedError("is a tensor whose values do not fill its shape") from None


def _convert(value: AttrValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        return [_scalar(f.name, item) for f, items in value.list.ListFields() for item in items]
    return _scalar(kind, kind and getattr(value, kind))


def _scalar(kind: str | None, value: Any) -> Any:
    match kind:
        case "s" | "i" | "b":
            return value
        case "f":
            return FloatAttr(int.from_bytes(struct.pack(">f", value)))
        case "type":
            return convert_type(value)
        case "shape":
            return ShapeAttr(
                None if value.unknown_rank else tuple(max(d.size, -1) for d in value.dim)
            )
        case "tensor" if DTYPES[convert_type(value.dtype)] in STORAGE:
            raise UnsupportedError("is a quantized tensor")
        case "tensor":
            return convert_dense(value)
    raise UnsupportedError("has no value of its own")


def _function_name(function: Any) -> bytes:
    if function.attr:
        raise UnsupportedError("names a function with attributes of its own")
    return str(function.name).encode()


def _derived(node: Node, name: str) -> AttrValue | None:
    """A type or a count that the node's inputs decide, where the graph has left it out."""
    args = node.op_def.input_arg
    lists = [arg for arg in args if arg.number_attr or arg.type_list_attr]
    if len(lists) > 1:
        return None
    start = 0
    for arg in args:
        count = len(node.inputs) - len(args) + 1 if arg in lists else 1
        dtypes = [tensor.dtype for tensor in node.inputs[start : start + count]]
        start += count
        if arg.number_attr == name:
            return AttrValue(i=count)
        if arg.type_attr == name and dtypes and dtypes[0]:
            return AttrValue(type=dtypes[0])
        if arg.type_list_attr == name and all(dtypes):
            return AttrValue(list={"type": dtypes})
    return None


def fill_derived(node: Node) -> None:
    """Set the attributes that the inputs decide, so that the node's own dtypes become known."""
    for attr in node.op_def.attr if node.op_def else ():
        if attr.name not in node.proto.attr and (value := _derived(node, attr.name)):
            node.edit_attrs()[attr.name].CopyFrom(value)
