"""Shapes, dtypes and weights as the graph declares them, without decoding any weight."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
from tensorflow.python.framework import dtypes

from graphwright_rewriters.graph.traits import VARIABLE_OPS

Shape = tuple[int | None, ...]
"""A shape of known rank. An unknown dimension is None."""

# Before this GraphDef version, an empty shape on a placeholder meant "unknown", not "scalar".
_SCALAR_PLACEHOLDER_VERSION = 22
_MAX_ELEMENTS = 2**63
_SIZE = re.compile(r"[0-9]{1,12}|-1|\?")


def shape_from_proto(proto: TensorShapeProto) -> Shape | None:
    if proto.unknown_rank:
        return None
    return tuple([size if (size := dim.size) >= 0 else None for dim in proto.dim[:]])


def shape_to_proto(shape: Shape | None) -> TensorShapeProto:
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[{"size": -1 if size is None else size} for size in shape])


def element_count(shape: Shape | None) -> int | None:
    """The number of elements, if every dimension is known."""
    if shape is None or None in shape:
        return None
    count = 1
    for size in shape:
        count *= size or 0
        # No tensor is larger, and an unbounded product of a hostile shape takes quadratic time.
        if count > _MAX_ELEMENTS:
            count = _MAX_ELEMENTS
    return count


def merge_shapes(*shapes: Shape | None) -> Shape | None:
    """What they say together about one shape. None if they contradict each other."""
    ranked = [shape for shape in shapes if shape is not None]
    if len(set(map(len, ranked))) != 1:
        return None
    sizes = [set(column) - {None} for column in zip(*ranked, strict=True)]
    return None if any(len(s) > 1 for s in sizes) else tuple(next(iter(s), None) for s in sizes)


def as_reshape_argument(shape: Shape | None) -> list[int] | None:
    """The constant that makes `Reshape` give this shape, whatever the one unknown size is."""
    if shape is None or any(size is not None and size >= 2**31 for size in shape):
        return None
    # Beside a size of 0, the number of elements does not tell what -1 stands for.
    if shape.count(None) > (0 not in shape):
        return None
    return [-1 if size is None else size for size in shape]


def parse_shape(text: str) -> Shape:
    """A shape as a pipeline spells it. A `ValueError` if it is none."""
    sizes = text.strip("[] ").replace(",", " ").split()
    if not all(map(_SIZE.fullmatch, sizes)):
        raise ValueError(f"{text!r} is not a shape, such as 1,?,3")
    return tuple(int(size) if size.isdigit() else None for size in sizes)


def format_shape(shape: Shape | None) -> str:
    return "" if shape is None else f"[{','.join('?' if n is None else str(n) for n in shape)}]"


def dtype_name(dtype: int | None) -> str:
    """A dtype as Python users know it, such as "float32". Empty if there is no such dtype."""
    known = dtype and dtype in types_pb2.DataType.values()
    return str(dtypes.as_dtype(dtype).name) if known else ""


def numpy_dtype(dtype: int | None) -> np.dtype[Any] | None:
    """None for a resource, a variant, or what is no dtype."""
    known = dtypes.as_dtype(dtype) if dtype_name(dtype) else None
    return np.dtype(known.as_numpy_dtype) if known and known.is_numpy_compatible else None


def weight_shape(proto: NodeDef) -> Shape | None:
    """The shape of a constant or a variable. None for any other node."""
    if proto.op == "Const" and (value := proto.attr.get("value")) is not None:
        return shape_from_proto(value.tensor.tensor_shape)
    if proto.op in VARIABLE_OPS and (shape := proto.attr.get("shape")) is not None:
        return shape_from_proto(shape.shape)
    return None


def placeholder_shape(proto: NodeDef, producer_version: int) -> Shape | None:
    """The shape that a placeholder declares."""
    value = proto.attr.get("shape")
    shape = None if value is None else shape_from_proto(value.shape)
    is_legacy = proto.op == "Placeholder" and producer_version < _SCALAR_PLACEHOLDER_VERSION
    return None if is_legacy and shape == () else shape


def recorded_shapes(proto: NodeDef) -> list[Shape | None]:
    """The shapes that an exporter recorded for the outputs, if it did."""
    value = proto.attr.get("_output_shapes")
    return [] if value is None else list(map(shape_from_proto, value.list.shape))


def recorded_shape(proto: NodeDef) -> Shape | None:
    """That of the first output."""
    return next(iter(recorded_shapes(proto)), None)


def as_permutation(order: NDArray[Any]) -> list[int] | None:
    """The axes that a `Transpose` is given, if they name each one once."""
    axes = order.tolist() if order.ndim == 1 and order.dtype.kind == "i" else None
    return axes if axes is not None and sorted(axes) == list(range(len(axes))) else None
