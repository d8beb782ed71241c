"""The copy of its weights that a kernel lays out in its first call, and keeps."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright_rewriters.graph import Node
from graphwright_rewriters.passes.onednn._kernels import PRODUCT
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter

# A copy saves a float32 product a tenth of its time. Past this, it is not worth the memory.
_MOST_PRODUCT_BYTES = 128 << 20


def owns_weights(layer: Node, facts: Facts) -> bool:
    """Shared ones would be copied once for each reader."""
    return bool(facts.constant_path(layer.inputs[1])) and facts.is_sole_reader(layer.inputs[1])


def arrange_weights(layers: Iterable[Node], rewriter: Rewriter) -> None:
    facts, copied = rewriter.facts, 0
    for layer in layers:
        is_cached = owns_weights(layer, facts)
        if is_cached and layer.op == PRODUCT:
            _store_by_output(layer, rewriter)
            copied += 4 * (facts.constant_size(layer.inputs[1]) or 0)
            is_cached = copied <= _MOST_PRODUCT_BYTES
        layer.edit_attrs()["is_filter_const"].b = is_cached


def _store_by_output(product: Node, rewriter: Rewriter) -> None:
    """That is the layout for one row, which then needs no copy.

    A kernel keeps only the first layout that it makes. Were that the one for a single row, every
    later batch would lay the weights out again, and take up to five times as long.
    """
    weights, facts = product.inputs[1], rewriter.facts
    if product.attr("transpose_b") or weights.node.op != "Const" or weights.node.controls:
        return
    value = facts.weights(weights)
    if value is not None and value.nbytes <= facts.stored_bytes(weights):
        rewriter.reset(weights.node, Builder(weights.node).constant(value.T))
        product.edit_attrs()["transpose_b"].b = True
