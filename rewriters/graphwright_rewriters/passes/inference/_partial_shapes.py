"""Follows shapes of which only some sizes are known through the ops that rearrange them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_INT64

from graphwright_rewriters.execution.kernels import run_node
from graphwright_rewriters.execution.runtime import RunError
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape, element_count
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._facts import RESHAPE_OPS, Facts

SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")

_INTEGERS: dict[int, type[np.signedinteger]] = {DT_INT32: np.int32, DT_INT64: np.int64}
_MAX_ELEMENTS = 64
# For each op, the inputs whose elements it moves. The others say where to.
_MOVED_INPUTS = {
    "Pack": slice(None),
    "ConcatV2": slice(-1),
    **dict.fromkeys(("StridedSlice", "Slice", "Gather", "GatherV2", "Unpack"), slice(1)),
    **dict.fromkeys((*RESHAPE_OPS, "Identity", "Cast"), slice(1)),
}


class Sizes(NamedTuple):
    """An integer tensor, and a second one that is 1 wherever the first is not known."""

    value: Array
    unknown: Array


class PartialShapes:
    """Is shown the nodes of a scope in topological order."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._sizes: dict[Tensor, Sizes] = {}

    def outputs(self, node: Node) -> list[Array] | None:
        """The node's outputs, if static shapes decide all of them."""
        if node.op in SHAPE_OPS:
            find = self._measure
        elif node.op in _MOVED_INPUTS and any(tensor in self._sizes for tensor in node.inputs):
            find = self._move
        else:
            return None
        if not self._facts.is_plain(node) or not set(node.output_dtypes or ()) <= _INTEGERS.keys():
            return None
        found = find(node)
        if found and not any(sizes.unknown.any() for sizes in found):
            return [sizes.value for sizes in found]
        for port, sizes in enumerate(found):
            if sizes.value.size <= _MAX_ELEMENTS:
                self._sizes[Tensor(node, port)] = sizes
        return None

    def _measure(self, node: Node) -> list[Sizes]:
        found = []
        for tensor, dtype in zip(node.inputs, node.output_dtypes or [], strict=True):
            shape = self._facts.shape(tensor)
            sizes = None if shape is None else _measured(node.op, shape, dtype)
            if sizes is None:
                return []
            found.append(sizes)
        return found

    def _move(self, node: Node) -> list[Sizes]:
        moved = range(len(node.inputs))[_MOVED_INPUTS[node.op]]
        values, masks = [], []
        for slot, tensor in enumerate(node.inputs):
            if slot in moved and tensor in self._sizes:
                value, mask = self._sizes[tensor]
            elif (constant := self._facts.constant(tensor, _MAX_ELEMENTS)) is not None:
                value, mask = constant, np.zeros_like(constant) if slot in moved else constant
            else:
                return []
            values.append(value)
            masks.append(mask)
        # These list their outputs by an attribute, which a file can make as large as it likes.
        if len(node.output_dtypes or ()) > _MAX_ELEMENTS:
            return []
        try:
            return list(map(Sizes, run_node(node, values), run_node(node, masks)))
        except RunError:
            return []


def _measured(op: str, shape: Shape, dtype: int) -> Sizes | None:
    sizes = {"Rank": (len(shape),), "Size": (element_count(shape),)}.get(op, shape)
    kind = _INTEGERS[dtype]
    if any(size is not None and size > np.iinfo(kind).max for size in sizes):
        return None
    layout = () if op in ("Rank", "Size") else (len(sizes),)
    value = np.array([size or 0 for size in sizes], kind).reshape(layout)
    return Sizes(value, np.array([size is None for size in sizes], kind).reshape(layout))
