"""For `batch_across_time`: sums are regrouped, so that more of them rests on the scans alone."""

from __future__ import annotations

from collections.abc import Collection

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.rewriting import Builder, GraphView, New, Rewriter
from graphwright_rewriters.rewriting.patterns import constant, op, single_use

_SIDE_BY_SIDE = op(
    "MatMul",
    op("ConcatV2", "first", "second", constant("axis", lambda axis: axis in (1, -1))),
    "weights",
    transpose_a=False,
    transpose_b=False,
    T=DT_FLOAT,
)
_BIASED_SUM = op(
    "BiasAdd",
    single_use(op(ADD_OPS, single_use(op("MatMul", ..., name="product")), "other")),
    "bias",
    data_format="NHWC",
    T=DT_FLOAT,
)
# A narrower input would save less than the addition costs.
_LEAST_SHARE = 1 / 4


def regroup_sums(loop: Loop, scanned: Collection[Tensor], rewriter: Rewriter) -> bool:
    """Says whether it changed any."""
    view, products, edits = GraphView(rewriter.facts), set[Node](), len(rewriter.graph.edits)
    for node in loop.body.with_op("MatMul"):
        if Tensor(node) in scanned:
            products.add(node)
        elif parts := _split_product(node, scanned, view):
            rewriter.replace(node, Builder(node).op("AddV2", *parts))
            products.update(filter(None, [parts[0].node]))
            rewriter.changed("products split")
    for node in loop.body.with_op("BiasAdd"):
        for match in view.matches(_BIASED_SUM, node) if Tensor(node) not in scanned else ():
            shapes = view.facts.shape(Tensor(match.product)), view.facts.constant_shape(match.bias)
            if match.product in products and shapes[0] and shapes[0][1:] == shapes[1]:
                biased = Builder.like(node, Tensor(match.product), match.bias, role="early")
                rewriter.replace(node, Builder(node).op("AddV2", biased, match.other))
                rewriter.changed("biases moved")
                break
    return len(rewriter.graph.edits) > edits


def _split_product(node: Node, scanned: Collection[Tensor], view: GraphView) -> list[New] | None:
    """[x, h] @ [v; w] = x @ v + h @ w. The part of the scanned operand comes first."""
    facts, match = view.facts, view.find(_SIDE_BY_SIDE, node)
    if not match or (match.first in scanned) == (match.second in scanned):
        return None
    weights, width = facts.weights(match.weights), (facts.shape(match.first) or (None,))[-1]
    if weights is None or weights.ndim != 2 or not width or not facts.is_sole_reader(match.weights):
        return None
    parts = [(match.first, weights[:width]), (match.second, weights[width:])]
    parts.sort(key=lambda part: part[0] not in scanned)
    if not _LEAST_SHARE * len(weights) <= len(parts[0][1]) < len(weights):
        return None
    build = Builder(node)
    return [
        build.like(node, x, build.constant(w, DT_FLOAT, "weights"), role="part") for x, w in parts
    ]
