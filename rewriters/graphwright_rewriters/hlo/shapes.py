"""XLA shapes."""

from __future__ import annotations

import re

from tensorflow.compiler.xla.xla_data_pb2 import TUPLE, PrimitiveType, ShapeProto

Index = tuple[int, ...]
"""The path to one part of a nested tuple. The whole is `()`."""

_POINTER_BYTES = 8
_TYPE_NAMES = {number: name.lower() for name, number in PrimitiveType.items()}


def type_name(shape: ShapeProto) -> str:
    return str(_TYPE_NAMES.get(shape.element_type, "unknown"))


def element_bits(shape: ShapeProto) -> int:
    """The width of an array's elements. 0 for a tuple, a token or an unknown type."""
    name = type_name(shape)
    width = re.match(r"[a-z]+(\d+)", name)
    return int(width[1]) if width else 8 * (name == "pred")


def is_tuple(shape: ShapeProto) -> bool:
    return bool(shape.element_type == TUPLE)


def is_array(shape: ShapeProto) -> bool:
    return element_bits(shape) > 0


def element_count(shape: ShapeProto) -> int:
    count = int(is_array(shape))
    for size in shape.dimensions:
        # No array is larger, and an unbounded product of a hostile shape takes quadratic time.
        count = min(count * max(size, 0), 2**63)
    return count


def byte_size(shape: ShapeProto) -> int:
    """The size of the top-level buffer, which for a tuple is a table of pointers."""
    if is_tuple(shape):
        return _POINTER_BYTES * len(shape.tuple_shapes)
    return element_count(shape) * -(-element_bits(shape) // 8)


def leaves(shape: ShapeProto) -> list[tuple[Index, ShapeProto]]:
    """The parts that are not tuples, in order. Protobuf bounds how deep they lie."""
    if not is_tuple(shape):
        return [((), shape)]
    parts = enumerate(shape.tuple_shapes)
    return [((place, *index), leaf) for place, part in parts for index, leaf in leaves(part)]


def major_to_minor(shape: ShapeProto) -> list[int]:
    """An array's dimension numbers, from the slowest-varying in memory to the fastest."""
    return list(shape.layout.minor_to_major)[::-1] or list(range(len(shape.dimensions)))


def format_shape(shape: ShapeProto) -> str:
    if is_tuple(shape):
        return f"({', '.join(map(format_shape, shape.tuple_shapes))})"
    return f"{type_name(shape)}[{','.join(map(str, shape.dimensions))}]"
