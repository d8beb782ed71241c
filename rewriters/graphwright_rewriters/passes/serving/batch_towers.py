from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from graphwright_rewriters.analysis.loops import own_loops
from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.traits import PRODUCT_OPS, UNARY_OPS
from graphwright_rewriters.passes.inference._linear import transpose_flags
from graphwright_rewriters.passes.loops._light import is_light
from graphwright_rewriters.passes.serving._base import (
    ServingPass,
    grouped,
    is_tunable,
    only_reader,
    side_by_side,
)
from graphwright_rewriters.passes.serving._rows import RowCounts
from graphwright_rewriters.passes.serving._stacks import TowerBatcher, own_weights
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter, Value, option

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
    and 32,768 multiplications. Larger ones are left to `fuse_kernels`. But in a small recurrence,
    the gates that read one state always become one product.

    Towers are batched only if the same outputs need them, and their row counts are sure to be
    equal: those are static, come from one tensor, or meet in a concatenation, a stack or an `AddN`.
    It works on float32 on the CPU, but not in or after a Switch/Merge branch or loop.
    """

    name = "batch_towers"

    rows: int = option(1, "The batch size to expect, where the graph leaves it open.", minimum=1)

    def apply(self, rewriter: Rewriter) -> None:
        loops = own_loops(rewriter.graph)
        light = {loop.body for loop in loops if is_light(loop, rewriter.facts)}
        for scope in rewriter.scopes:
            if scope in light:
                _join_gates(scope, rewriter)
            self._batch(scope, rewriter)

    def _batch(self, scope: Scope, rewriter: Rewriter) -> None:
        facts = rewriter.facts
        products = [node for node in scope.with_op(*PRODUCT_OPS) if _is_dense(node, facts)]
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
        for sharers in _sharing_inputs(filter(_is_left, products)):
            if _are_all_small(sharers, small, rewriter):
                rewriter.changed("products joined", _widen(sharers, rewriter))

    def _is_small(self, product: Node, facts: Facts) -> bool:
        shape = facts.shape(product.inputs[0]) or (None, None)
        # Any other open size is a sequence's, which may be long.
        leading = (self.rows if shape[0] is None else shape[0], *shape[1:-1])
        rows = math.prod(_MAX_ROWS + 1 if size is None else size for size in leading)
        weights = facts.constant_size(product.inputs[1]) or 0
        return rows <= _MAX_ROWS and rows * weights <= _MAX_MULTIPLICATIONS


def _join_gates(body: Scope, rewriter: Rewriter) -> None:
    """A batched product would keep the loop from being pinned or unrolled."""
    products = (node for node in body.with_op("MatMul") if _is_dense(node, rewriter.facts))
    for sharers in _sharing_inputs(products):
        rewriter.changed("products joined", _widen(sharers, rewriter))


def _sharing_inputs(products: Iterable[Node]) -> list[list[Node]]:
    groups = grouped(products, lambda node: (node.op, node.inputs[0], node.device))
    return [group for group in groups if len(group) > 1]


def _is_dense(node: Node, facts: Facts) -> bool:
    """Whether the node multiplies by a constant matrix, and waits for nothing else."""
    return (
        not node.controls
        and is_tunable(node, facts)
        and len(facts.constant_shape(node.inputs[1]) or ()) == 2
        and not any(map(node.attr, transpose_flags(node)))
        and own_weights(node.inputs[1], facts) is not None
    )


def _is_left(product: Node) -> bool:
    return product.is_live and product.op in PRODUCT_OPS


def _are_all_small(products: list[Node], small: set[Node], rewriter: Rewriter) -> bool:
    if not small.issuperset(products):
        rewriter.declined(products[0], "it and the products beside it are too large to gain")
    return small.issuperset(products)


def _widen(products: list[Node], rewriter: Rewriter) -> int:
    """Make them one product, with their biases and activation if they all have those."""
    facts = rewriter.facts
    shapes = [facts.constant_shape(node.inputs[1]) or () for node in products]
    if len({depth for depth, _ in shapes}) > 1:
        return 0
    widths = [width or 0 for _, width in shapes]
    layers = [products]
    while layer := _common_readers(layers[-1], widths, facts):
        layers.append(layer)
    result: Value = products[0].inputs[0]
    for layer in layers:
        operands = [side_by_side(layer, 1, "wide_weights", facts)] if layer[0].inputs[1:] else []
        result = Builder.like(layer[0], result, *operands, role="wide")
    build = Builder(layers[-1][0])
    where = build.integers(widths, "widths"), build.integers(-1, "axis")
    parts = build.op("SplitV", result, *where, role="parts", num_split=len(widths))
    rewriter.replace_all({Tensor(node): parts.output(port) for port, node in enumerate(layers[-1])})
    return len(products)


def _common_readers(layer: list[Node], widths: list[int], facts: Facts) -> list[Node]:
    readers = [only_reader(node, facts) for node in layer]
    found = [node for node in readers if node and not node.controls]
    kinds = {(node.op, *(str(node.attr(name)) for name in node.attr_names)) for node in found}
    if len(found) < len(layer) or len(kinds) > 1:
        return []
    if found[0].op != "BiasAdd":
        return found if found[0].op in UNARY_OPS else []
    biases = [own_weights(node.inputs[1], facts) for node in found]
    fits = [None if bias is None else bias.shape for bias in biases] == [(n,) for n in widths]
    return found if fits and found[0].attr("data_format") == b"NHWC" else []
