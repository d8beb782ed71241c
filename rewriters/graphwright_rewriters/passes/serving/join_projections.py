from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.tensors import as_permutation
from graphwright_rewriters.passes.serving._base import (
    ServingPass,
    grouped,
    is_tunable,
    side_by_side,
)
from graphwright_rewriters.rewriting import Builder, Facts, GraphView, Match, New, Rewriter, Value
from graphwright_rewriters.rewriting.patterns import PREVIOUS, chain, constant, op, optional

# Wider layers were measured to gain nothing.
_MAX_WIDTH = 512
_MAX_RANK = 4
_PRODUCT_OPS = ("MatMul", "_FusedMatMul")
_RESHAPE = op("Reshape", PREVIOUS, ...)
_PROJECTION = chain(
    op(_PRODUCT_OPS, ...),
    _RESHAPE,
    optional(_RESHAPE),
    op("Transpose", PREVIOUS, constant("order")),
)


class JoinProjections(ServingPass):
    """Compute attention's query, key and value by one product and one transpose.

    It joins products of one tensor with constant matrices of one shape, whose results are split
    into heads by the same reshapes and the same transpose. The three results are then slices of one
    tensor, which cost no copy. Cross-attention has its key and value joined.

    It works on float32 on the CPU, on layers of up to 512 columns, since wider ones gain nothing.
    Run it after `fuse_kernels` and `merge_duplicates`, which bring the products into one form.
    """

    name = "join_projections"
    needs_ops = ("Transpose",)

    def apply(self, rewriter: Rewriter) -> None:
        for scope in rewriter.scopes:
            groups = _groups(scope, rewriter.facts)
            joins = Counter(map(_weights_of, groups))
            unshared = {w for w, count in joins.items() if all(len(t.uses) == count for t in w)}
            joined: dict[Hashable, New] = {}
            for group in groups:
                weights, products = _weights_of(group), [member.product for member in group]
                if group[0].width > _MAX_WIDTH:
                    rewriter.declined(products[0], "a layer this wide gains nothing")
                elif weights not in unshared:
                    rewriter.declined(products[0], "something else needs its weights")
                else:
                    if weights not in joined:
                        joined[weights] = side_by_side(products, 1, "joined", rewriter.facts)
                    rewriter.replace_all(_heads(group, joined[weights], rewriter.facts))
                    rewriter.changed("projections joined", len(group))


class _Projection(NamedTuple):
    product: Node
    width: int
    reshapes: list[tuple[Node, list[int]]]
    """Each with the last of its sizes, which make up the product's columns."""
    transpose: Node
    order: list[int]

    @property
    def form(self) -> Hashable:
        product, moves = self.product, [*(node for node, _ in self.reshapes), self.transpose]
        operands = tuple(move.inputs[1] for move in moves)
        return product.op, product.inputs[0], product.device, self.width, operands


def _groups(scope: Scope, facts: Facts) -> list[list[_Projection]]:
    view = GraphView(facts, lambda node, facts: not node.controls and is_tunable(node, facts))
    matches = (view.find(_PROJECTION, node) for node in scope.with_op(*_PRODUCT_OPS))
    projections = filter(None, map(_projection, filter(None, matches)))
    return [group for group in grouped(projections, lambda each: each.form) if len(group) > 1]


def _projection(match: Match) -> _Projection | None:
    (product, *reshapes, transpose), order = match.nodes, as_permutation(match.order)
    if not (width := _width(product, match.facts)):
        return None
    sizes = [match.facts.sizes(reshape.inputs[1]) or () for reshape in reshapes]
    tails = [_tail(given, width) for given in sizes]
    if not all(tails) or not order or not len(order) == len(sizes[-1]) <= _MAX_RANK:
        return None
    return _Projection(product, width, list(zip(reshapes, tails, strict=True)), transpose, order)


def _width(product: Node, facts: Facts) -> int | None:
    """The columns of a dense layer with no activation, whose weights wait for nothing."""
    operands = product.inputs[1:]
    is_dense = (
        not (product.attr("transpose_a") or product.attr("transpose_b"))
        and product.attr("fused_ops", [b"BiasAdd"]) == [b"BiasAdd"]
        and all(node.op == "Const" and not node.controls for node, _ in operands)
        and all(facts.weights(tensor) is not None for tensor in operands)
    )
    shapes = [facts.constant_shape(tensor) or () for tensor in operands] if is_dense else [()]
    data = facts.shape(product.inputs[0]) if len(shapes[0]) == 2 else None
    fits = data and data[1:] == shapes[0][:1] and shapes[1:] in ([], [shapes[0][1:]])
    return shapes[0][1] if fits else None


def _tail(sizes: Sequence[int | None], width: int) -> list[int]:
    tail: list[int] = []
    for size in reversed(sizes):
        if size is None or size < 1 or (tail and math.prod(tail) >= width):
            break
        tail.insert(0, size)
    return tail if math.prod(tail) == width else []


def _weights_of(group: list[_Projection]) -> tuple[Tensor, ...]:
    return tuple(member.product.inputs[1] for member in group)


def _heads(group: list[_Projection], weights: New, facts: Facts) -> dict[Tensor, Value]:
    first, count = group[0], len(group)
    product, build, products = first.product, Builder(first.product), [m.product for m in group]
    biases = [side_by_side(products, 2, "joined", facts)] if product.op == "_FusedMatMul" else []
    result: Value = build.like(product, product.inputs[0], weights, *biases, role="joint")
    for reshape, tail in first.reshapes:
        sizes = _with_members(reshape.inputs[1], tail, count, build, facts)
        result = build.like(reshape, result, sizes, role="joint")
    axis = len(first.order) - len(first.reshapes[-1][1])
    result = build.transpose(result, [axis, *(n + (n >= axis) for n in first.order)])
    members = build.op("Unpack", result, role="members", num=count, axis=0)
    return {Tensor(member.transpose): members.output(n) for n, member in enumerate(group)}


def _with_members(sizes: Tensor, tail: list[int], count: int, build: Builder, facts: Facts) -> New:
    """The sizes with one more axis before their tail, which counts the members."""
    dtype, known = sizes.dtype or 0, facts.sizes(sizes) or ()
    kept = known[: -len(tail)]
    if None not in kept:
        return build.constant(np.array([*kept, count, *tail]), dtype, "sizes")
    start, length = build.integers([0], "start"), build.integers([len(kept)], "length")
    parts = (
        build.op("Slice", sizes, start, length, role="leading_sizes"),
        build.constant(np.array([count, *tail]), dtype, "last_sizes"),
    )
    return build.op("ConcatV2", *parts, build.integers(0, "axis"), role="sizes")
