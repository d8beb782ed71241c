"""Products that share an input, as one wider product and a split."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import UNARY_OPS
from graphwright_rewriters.passes.inference._linear import transpose_flags
from graphwright_rewriters.passes.serving._base import (
    grouped,
    is_tunable,
    only_reader,
    side_by_side,
)
from graphwright_rewriters.passes.serving._stacks import own_weights
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter, Value


def is_dense(node: Node, facts: Facts) -> bool:
    """Whether the node multiplies by a constant matrix, and waits for nothing else."""
    return (
        not node.controls
        and is_tunable(node, facts)
        and len(facts.constant_shape(node.inputs[1]) or ()) == 2
        and not any(map(node.attr, transpose_flags(node)))
        and own_weights(node.inputs[1], facts) is not None
    )


def sharing_inputs(products: Iterable[Node]) -> list[list[Node]]:
    groups = grouped(products, lambda node: (node.op, node.inputs[0], node.device))
    return [group for group in groups if len(group) > 1]


def widen(products: list[Node], rewriter: Rewriter) -> int:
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
