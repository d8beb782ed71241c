from __future__ import annotations

import math
from dataclasses import dataclass

from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.traits import PRODUCT_OPS
from graphwright_rewriters.passes.serving._base import (
    ServingPass,
    grouped,
)
from graphwright_rewriters.passes.serving._rows import RowCounts
from graphwright_rewriters.passes.serving._stacks import TowerBatcher
from graphwright_rewriters.passes.serving._widening import is_dense, sharing_inputs, widen
from graphwright_rewriters.rewriting import Facts, Rewriter, option

# Past these, separate fused kernels were measured to be as quick as one batched op, or quicker.
_MIN_TOWERS = 4
_MAX_ROWS = 16
_MAX_MULTIPLICATIONS = 1 << 15


@dataclass(frozen=True)
class BatchTowers(ServingPass):
    """Run small parallel dense towers as one batch, and products that share an input as one.

    Four or more towers of the same shapes become one `BatchMatMulV2` for each layer, with their
    biases and activations batched too. Other products of one tensor with constant weights become
    one wider product and a split. Results change by rounding.

    This saves the cost of starting each op, so it pays only while a product has at most 16 rows
    and 32,768 multiplications. Larger ones are left to `fuse_kernels`.

    Towers are batched only if the same outputs need them, and their row counts are sure to be
    equal: those are static, come from one tensor, or meet in a concatenation, a stack or an `AddN`.
    It works on float32 on the CPU, but not in or after a Switch/Merge branch or loop.
    """

    name = "batch_towers"

    rows: int = option(1, "The batch size to expect, where the graph leaves it open.", minimum=1)

    def apply(self, rewriter: Rewriter) -> None:
        for scope in rewriter.scopes:
            self._batch(scope, rewriter)

    def _batch(self, scope: Scope, rewriter: Rewriter) -> None:
        facts = rewriter.facts
        products = [node for node in scope.with_op(*PRODUCT_OPS) if is_dense(node, facts)]
        if len(products) < 2:
            return
        rows = RowCounts(scope, facts)
        # Every shape is read now, while the graph is whole.
        small = {node for node in products if self._is_small(node, facts)}
        products = [node for node in products if node not in rows.conditional]
        cohorts = grouped(
            (node for node in products if node.op == "MatMul"),
            lambda node: (rows.cohort(node), facts.constant_shape(node.inputs[1]), node.device),
        )
        is_small = (small - rows.conditional.keys()).__contains__
        for cohort in sorted(cohorts, key=lambda nodes: nodes[0].rank):
            towers = list(filter(_is_left, cohort))
            if len(towers) >= _MIN_TOWERS and _are_all_small(towers, small, rewriter):
                rewriter.changed("nodes batched", TowerBatcher(rewriter, is_small).batch(towers))
        for sharers in sharing_inputs(filter(_is_left, products)):
            if _are_all_small(sharers, small, rewriter):
                rewriter.changed("products joined", widen(sharers, rewriter))

    def _is_small(self, product: Node, facts: Facts) -> bool:
        shape = facts.shape(product.inputs[0]) or (None, None)
        # Any other open size is a sequence's, which may be long.
        leading = (self.rows if shape[0] is None else shape[0], *shape[1:-1])
        rows = math.prod(_MAX_ROWS + 1 if size is None else size for size in leading)
        weights = facts.constant_size(product.inputs[1]) or 0
        return rows <= _MAX_ROWS and rows * weights <= _MAX_MULTIPLICATIONS


def _is_left(product: Node) -> bool:
    return product.is_live and product.op in PRODUCT_OPS


def _are_all_small(products: list[Node], small: set[Node], rewriter: Rewriter) -> bool:
    if not small.issuperset(products):
        rewriter.declined(products[0], "it and the products beside it are too large to gain")
    return small.issuperset(products)
