"""For `push_slices`: the nodes of which only one position along an axis is needed."""

from __future__ import annotations

import heapq
import math

from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Tensor, Use, traits
from graphwright_rewriters.graph.tensors import as_permutation
from graphwright_rewriters.graph.walk import update_ranks
from graphwright_rewriters.passes.serving._base import is_tunable
from graphwright_rewriters.passes.serving._slices import AxisSlice, sliced
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes, identity_of
from graphwright_rewriters.rewriting import Builder, Facts, Value

_FLAT = -1
"""Stands for the positions of a matrix whose rows are the batch times the positions."""
_MATRIX_PRODUCTS = ("MatMul", "_FusedMatMul")
_PRODUCTS = (*_MATRIX_PRODUCTS, "BatchMatMulV2")
_ELEMENTWISE = traits.UNARY_OPS | traits.BINARY_OPS | {"Pow"}
_ON_LAST_AXIS = ("BiasAdd", "Softmax", "LogSoftmax")

_Axes = dict[int, int]
"""For the slot of each operand that has the positions, its axis."""


def one_position(
    root: Node, part: AxisSlice, symbols: SymbolicShapes, facts: Facts
) -> Value | None:
    """The value of a slice of the first or last position, if that spares a product some rows."""
    index, shape = part.start or 0, symbols.shape(root.inputs[0]) or ()
    if index not in (0, -1) or part.axis != 1 or len(shape) < 3 or shape[1] in (0, 1):
        return None
    # Of an axis that may be empty, a range may take no position at all.
    is_one = (index, part.stop) in ((0, 1), (-1, None)) and isinstance(shape[1], int)
    if not (part.shrinks or is_one):
        return None
    region = _Region(root, [identity_of(size) for size in shape[:2]], symbols, facts)
    if not any(node.op in _PRODUCTS for node in region.nodes):
        return None
    result = region.narrowed(index)
    return Builder(root).op("Squeeze", result, squeeze_dims=[1]) if part.shrinks else result


class _Region:
    def __init__(
        self, root: Node, sizes: list[object], symbols: SymbolicShapes, facts: Facts
    ) -> None:
        self._root, self._sizes, self._symbols, self._facts = root, sizes, symbols, facts
        self.nodes: dict[Node, _Axes] = {}
        """Each comes before those that it reads."""
        self._wanted: dict[Use, int] = {Use(root, 0): 1}
        update_ranks(root.scope)
        first = root.inputs[0].node
        pending, seen = [(-first.rank, 0, first)], {first}
        while pending:
            *_, node = heapq.heappop(pending)
            if axes := self._operands(node):
                self.nodes[node] = axes
                for slot, axis in axes.items():
                    self._wanted[Use(node, slot)], source = axis, node.inputs[slot].node
                    if source not in seen:
                        seen.add(source)
                        heapq.heappush(pending, (-source.rank, len(seen), source))

    def narrowed(self, index: int) -> Value:
        values: dict[tuple[Tensor, int], Value] = {}

        def value_of(use: Use) -> Value:
            tensor, axis = key = use.tensor, self._wanted[use]
            if key not in values:
                build = Builder(tensor.node)
                rows = self._unflattened(tensor) if axis == _FLAT else tensor
                values[key] = sliced(build, rows, AxisSlice(abs(axis), index, None, shrinks=True))
                if axis != _FLAT:
                    values[key] = build.op("ExpandDims", values[key], build.integers(axis, "axis"))
            return values[key]

        for node, axes in reversed(self.nodes.items()):
            inputs = [value_of(Use(node, s)) if s in axes else t for s, t in enumerate(node.inputs)]
            axis = self._wanted[next(iter(node.uses))]
            if node.op == "Reshape":
                rest = whole((self._facts.shape(Tensor(node)) or ())[1 + (axis != _FLAT) :]) or ()
                inputs[1] = Builder(node).integers([-1, *[1] * (axis != _FLAT), *rest], "sizes")
            values[Tensor(node), axis] = Builder.like(node, *inputs, role="one_position")
        return value_of(Use(self._root, 0))

    def _unflattened(self, rows: Tensor) -> Value:
        """By the sizes that the region would have given its rows."""
        build, flat = Builder(rows.node), (u for u, axis in self._wanted.items() if axis == _FLAT)
        sizes = next(use.node for use in flat if use.node.op == "Reshape").inputs[1]
        leading = sliced(build, build.op("Cast", sizes, DstT=DT_INT32), AxisSlice(0, 0, 2))
        width = sliced(build, build.op("Shape", rows), AxisSlice(0, 1, None))
        return build.op(
            "Reshape", rows, build.op("ConcatV2", leading, width, build.integers(0, "axis"))
        )

    def _operands(self, node: Node) -> _Axes | None:
        """None unless all of its readers want the positions on one axis, and its op keeps them."""
        wanted = {self._wanted.get(use) for use in node.uses}
        axis, shape = wanted.pop(), self._facts.shape(Tensor(node))
        is_private = not (
            wanted or node.controls or node.control_users or node in node.scope.pinned
        )
        if axis is None or not (is_private and shape and is_tunable(node, self._facts)):
            return None
        place, op = 0 if axis == _FLAT else axis, node.op
        if op in _ELEMENTWISE:
            return self._broadcast(node, axis, len(shape) - place)
        if op == "Reshape":
            return self._reshaped(node, axis)
        if op in _MATRIX_PRODUCTS:
            return {0: axis} if axis == _FLAT and not node.attr("transpose_a") else None
        if op in _ON_LAST_AXIS:
            is_last = node.attr("data_format", b"NHWC") == b"NHWC" and place < len(shape) - 1
            return {0: axis} if is_last else None
        data = self._facts.shape(node.inputs[0]) if node.inputs and axis != _FLAT else None
        if op == "BatchMatMulV2" and data and axis == len(shape) - 2:
            return {0: len(data) - (1 if node.attr("adj_x") else 2)}
        axes = self._facts.constant(node.inputs[1]) if data and node.inputs[1:] else None
        if axes is None or not data:
            return None
        if op == "Transpose" and (order := as_permutation(axes)):
            return {0: order[axis]}
        is_later = op in traits.REDUCTION_OPS and (axes % len(data) > axis).all()
        return {0: axis} if is_later else None

    def _broadcast(self, node: Node, axis: int, from_end: int) -> _Axes | None:
        """The first or last position of an operand is right even if it has only one."""
        found = {}
        for slot, tensor in enumerate(node.inputs):
            if (shape := self._symbols.shape(tensor)) is None:
                return None
            if len(shape) >= from_end and shape[-from_end] != 1:
                if axis == _FLAT and not self._has_rows_of(tensor, node):
                    return None
                found[slot] = axis if axis == _FLAT else len(shape) - from_end
        return found

    def _has_rows_of(self, tensor: Tensor, node: Node) -> bool:
        own, other = (self._symbols.shape(t) or () for t in (tensor, Tensor(node)))
        return len(own) == len(other) == 2 and identity_of(own[0]) == identity_of(other[0])

    def _reshaped(self, node: Node, axis: int) -> _Axes | None:
        """Between the batch and the positions as two axes, and as one."""
        first, second = (self._row_size(t) for t in (node.inputs[0], Tensor(node)))
        before, after = (self._facts.shape(t) or () for t in (node.inputs[0], Tensor(node)))
        if axis == _FLAT:
            return {0: 1} if first and after[1:] == (first,) else None
        if axis != 1 or not second:
            return None
        return {0: 1} if first else {0: _FLAT} if before[1:] == (second,) else None

    def _row_size(self, tensor: Tensor) -> int:
        """The elements of each position, if its first axes are the batch and positions, or 0."""
        shape, rest = (
            self._symbols.shape(tensor) or (),
            whole((self._facts.shape(tensor) or ())[2:]),
        )
        return math.prod(rest) if rest and list(map(identity_of, shape[:2])) == self._sizes else 0
