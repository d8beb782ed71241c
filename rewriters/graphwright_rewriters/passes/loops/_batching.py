"""Vectorization: what a body's tensors are in all iterations, with the iteration as first axis."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_VARIANT
from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.analysis.iterations import Scan
from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Tensor, traits
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.walk import behind_identities, topological_order
from graphwright_rewriters.passes.inference._linear import transpose_flags
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes, identity_of
from graphwright_rewriters.rewriting import Builder, New, Value
from graphwright_rewriters.rewriting.preheader import Preheader

_MAPS = """
    Ceil Round Rint Tan Asin Acos Atan Sinh Cosh Expm1 IsNan IsInf IsFinite LogicalNot ZerosLike
    OnesLike Softmax LogSoftmax
"""
_ON_ROWS = traits.UNARY_OPS | {*_MAPS.split(), "BiasAdd"}
_BROADCASTING = traits.BINARY_OPS | traits.COMPARISON_OPS | {"Pow", "SelectV2", "DivNoNan", "Atan2"}
LAYER_OPS = frozenset({"MatMul", "_FusedMatMul", "Conv2D", "DepthwiseConv2dNative"})
_ON_BATCHES = LAYER_OPS | {"MaxPool", "AvgPool", "ResizeBilinear", "ResizeNearestNeighbor"}
# Which operand names the axes.
_AXIS_SLOTS = {
    **dict.fromkeys([*traits.REDUCTION_OPS, "ArgMax", "ArgMin", "Cumsum", "Cumprod"], 1),
    **dict.fromkeys(("ReverseV2", "ExpandDims", "Transpose"), 1),
    "ConcatV2": -1,
    "Split": 0,
    "SplitV": 2,
}
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
# Kernels broadcast up to five axes.
_MAX_RANK = 4
# A loop may be there to save memory. So a value is no larger than this, or than so many times
# what is scanned.
_SMALL_ELEMENTS, _MAX_GROWTH = 4096, 8


class Rows(NamedTuple):
    value: Value
    flat: Value | None = None
    """The same with its first two axes joined, if it was computed so."""
    batch: Value | int | None = None
    """The size of its second axis then."""


class Batcher:
    """For a loop that is counted. Nothing that it describes fails where the loop would not."""

    def __init__(self, before: Preheader, given: Mapping[Tensor, Value] | None = None) -> None:
        """With `given` rows, it starts from those in place of the scans and counters."""
        self._before, self._facts = before, before.facts
        self.rows = {t: Rows(value) for t, value in (given or self._scanned()).items()}
        scanned = max(map(self._elements, self.rows), default=0)
        self._most = max(_SMALL_ELEMENTS, _MAX_GROWTH * scanned)
        for node in topological_order(before.loop.body):
            if not self.rows.keys().isdisjoint(node.outputs) or not self._may_batch(node):
                continue
            if found := self._batched(node, Builder(node)):
                self.rows |= dict(zip(node.outputs, found, strict=True))

    def _scanned(self) -> dict[Tensor, Value]:
        before = self._before
        arguments = map(Tensor, before.loop.body.arguments)
        counters = {t: before.counter_of(t) for t in arguments if self._facts.shape(t) == ()}
        found: dict[Tensor, Value | None] = {
            t: before.counter_values(slot) for t, slot in counters.items() if slot is not None
        }
        found |= {element: self._scan(element, scan) for element, scan in before.scans.items()}
        return {tensor: value for tensor, value in found.items() if value}

    def _scan(self, element: Tensor, scan: Scan) -> Value | None:
        before, read = self._before, element.node
        build, shape = Builder(read), self._facts.shape(element)
        if shape is None or read.controls or len(shape) > _MAX_RANK:
            return None
        if scan.counter is None:
            source: Value | None = before.start(before.loop.slot_of(scan.source) or 0)
        else:
            source = self._operand(scan.source)
        if not source:
            return None
        if scan.source.dtype == DT_VARIANT:
            # Only elements that are known to have one shape can be gathered.
            if (sizes := whole(shape)) is None:
                return None
            parts = source, self._places(source, scan), build.integers(sizes, "element_shape")
            return build.op("TensorListGather", *parts, element_dtype=element.dtype)
        counter, axis = Tensor(before.loop.body.arguments[scan.counter or 0]), scan.axis
        if self._facts.shape(counter) != () or not (declared := self._facts.shape(scan.source)):
            return None
        if not before.counts_from_zero(counter):
            if read.op == "StridedSlice":  # It would take a negative index too.
                return None
            source = build.gather(source, self._places(source, scan), axis)
        elif before.known_count is None or declared[axis] != before.known_count:
            # Like the loop, and unlike a slice, this fails if there are too few.
            parts = source, build.sizes(before.length, -1), build.integers(axis, "axis")
            source = build.op("SplitV", *parts, num_split=2, role="scanned")
        others = [other for other in range(len(declared)) if other != axis]
        return build.transpose(source, [axis, *others]) if axis else source

    def _places(self, source: Value, scan: Scan) -> Value:
        before, build = self._before, self._before.build
        if scan.counter is not None:
            return before.counter_values(scan.counter)
        last = build.op("Sub", build.op("TensorListLength", source), build.integers(1, "one"))
        return build.op(
            "Range", last, build.op("Sub", last, before.count), build.integers(-1, "step")
        )

    def _operand(self, tensor: Tensor) -> Value | None:
        """An invariant that costs nothing and cannot fail, or any if the loop is sure to run."""
        node, before = behind_identities(tensor).node, self._before
        is_at_hand = node.op in ("_Arg", "Const", "ReadVariableOp") or before.known_count
        return (
            before.first_value(tensor) if is_at_hand and tensor.node in before.invariants else None
        )

    def _may_batch(self, node: Node) -> bool:
        data = [tensor for tensor in node.inputs if tensor in self.rows]
        if not data or node.controls or not node.is_pure or is_compiled(node.proto):
            return False
        shapes = [self._facts.shape(tensor) for tensor in (*node.inputs, *node.outputs)]
        if not node.is_well_formed or any(s is None or len(s) > _MAX_RANK for s in shapes):
            return False
        if not all(tensor in data or self._operand(tensor) for tensor in node.inputs):
            return False
        if node.op in traits.COMPARISON_OPS and not any(map(self._shape, data)):
            return True  # A counter against each row's length.
        return (
            all(0 not in self._shape(tensor) for tensor in data)
            and all(tensor in data or self._is_whole(tensor) for tensor in node.inputs)
            and all(self._elements(tensor) <= self._most for tensor in node.outputs)
            and self._keeps_open_size(node, data)
        )

    def _keeps_open_size(self, node: Node, data: Sequence[Tensor]) -> bool:
        """So values grow no faster than what is scanned, and no sizes can fail to fit."""
        counts = {self._shape(tensor).count(None) for tensor in node.outputs}
        sizes = [s for t in data for s in self._symbols.shape(t) or () if not isinstance(s, int)]
        most = max(self._shape(tensor).count(None) for tensor in data)
        if max(counts, default=0) > most:
            return False
        if self._before.known_count or node.op in traits.REDUCTION_OPS or not sizes:
            return True
        is_split = node.op.startswith("Split") and None in self._shape(data[0])[1:]
        return counts == {most} and len(set(map(identity_of, sizes))) == most and not is_split

    def _batched(self, node: Node, build: Builder) -> list[Rows] | None:
        op, first = node.op, self.rows.get(node.inputs[0])
        is_alone = first and self.rows.keys().isdisjoint(node.inputs[1:])
        if node.attr("data_format", b"NHWC") != b"NHWC":
            return None
        if first and is_alone and op in _ON_BATCHES and not node.attr("transpose_a"):
            return self._on_batch(node, first)
        if first and is_alone and op in _ON_ROWS:
            return self._on_batch(node, first) if first.flat else [Rows(self._like(node))]
        if op in _BROADCASTING or op in traits.PRODUCT_OPS:
            new = self._broadcast(node, build)
        elif op in _AXIS_SLOTS:
            new = self._along_axes(node, build)
        else:
            new = self._moved(node, build) if first else self._lookup(node)
        return [Rows(new.output(port)) for _, port in node.outputs] if new else None

    def _like(self, node: Node, *inputs: Value, **attrs: Any) -> New:
        """The op on these inputs, and on the rows or values of its further ones."""
        others = (self._value(tensor) for tensor in node.inputs[len(inputs) :])
        return Builder.like(node, *inputs, *others, role="batched", **attrs)

    def _on_batch(self, node: Node, data: Rows) -> list[Rows] | None:
        """The iterations join the batch that the op has already."""
        build, given = Builder(node), self._shape(node.inputs[0])
        inner, outer = whole(given[1:]), whole(self._shape(Tensor(node))[1:])
        if not (inner and outer and all(inner) and all(outer)):
            return None
        flat = self._like(node, data.flat or build.reshape(data.value, [-1, *inner]))
        batch = given[0] or data.batch or build.size(data.value, 1)
        sizes = build.sizes(self._before.length, batch, *outer)
        return [Rows(build.op("Reshape", flat, sizes, role="rows"), flat, batch)]

    def _broadcast(self, node: Node, build: Builder) -> New | None:
        rank, operands = len(self._shape(Tensor(node))), []
        for tensor in node.inputs:
            value = self._value(tensor)
            for _ in range(rank - len(self._shape(tensor)) if tensor in self.rows else 0):
                value = build.op("ExpandDims", value, build.integers(1, "axis"))
            operands.append(value)
        if node.op not in traits.PRODUCT_OPS:
            return self._like(node, *operands) if node.attr("incompatible_shape_error", 1) else None
        first, second = map(node.attr, transpose_flags(node))
        is_real = as_dtype(node.attr("T")).is_floating  # A batch of products would conjugate.
        return build.op("BatchMatMulV2", *operands, adj_x=first, adj_y=second) if is_real else None

    def _along_axes(self, node: Node, build: Builder) -> New | None:
        slot = _AXIS_SLOTS[node.op] % len(node.inputs)
        axes = self._facts.constant(node.inputs[slot])
        data = node.inputs[:-1] if node.op == "ConcatV2" else [node.inputs[not slot]]
        if axes is None or {t for t in node.inputs if t in self.rows} != set(data):
            return None
        shifted = np.where(axes < 0, axes, axes + 1)
        if node.op == "Transpose":
            if (axes < 0).any():
                return None
            shifted = np.append(0, shifted)
        inputs = list(map(self._value, node.inputs))
        inputs[slot] = build.constant(shifted.astype(axes.dtype), role="axes")
        return self._like(node, *inputs)

    def _moved(self, node: Node, build: Builder) -> New | None:
        data, is_batch = self.rows[node.inputs[0]].value, [t in self.rows for t in node.inputs]
        if node.op in ("Pack", "Unpack") and all(is_batch):
            return self._like(node, axis=node.attr("axis") + (node.attr("axis") >= 0))
        if any(is_batch[1:]):
            return None
        if node.op == "Squeeze" and (axes := node.attr("squeeze_dims")):
            return self._like(node, squeeze_dims=[axis + (axis >= 0) for axis in axes])
        if node.op == "Reshape" and (sizes := whole(self._shape(Tensor(node)))) is not None:
            return build.op("Reshape", data, build.sizes(self._before.length, *sizes))
        bounds = [v for t in node.inputs[1:] if (v := self._facts.constant(t)) is not None]
        if node.op != "StridedSlice" or len(bounds) != 3:
            return None
        masks = {name: node.attr(name) << 1 | (name in _SLICE_MASKS[:2]) for name in _SLICE_MASKS}
        longer = (build.constant(np.insert(bound.ravel(), 0, 1), role="bounds") for bound in bounds)
        return self._like(node, data, *longer, **masks)

    def _lookup(self, node: Node) -> New | None:
        is_lookup = node.op == "GatherV2" and self._facts.constant(node.inputs[2]) == 0
        return self._like(node) if is_lookup and not node.attr("batch_dims") else None

    def _value(self, tensor: Tensor) -> Value:
        return self.rows[tensor].value if tensor in self.rows else self._before.first_value(tensor)

    def _shape(self, tensor: Tensor) -> Shape:
        return self._facts.shape(tensor) or ()

    def _is_whole(self, tensor: Tensor) -> bool:
        return None not in self._shape(tensor)

    def _elements(self, tensor: Tensor) -> int:
        return math.prod(filter(None, self._shape(tensor)))

    @cached_property
    def _symbols(self) -> SymbolicShapes:
        return SymbolicShapes(self._before.loop.body, self._facts)
