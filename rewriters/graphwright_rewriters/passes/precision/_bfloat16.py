"""Regions in bfloat16: kernels, and the plain ops between them, with casts only at the edges."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import ml_dtypes
import numpy as np
from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_FLOAT, DT_INT16, DT_INT32

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS, RESHAPE_OPS
from graphwright_rewriters.graph.walk import in_order, reach
from graphwright_rewriters.passes.onednn._caches import owns_weights
from graphwright_rewriters.passes.onednn._kernels import FUSED_BATCH_PRODUCT, LAYERS
from graphwright_rewriters.passes.serving._base import runs_on_cpu
from graphwright_rewriters.rewriting import Builder, Facts, New, Rewriter, Value

_SUMS = {*ADD_OPS, "BiasAdd"}
# `Mean` adds up in float32. `AvgPool`, like most other sums, would do so in bfloat16.
_PLAIN_OPS = {*_SUMS, *RESHAPE_OPS, "Mul", "Mean", "MaxPool", "Relu", "Relu6", "Sigmoid"}
_PLAIN_OPS |= {"Identity", "Transpose", "Pad", "ConcatV2", "BroadcastTo", "Slice", "StridedSlice"}
_PLAIN_OPS |= {"Unpack", "Split", "SplitV"}
# Beside a larger constant, as in a mask, a sum would lose its data.
_LARGEST_ADDEND = 16
_LARGEST = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
_MASK_SLOT = 3


def region_around(kernels: Collection[Node], facts: Facts) -> list[Node]:
    """In order: the kernels, and each plain op that is on the way from some of them to others."""

    def is_plain(node: Node) -> bool:
        is_known = node.op in _PLAIN_OPS or _hidden_transpose(node)
        return bool(is_known) and facts.is_plain(node) and runs_on_cpu(node)

    def readers(node: Node) -> list[Node]:
        users = (_end_of_hidden_transpose(user) for user, _ in node.uses)
        return [user for user in users if user in kernels or is_plain(user)]

    fed: dict[Node, None] = {}
    for node in in_order(reach(kernels, readers)):
        if node in kernels or all(t.node in fed or _is_mild(node, t, facts) for t in _data(node)):
            fed[node] = None
    measured = (n for n in fed if n.uses and all(user.op == "Shape" for user, _ in n.uses))
    needed = reach([*kernels, *measured], lambda n: [t.node for t in _data(n) if t.node in fed])
    return [node for node in fed if node in needed]


class Bfloat16Builder:
    """Each tensor is narrowed once, however many nodes read it."""

    def __init__(self, facts: Facts, source: Callable[[Tensor], Value] = lambda t: t) -> None:
        """`source` gives what to read in place of a tensor."""
        self._facts, self._source = facts, source
        self._copies: dict[Tensor, Value] = {}
        self.results: dict[Tensor, Value] = {}
        """The tensors that are now computed in bfloat16."""

    def lower(self, node: Node, rewriter: Rewriter) -> None:
        casts = self.lowered(node)
        rewriter.replace_all({Tensor(node, port): cast for port, cast in enumerate(casts)})
        self.results |= {Tensor(cast.node): cast.inputs[0] for cast in casts if cast.node}

    def lowered(self, node: Node) -> list[New]:
        """Its results, in float32."""
        build = Builder(node)
        if transpose := _hidden_transpose(node):
            bits = build.op("Bitcast", self._narrow(node, *_data(node)), type=DT_INT16)
            moved = build.like(transpose, bits, transpose.inputs[1], role="bfloat16")
            new = build.op("Bitcast", moved, type=DT_BFLOAT16)
        else:
            inputs = (self._narrow(node, tensor) for tensor in node.inputs)
            extras: dict[str, Any] = {}
            if "TArgs" in node.proto.attr:
                extras["TArgs"] = [DT_BFLOAT16] * node.attr("num_args")
            if node.op in LAYERS and owns_weights(node, self._facts):
                extras["is_filter_const"] = True  # With its copy, it is as large as it was.
            new = build.like(node, *inputs, role="bfloat16", **extras)
        ports = range(len(node.output_dtypes or ()))
        return [build.op("Cast", new.output(port), DstT=DT_FLOAT) for port in ports]

    def _narrow(self, reader: Node, tensor: Tensor) -> Value:
        if tensor in self.results or tensor.dtype != DT_FLOAT:
            return self.results.get(tensor) or self._source(tensor)
        if tensor not in self._copies:
            # The least float32, which masks use, would round to minus infinity.
            is_mask = reader.op == FUSED_BATCH_PRODUCT and tensor == reader.inputs[_MASK_SLOT]
            build, value = Builder(tensor.node), self._facts.weights(tensor)
            if value is None:
                copy = build.op("Cast", self._source(tensor), DstT=DT_BFLOAT16, Truncate=is_mask)
            else:
                bounded = np.where(np.isinf(value), value, value.clip(-_LARGEST, _LARGEST))
                copy = build.constant(bounded.astype(ml_dtypes.bfloat16), DT_BFLOAT16, "bfloat16")
            self._copies[tensor] = copy
        return self._copies[tensor]


def _data(node: Node) -> list[Tensor]:
    transpose = _hidden_transpose(node)
    first = transpose.inputs[0].node if transpose else node
    return [tensor for tensor in first.inputs if tensor.dtype == DT_FLOAT]


def _is_mild(node: Node, tensor: Tensor, facts: Facts) -> bool:
    """Whether it is a constant that the node can take in bfloat16."""
    value = facts.constant(tensor)
    largest = _LARGEST_ADDEND if node.op in _SUMS else _LARGEST
    return value is not None and bool((abs(value) <= largest).all())


def _hidden_transpose(node: Node) -> Node | None:
    """The one that `use_onednn` has put between two bitcasts, of which this is the second."""
    if node.op != "Bitcast" or node.output_dtypes != [DT_FLOAT]:
        return None
    transpose = node.inputs[0].node
    if transpose.op != "Transpose" or transpose.output_dtypes != [DT_INT32]:
        return None
    first = transpose.inputs[0].node
    return transpose if first.op == "Bitcast" and first.input_dtypes == [DT_FLOAT] else None


def _end_of_hidden_transpose(node: Node) -> Node:
    """Or the node itself, if it is not the first bitcast of one."""
    ends = (end for user, _ in node.uses for end, _ in user.uses) if node.op == "Bitcast" else ()
    return next(filter(_hidden_transpose, ends), node)
