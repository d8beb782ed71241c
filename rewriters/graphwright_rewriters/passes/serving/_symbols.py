"""Symbolic shape inference: sizes that are left open, followed through the ops that keep them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_rewriters.analysis.shapes.sizes import ruled_sizes
from graphwright_rewriters.graph import Node, Scope, Tensor, traits
from graphwright_rewriters.graph.tensors import as_permutation
from graphwright_rewriters.graph.walk import topological_order
from graphwright_rewriters.passes.serving._slices import axis_slice
from graphwright_rewriters.rewriting import Facts

_SHAPE_KEEPING_OPS = traits.UNARY_OPS | {"BiasAdd", "Softmax", "LogSoftmax", "ZerosLike"}
_BROADCASTING_OPS = traits.BINARY_OPS | traits.COMPARISON_OPS | {"Pow", "SelectV2"}
_MOVING_OPS = traits.SELECTING_OPS | {"Pack", "ConcatV2"}
_WINDOW_OPS = ("Conv2D", "_FusedConv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool")
_MAX_SOURCES = 16
_MAX_OUTPUTS = 64


class SymbolicSize(NamedTuple):
    """`factor` times the size of an axis. The tensor that has it leads to all that share it."""

    tensor: Tensor
    axis: int
    sources: frozenset[tuple[Tensor, int]]
    """The axes that were broadcast together to give it. With the same ones, sizes are equal."""
    factor: int = 1


Size: TypeAlias = int | SymbolicSize
Sizes: TypeAlias = tuple[Size, ...]
_Found: TypeAlias = Sequence[Size | None]


class SymbolicShapes:
    """It holds in every run in which no op fails, empty tensors included."""

    def __init__(self, scope: Scope, facts: Facts) -> None:
        self._facts = facts
        self._shapes: dict[Tensor, Sizes] = {}
        self.contents: dict[Tensor, Sizes] = {}
        """The elements of the scalars and vectors that are computed from shapes."""
        for node in topological_order(scope):
            if facts.is_plain(node) and not facts.reads_reference(node):
                self._derive_shapes(node)
                self._derive_contents(node)

    def shape(self, tensor: Tensor) -> Sizes | None:
        if tensor not in self._shapes and (static := self._facts.shape(tensor)) is not None:
            self._record(tensor, static)
        return self._shapes.get(tensor)

    def same(self, first: Tensor, second: Tensor) -> bool:
        """Whether the two are sure to have one shape."""
        one, other = self.shape(first), self.shape(second)
        if one is None or other is None:
            return False
        return list(map(identity_of, one)) == list(map(identity_of, other))

    def _elements(self, tensor: Tensor) -> Sizes | None:
        if tensor in self.contents:
            return self.contents[tensor]
        known = self._facts.sizes(tensor) if self._facts.constant_path(tensor) else None
        return None if known is None else tuple(size for size in known if size is not None)

    def _record(self, tensor: Tensor, found: _Found) -> None:
        static = self._facts.shape(tensor)
        if static is not None and len(static) == len(found):
            found = [
                own if known is None else known for known, own in zip(static, found, strict=True)
            ]
        self._shapes[tensor] = tuple(
            SymbolicSize(tensor, axis, frozenset({(tensor, axis)})) if size is None else size
            for axis, size in enumerate(found)
        )

    def _derive_shapes(self, node: Node) -> None:
        count = len(node.output_dtypes or ())
        found = self._ruled_shape(node) if node.inputs and count <= _MAX_OUTPUTS else None
        for port in range(count) if found is not None else ():
            self._record(Tensor(node, port), found or ())

    def _ruled_shape(self, node: Node) -> _Found | None:
        """The shape of each of its outputs."""
        op, inputs, facts = node.op, node.inputs, self._facts
        if op == "Reshape":
            sizes = self._elements(inputs[1])
            return None if sizes is None else _reshaped(self.shape(inputs[0]), sizes)
        if op == "Fill":
            return self._elements(inputs[0])
        if op in _BROADCASTING_OPS:
            return _broadcast(Tensor(node), list(map(self.shape, inputs)))
        if op == "BatchMatMulV2":
            return self._batch_product(node)
        data = self.shape(inputs[op == "Split"])
        if op in _SHAPE_KEEPING_OPS or not data:
            return data if op in _SHAPE_KEEPING_OPS else None
        if op in ("MatMul", "_FusedMatMul"):
            return [data[-1 if node.attr("transpose_a") else 0], None]
        if op in _WINDOW_OPS:
            return self._windows(node, data)
        if part := axis_slice(node, facts):
            kept = [None] * (not part.shrinks)
            return [*data[: part.axis], *kept, *data[part.axis + 1 :]]
        if op == "Unpack":
            return [size for axis, size in enumerate(data) if axis != node.attr("axis") % len(data)]
        takes_axes = op in traits.REDUCTION_OPS or op in ("Split", "Transpose", "Pad")
        axes = facts.constant(inputs[op != "Split"]) if takes_axes else None
        if axes is None:
            return None
        if op == "Transpose":
            order = as_permutation(axes)
            return [data[axis] for axis in order] if order and len(order) == len(data) else None
        if op == "Pad":
            is_padded = axes.any(-1).reshape(-1).tolist()
            return [None if more else size for size, more in zip(data, is_padded, strict=False)]
        changed = {axis % len(data) for axis in axes.reshape(-1).tolist()}
        if op in traits.REDUCTION_OPS and not node.attr("keep_dims"):
            return [size for axis, size in enumerate(data) if axis not in changed]
        return [None if axis in changed else size for axis, size in enumerate(data)]

    def _windows(self, node: Node, data: Sizes) -> _Found | None:
        strides = node.attr("strides")
        if node.attr("data_format") != b"NHWC" or len(data) != 4 or strides[:1] != [1]:
            return None
        window = self._facts.shape(node.inputs[1]) if node.inputs[1:] else None
        padding, is_pointwise = node.attr("padding"), (window or ())[:2] == (1, 1)
        is_kept = set(strides) == {1} and (
            padding == b"SAME" or (padding == b"VALID" and is_pointwise)
        )
        return [data[0], *(data[1:3] if is_kept else (None, None)), None]

    def _batch_product(self, node: Node) -> _Found | None:
        first, second = (self.shape(tensor) or () for tensor in node.inputs)
        batch = _broadcast(Tensor(node), [first[:-2], second[:-2]])
        if batch is None or min(len(first), len(second)) < 2:
            return None
        return [*batch, first[-1 if node.attr("adj_x") else -2], second[-1 - node.attr("adj_y")]]

    def _derive_contents(self, node: Node) -> None:
        if set(node.output_dtypes or ()) != {DT_INT32}:
            return
        if node.op == "Shape" and (shape := self.shape(node.inputs[0])) is not None:
            self.contents[Tensor(node)] = shape
        elif node.op in _MOVING_OPS and any(tensor in self.contents for tensor in node.inputs):
            self._move_contents(node)

    def _move_contents(self, node: Node) -> None:
        """The rules for known numbers are given each element's place, and tell where it ends up."""
        facts = self._facts
        count = {"Pack": len(node.inputs), "ConcatV2": len(node.inputs) - 1}.get(node.op, 1)
        elements: list[Size] = []
        given = list(map(facts.sizes, node.inputs))
        for slot, tensor in enumerate(node.inputs[:count]):
            if (own := self._elements(tensor)) is None:
                return
            given[slot] = tuple(range(len(elements), len(elements) + len(own)))
            elements += own
        shapes = list(map(facts.shape, node.outputs))
        found = ruled_sizes(node, list(map(facts.shape, node.inputs)), given, shapes)
        for tensor, shape, places in zip(node.outputs, shapes, found or (), strict=False):
            if None not in places and len(shape or ()) < 2:
                self.contents[tensor] = tuple(elements[place or 0] for place in places)


def identity_of(size: Size) -> object:
    """Equal for sizes that are sure to be."""
    return size if isinstance(size, int) else (size.sources, size.factor)


def _broadcast(result: Tensor, shapes: Sequence[Sizes | None]) -> _Found | None:
    if None in shapes:
        return None
    columns = list(itertools.zip_longest(*(reversed(s or ()) for s in shapes), fillvalue=1))[::-1]
    found: list[Size | None] = [1] * len(columns)
    for axis, column in enumerate(columns):
        for size in column:
            found[axis] = _joined(result, axis, found[axis], size)
    return found


def _joined(result: Tensor, axis: int, first: Size | None, second: Size | None) -> Size | None:
    if first == 1 or second == 1:
        return second if first == 1 else first
    if not isinstance(first, SymbolicSize) or not isinstance(second, SymbolicSize):
        return first if isinstance(first, int) else second if isinstance(second, int) else None
    if identity_of(first) == identity_of(second):
        return first
    sources = first.sources | second.sources
    if first.factor != 1 or second.factor != 1 or len(sources) > _MAX_SOURCES:
        return None
    earlier = (symbol for symbol in (first, second) if symbol.sources == sources)
    return next(earlier, SymbolicSize(result, axis, sources))


def _reshaped(data: Sizes | None, sizes: Sizes) -> _Found:
    others = tuple(size for size in sizes if size != -1)
    rest = _quotient(data, others) if data is not None else None
    return [rest if size == -1 else size for size in sizes]


def _quotient(data: Sizes, divisors: Sizes) -> Size | None:
    """What -1 stands for. If a size may be 0, that is sure only in these two cases."""
    above, below = ([s for s in sizes if isinstance(s, SymbolicSize)] for sizes in (data, divisors))
    whole, part = (
        math.prod(s if isinstance(s, int) else s.factor for s in sizes)
        for sizes in (data, divisors)
    )
    if whole <= 0 or part <= 0 or whole % part:
        return None
    if Counter(map(identity_of, above)) == Counter(map(identity_of, below)):
        return whole // part
    return above[0]._replace(factor=whole // part) if len(above) == 1 and not below else None
