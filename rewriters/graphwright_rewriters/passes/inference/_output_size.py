"""A bound on the memory that an op's outputs take, found without running it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_rewriters.analysis.shapes.rules import ruled_shapes
from graphwright_rewriters.analysis.shapes.sizes import sizes_in
from graphwright_rewriters.analysis.shapes.tf_inference import Operand, TensorFlowInference
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.traits import BINARY_OPS, RESHAPE_OPS, UNARY_OPS
from graphwright_rewriters.graph.values import Array

# Shape inference would answer for most of these too, but takes longer than the op.
_SIZE_OF_FIRST_INPUT = UNARY_OPS | {*RESHAPE_OPS, "Transpose", "Unique", "ListDiff"}
_SHRINKING = frozenset({"Slice", "StridedSlice", "Prod", "Sum", "Max", "Min"})
_SIZE_OF_ALL_INPUTS = frozenset({"Pack", "ConcatV2", "BroadcastArgs", "BroadcastGradientArgs"})
# Other ops can make long strings from short ones, or decode them into anything.
_STRING_OPS = frozenset(
    {*RESHAPE_OPS, "Transpose", "Pack", "Unpack", "ConcatV2", "Slice", "StridedSlice", "Gather"}
    | {"GatherV2", "Fill", "Tile", "Equal", "NotEqual", "Shape", "Size", "Rank"}
)
_MAX_SHAPE_ELEMENTS = 1024


def output_bytes(node: Node, inputs: Sequence[Array]) -> int | None:
    """At most how many bytes the node makes of these inputs, if that can be told."""
    dtypes = node.output_dtypes or []
    has_strings = DT_STRING in dtypes or DT_STRING in (node.input_dtypes or ())
    if has_strings and node.op not in _STRING_OPS:
        return None
    counts = _element_counts(node, inputs, len(dtypes))
    if counts is None:
        return None
    total = 0
    for count, dtype in zip(counts, dtypes, strict=True):
        total += count * (_longest_string(inputs) + 2 if dtype == DT_STRING else _size_of(dtype))
    return total


def _longest_string(values: Iterable[Array]) -> int:
    return max((len(s) for value in values if value.dtype == object for s in value.flat), default=0)


@functools.cache
def _size_of(dtype: int) -> int:
    return int(tf.as_dtype(dtype).size)


def _element_counts(node: Node, inputs: Sequence[Array], outputs: int) -> list[int] | None:
    if node.op in BINARY_OPS:
        if inputs[1].shape in (inputs[0].shape, ()):
            return [inputs[0].size]
        try:
            return [np.broadcast(*inputs).size]
        except ValueError:
            return [0]  # The kernel refuses these shapes, and says so best.
    if node.op in _SIZE_OF_FIRST_INPUT:
        return [inputs[0].size] * outputs
    if node.op in _SIZE_OF_ALL_INPUTS:
        return [sum(value.size for value in inputs)] * outputs
    if node.op in _SHRINKING and 0 < inputs[0].size <= _MAX_SHAPE_ELEMENTS:
        return [inputs[0].size]
    if node.op == "Where":
        return [int(np.count_nonzero(inputs[0])) * inputs[0].ndim]
    return _inferred_counts(node, inputs, outputs)


def _inferred_counts(node: Node, inputs: Sequence[Array], outputs: int) -> list[int] | None:
    """From the node and its inputs alone, so that no recorded shape is trusted."""
    found = ruled_shapes(node, [value.shape for value in inputs], list(map(sizes_in, inputs)))
    if found is None:
        operands = {t: Operand(v.shape, v) for t, v in zip(node.inputs, inputs, strict=True)}
        found = TensorFlowInference(node.scope.graph).shapes(
            node, operands.__getitem__, lambda _: False
        )
    if not found or len(found) < outputs or any(shape is None or None in shape for shape in found):
        return None
    # An empty result counts as if it were not, since a kernel may still loop over its other axes.
    return [math.prod(size or 1 for size in shape or ()) for shape in found]
