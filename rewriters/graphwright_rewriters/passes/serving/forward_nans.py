from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import RESHAPE_OPS, SUM_OPS
from graphwright_rewriters.graph.walk import in_order
from graphwright_rewriters.passes.inference._hazards.nans import must_keep_nan
from graphwright_rewriters.passes.inference._linear import is_one_group
from graphwright_rewriters.passes.serving._base import ServingPass, is_tunable
from graphwright_rewriters.passes.serving._rows import is_same_for_all_rows
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter

_RELU6_LIMIT = 6.0
# So far under the largest float32 that a pool's sum cannot close the gap.
_MAX_MAGNITUDE = 1e28
# The test is four ops itself.
_MIN_RECTIFIERS = 4
_PER_CHANNEL_WINDOWS = ("DepthwiseConv2dNative", "AvgPool")


class ForwardNans(ServingPass):
    """Test once for NaN before a run of layers, so that their rectifiers can be fused.

    With oneDNN, a fused `Relu` or `Relu6` turns NaN into 0, so `guard_fusions` keeps it apart from
    its layer. That costs a pass over each activation, which is much in a light model such as a
    MobileNet. Instead, this pass sums each row of the first `Relu6`, and makes the row NaN at the
    end of the run if that sum is.

    It does so only where that is exact. The weights must show that nothing in the run can overflow,
    and the windows that a NaN anywhere in a row reaches all of the row at the end, as it does at a
    global pool. The run takes float32 convolutions in NHWC, products, sums, pads and average pools,
    whose sizes are known but for the batch. Run it after folding, and before `fuse_kernels`.
    """

    name = "forward_nans"
    needs_ops = ("Relu6",)

    def apply(self, rewriter: Rewriter) -> None:
        for scope in rewriter.scopes:
            seen: dict[Node, _Reach] = {}
            runs = []
            for start in in_order(scope.with_op("Relu6")):
                if start not in seen and must_keep_nan(start):
                    reached, end = _run_from(start, rewriter.facts)
                    seen |= reached
                    freed = [node for node in reached if node is not start and must_keep_nan(node)]
                    if end and len(freed) >= _MIN_RECTIFIERS:
                        runs.append((start, end, reached, len(freed)))
            for start, end, reached, count in runs:
                _forward(start, end, len(reached[end].row), rewriter)
                rewriter.graph.nan_tested.update(reached.keys() - {start})
                rewriter.changed("rectifiers covered by a test for NaN", count)


class _Reach(NamedTuple):
    """What is known of one row of a tensor in the run."""

    row: tuple[int, ...]
    """Its shape."""
    magnitude: float
    """No value is larger, unless the row was NaN somewhere at the start."""
    fills_pixel: bool
    """Whether it then has NaN all along its last axis at some place, and not just somewhere."""


def _run_from(start: Node, facts: Facts) -> tuple[dict[Node, _Reach], Node | None]:
    """The nodes that were reached, and the one that ends the run, if all paths lead to such."""
    row = _row_of(start, facts)
    if row is None:
        return {}, None
    reached, node = {start: _Reach(row, _RELU6_LIMIT, fills_pixel=False)}, start
    edges: list[tuple[float, int, int, Node]] = []
    while node.uses and not node.control_users and node not in node.scope.pinned:
        for user, slot in node.uses:
            heapq.heappush(edges, (user.rank, user.serial, slot, user))
        node = edges[0][-1]
        while edges and edges[0][-1] is node:
            heapq.heappop(edges)
        reach = _through(node, reached, facts)
        if reach is None or not reach.magnitude < _MAX_MAGNITUDE:
            break
        reached[node] = reach
        is_one_pixel = math.prod(reach.row[:-1]) == 1
        if not edges and reach.fills_pixel and is_one_pixel and not _leads_on(node, facts):
            return reached, node
    return reached, None


def _leads_on(node: Node, facts: Facts) -> bool:
    """Whether it is a layer whose bias or activation follows, which the test must not part."""
    followers = ("BiasAdd", "Relu", "Relu6")
    return node.has_single_use and all(
        user.op in followers and _row_of(user, facts) for user, _ in node.uses
    )


def _row_of(node: Node, facts: Facts) -> tuple[int, ...] | None:
    is_usable = is_tunable(node, facts) and not node.controls
    shape = facts.shape(Tensor(node)) if is_usable else None
    return whole(shape[1:]) if shape and len(shape) > 1 and all(shape[1:]) else None


def _through(node: Node, reached: dict[Node, _Reach], facts: Facts) -> _Reach | None:
    """None unless the op keeps rows apart, and keeps each NaN of a row."""
    row = _row_of(node, facts)
    if row is None or node.attr("data_format", b"NHWC") != b"NHWC":
        return None
    if node.op in (*SUM_OPS, "BiasAdd", "Mul"):
        return _elementwise(node, row, reached, facts)
    data, others = reached.get(node.inputs[0].node), node.inputs[1:]
    if data is None or not all(map(facts.constant_path, others)):
        return None
    result = data._replace(row=row)
    if node.op in ("Relu", "Identity"):
        return result
    if node.op == "Relu6":
        return result._replace(magnitude=_RELU6_LIMIT)
    if node.op in ("Conv2D", "MatMul", *_PER_CHANNEL_WINDOWS):
        return _weighted_sum(node, data, row, facts)
    result = result._replace(fills_pixel=data.fills_pixel and row[-1] == data.row[-1])
    if node.op in RESHAPE_OPS:
        return result if math.prod(row) == math.prod(data.row) else None
    argument = facts.constant(others[0]) if node.op in ("Pad", "Mean") else None
    if argument is None:
        return None
    if node.op == "Pad":
        return None if argument[:1].any() else result
    axes = set(np.ravel(argument) % (len(data.row) + 1))
    return result if axes.isdisjoint((0, len(data.row))) else None


def _elementwise(
    node: Node, row: tuple[int, ...], reached: dict[Node, _Reach], facts: Facts
) -> _Reach | None:
    magnitudes, fills_pixel = [], False
    for tensor in node.inputs:
        if operand := reached.get(tensor.node):
            if len(operand.row) != len(row):
                return None
            magnitudes.append(operand.magnitude)
            fills_pixel |= operand.fills_pixel
        elif is_same_for_all_rows(tensor, len(row), facts):
            magnitudes.append(_largest(tensor, facts))
        else:
            return None
    return _Reach(row, math.prod(magnitudes) if node.op == "Mul" else sum(magnitudes), fills_pixel)


def _weighted_sum(node: Node, data: _Reach, row: tuple[int, ...], facts: Facts) -> _Reach | None:
    is_pool = node.op == "AvgPool"
    if node.op == "MatMul":
        reads_all = not node.attr("transpose_a")
    else:
        window = node.attr("ksize")[1:] if is_pool else facts.constant_shape(node.inputs[1]) or ()
        reads_all = _reads_every_pixel(node, data.row, window)
    if not reads_all or (node.op == "Conv2D" and not is_one_group(node, facts.shape)):
        return None
    if is_pool:
        return data._replace(row=row)
    terms = (facts.constant_size(node.inputs[1]) or 0) / row[-1]
    magnitude = data.magnitude * terms * _largest(node.inputs[1], facts)
    return _Reach(row, magnitude, data.fills_pixel or node.op not in _PER_CHANNEL_WINDOWS)


def _reads_every_pixel(node: Node, image: tuple[int, ...], window: Sequence[int | None]) -> bool:
    strides, padding = node.attr("strides", [])[1:3], node.attr("padding")
    if len(strides) != 2 or len(window) < 2 or set(node.attr("dilations", [1])) != {1}:
        return False
    return all(
        extent
        and 0 < stride <= extent
        and (padding == b"SAME" or (padding == b"VALID" and (size - extent) % stride == 0))
        for size, extent, stride in zip(image, window, strides, strict=False)
    )


def _largest(constant: Tensor, facts: Facts) -> float:
    """NaN if it holds one, which passes no test of size."""
    value = facts.weights(constant)
    if value is None or not value.size:
        return math.inf
    return float(np.maximum(value.max(), -value.min()))


def _forward(start: Node, end: Node, rank: int, rewriter: Rewriter) -> None:
    build, axes = Builder(end), range(1, len(rewriter.facts.shape(Tensor(start)) or ()))
    total = build.op("Sum", Tensor(start), build.integers(list(axes), "axes"), role="row_sums")
    # Subtracting 0.0 changes no value's bits. The loader would fold a product with 0.
    zero_or_nan = build.reshape(build.op("Sub", total, total, role="nan_test"), [-1, *[1] * rank])
    finite = rewriter.add(end.scope, build.like(end, *end.inputs, role="without_nan"))
    rewriter.graph.nan_tested.add(finite)
    rewriter.replace(end, build.op("Sub", Tensor(finite), zero_or_nan))
