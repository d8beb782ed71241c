"""The contents of small tensors of integers, through the ops that graphs compute shapes with."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from tensorflow.core.framework.types_pb2 import DT_INT32, DT_INT64

from graphwright_rewriters.analysis.shapes.rules import Contents, Sizes, subscript, whole
from graphwright_rewriters.graph import Node, traits
from graphwright_rewriters.graph.tensors import Shape, element_count
from graphwright_rewriters.graph.values import Array

MAX_SIZES = 64

_Shapes = Sequence[Shape | None]
_LIMITS = {DT_INT32: 2**31, DT_INT64: 2**63}
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    **dict.fromkeys(traits.ADD_OPS, operator.add),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": max,
    "Minimum": min,
}
SIZE_OPS = frozenset(
    {*traits.SHAPE_ARITHMETIC_OPS, *traits.RESHAPE_OPS, *_ARITHMETIC} - {"Const", "Identity"}
)


def sizes_in(value: Array) -> Sizes | None:
    is_sizes = value.dtype.kind == "i" and value.size <= MAX_SIZES
    return tuple(value.ravel().tolist()) if is_sizes else None


def ruled_sizes(
    node: Node, shapes: _Shapes, contents: Contents, outputs: _Shapes
) -> list[Sizes] | None:
    """The elements of each output. The node's shapes are by rule, so its inputs fit together."""
    limit = _LIMITS.get((node.output_dtypes or [0])[0])
    if not limit or None in shapes:
        return None
    counts = list(map(element_count, outputs))
    if len(counts) > MAX_SIZES or any(n is None or n > MAX_SIZES for n in counts):
        return None
    found = _per_output(node, shapes, contents)
    if found is None or list(map(len, found)) != counts:
        return None
    # What the kernel does on overflow is its own affair.
    return [tuple(None if n is None or not -limit <= n < limit else n for n in s) for s in found]


def _per_output(node: Node, shapes: _Shapes, contents: Contents) -> list[Sizes] | None:
    if node.op in ("Shape", "ShapeN"):
        return [shape or () for shape in shapes]
    if node.op == "Unpack":
        return [(size,) for size in contents[0] or ()] if len(shapes[0] or ()) == 1 else None
    found = _elements(node, shapes, contents)
    return None if found is None else [found]


def _elements(node: Node, shapes: _Shapes, contents: Contents) -> Sizes | None:
    op, data, rank = node.op, contents[0], len(shapes[0] or ())
    if op in ("Rank", "Size"):
        return (rank if op == "Rank" else element_count(shapes[0]),)
    if op in ("Pack", "ConcatV2"):
        return _joined(node, shapes, contents)
    if op in _ARITHMETIC:
        return _computed(op, shapes, *contents)
    if data is None or op == "Cast" or op in traits.RESHAPE_OPS:
        return data
    if op == "Prod":
        factors = whole(data)
        return (math.prod(factors),) if factors and rank == 1 and contents[1] else None
    is_selection = op in traits.SELECTING_OPS and rank == 1
    return _selected(node, data, shapes, contents) if is_selection else None


def _joined(node: Node, shapes: _Shapes, contents: Contents) -> Sizes | None:
    """Along the first axis, the parts' elements follow one another."""
    is_pack = node.op == "Pack"
    axis = node.attr("axis") if is_pack else (contents[-1] or (None,))[0]
    if axis not in (0, -len(shapes[0] or ()) - is_pack):
        return None
    joined: list[int | None] = []
    for shape, sizes in zip(shapes if is_pack else shapes[:-1], contents, strict=False):
        joined += [None] * (element_count(shape) or 0) if sizes is None else sizes
    return tuple(joined)


def _computed(op: str, shapes: _Shapes, first: Sizes | None, second: Sizes | None) -> Sizes | None:
    if not first or not second or (op.startswith("Floor") and min(n or 0 for n in second) < 1):
        return None
    if shapes[0] != shapes[1]:
        if len(first) > 1 and len(second) > 1:
            return None
        first, second = first * len(second), second * len(first)
    pairs = zip(first, second, strict=True)
    return tuple(None if a is None or b is None else _ARITHMETIC[op](a, b) for a, b in pairs)


def _selected(node: Node, vector: Sizes, shapes: _Shapes, contents: Contents) -> Sizes | None:
    places = whole(contents[1])
    if places is None:
        return None
    if node.op == "StridedSlice":
        match subscript(node, shapes, contents):
            case [int(place)]:
                return (vector[place],)
            case [slice() as part]:
                return vector[part]
        return None
    if node.op == "Slice":
        [length] = contents[2] or (-1,)
        return vector[places[0] :][: None if length == -1 else length]
    fits = all(0 <= place < len(vector) for place in places)
    return tuple(vector[place] for place in places) if fits else None
