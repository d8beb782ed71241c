from __future__ import annotations

from typing import Any

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.tensors import as_permutation
from graphwright_rewriters.graph.traits import PRODUCT_OPS
from graphwright_rewriters.passes.inference._linear import transpose_flags
from graphwright_rewriters.passes.serving._base import ServingRules
from graphwright_rewriters.rewriting import Builder, Match, New, Outcome, Rule, Value
from graphwright_rewriters.rewriting.patterns import constant, edge, op, optional, single_use

_TRANSPOSED = single_use(op("Transpose", "x", constant("order")))


class FoldTransposes(ServingRules):
    """Let matrix products do the transposes that move the last axis, as attention has.

    A transpose that keeps the last axis copies whole rows, and is many times quicker than one
    that moves it.

    - A product whose result has its last two axes swapped multiplies the other way round.
    - An operand whose last axis was moved to the second last is read transposed instead.
    - Constant weights that a product reads transposed are stored transposed.
    - A batch of products with one such matrix, as a tied vocabulary has, becomes one product.

    It works on float32 products on the CPU.
    """

    name = "fold_transposes"

    def rules(self) -> list[Rule]:
        return [_SwapOperands(), _ReadTransposed(), _StoreTransposed(), _OneMatrix()]


class _SwapOperands(Rule):
    """(a @ b)' = b' @ a'."""

    pattern = op(
        "Transpose", single_use(op(PRODUCT_OPS, "a", "b", name="product")), constant("order")
    )
    counts_as = "transposes folded into products"

    def check_match(self, match: Match) -> bool:
        order = as_permutation(match.order) or []
        return len(order) > 1 and _last_two_swapped(order) == sorted(order)

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        product = match.product
        first, second = transpose_flags(product)
        flags: dict[str, Any] = {first: not product.attr(second), second: not product.attr(first)}
        return build.like(product, match.b, match.a, **flags)


class _ReadTransposed(Rule):
    """transpose(x, p) @ b = transpose(x, q)' @ b, where q keeps the last axis of x in its place."""

    pattern = op(PRODUCT_OPS, edge("operand", _TRANSPOSED), "other", commutes=True)
    counts_as = "transposes folded into products"

    def check_match(self, match: Match) -> bool:
        order = as_permutation(match.order) or []
        return len(order) > 1 and order[-2] == len(order) - 1

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        order, beside = _last_two_swapped(match.order.tolist()), Builder(match.operand.tensor.node)
        operand = match.x if order == sorted(order) else beside.transpose(match.x, order)
        return _read_the_other_way(match.root, match.operand.slot, operand)


class _StoreTransposed(Rule):
    """a @ w' = a @ v, where v is a constant that holds w'."""

    pattern = op(PRODUCT_OPS, "a", "w")
    counts_as = "weights stored transposed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        facts, product = match.facts, match.root
        if not product.attr(transpose_flags(product)[1]) or not facts.is_sole_reader(match.w):
            return None
        value = facts.weights(match.w)
        if value is None or value.ndim != 2 or value.nbytes > facts.stored_bytes(match.w):
            return None
        stored = build.constant(value.T, DT_FLOAT, "transposed_weights")
        return _read_the_other_way(product, 1, stored)


class _OneMatrix(Rule):
    """a @ [w]' = reshape(rows(a) @ w'), where w is a constant that something else reads too."""

    pattern = op("BatchMatMulV2", "a", optional(op("Pack", "w", axis=0)), adj_x=False, adj_y=True)
    counts_as = "batches made one product"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        facts = match.facts
        data, weights = facts.shape(match.a) or (), whole(facts.constant_shape(match.w)) or ()
        if len(data) < 3 or len(weights) != 2 or not all(weights) or data[-1] != weights[1]:
            return None
        rows = build.op(
            "MatMul", build.reshape(match.a, [-1, weights[1]]), match.w, transpose_b=True
        )
        sizes = (build.size(match.a, axis) if n is None else n for axis, n in enumerate(data[:-1]))
        return build.op("Reshape", rows, build.sizes(*sizes, weights[0]))


def _last_two_swapped(order: list[int]) -> list[int]:
    return [*order[:-2], order[-1], order[-2]]


def _read_the_other_way(product: Node, slot: int, operand: Value) -> New:
    inputs: list[Value] = list(product.inputs)
    inputs[slot], flag = operand, transpose_flags(product)[slot]
    flags: dict[str, Any] = {flag: not product.attr(flag)}
    return Builder.like(product, *inputs, **flags)
