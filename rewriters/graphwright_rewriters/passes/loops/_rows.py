"""Which loops treat each row of an open batch by itself, so that the batch can be split."""

from __future__ import annotations

from typing import NamedTuple

from graphwright_rewriters.graph import Node, Tensor, traits
from graphwright_rewriters.graph.walk import topological_order
from graphwright_rewriters.passes.loops._light import PRODUCTS
from graphwright_rewriters.passes.loops._lists import fails_when_empty, stated_shape
from graphwright_rewriters.passes.serving._rows import splits_or_joins_columns
from graphwright_rewriters.passes.serving._slices import axis_slice
from graphwright_rewriters.rewriting import Facts
from graphwright_rewriters.rewriting.preheader import Preheader

_ELEMENTWISE_OPS = traits.UNARY_OPS | traits.BINARY_OPS | traits.COMPARISON_OPS
_ELEMENTWISE_OPS |= {"SelectV2", "ClipByValue", "AddN", "LogicalNot", "ZerosLike"}


class Batch(NamedTuple):
    """Where a loop gets its rows."""

    slots: list[int]
    """The variables whose first axis is the batch."""
    scans: dict[Tensor, tuple[int, int]]
    """The same for the elements that it reads, each with its sequence's slot and axis of rows."""


def independent_rows(before: Preheader) -> Batch | None:
    """None unless no row bears on another, and its lists take elements of any batch."""
    loop, facts = before.loop, before.facts
    scans = {
        element: (slot, 0 if scan.axis else 1)
        for element, scan in before.scans.items()
        if _has_open_batch(element, facts) and _drops_one_axis(element, facts)
        if (slot := loop.slot_of(scan.source)) is not None
    }
    sequences = {slot for slot, _ in scans.values()}
    arguments = list(map(Tensor, loop.body.arguments))
    slots = [
        slot
        for slot, argument in enumerate(arguments)
        if slot not in sequences and _has_open_batch(argument, facts)
    ]
    rows, writes = {*scans, *(arguments[slot] for slot in slots)}, set()
    for stack in before.stacks:
        is_open = fails_when_empty(stack, before) and not any(
            (stated_shape(stack, before) or ())[:1]
        )
        if not (is_open and before.stackers(stack)):
            return None
        writes.add(stack.write)
    for node in topological_order(loop.body):
        if node in writes or node is loop.body.results or rows.isdisjoint(node.inputs):
            continue
        if not _keeps_rows_apart(node, rows, facts):
            return None
        rows.update(node.outputs)
    results = loop.body.results.inputs
    is_apart = (
        [slot for slot, result in enumerate(results) if result in rows] == slots
        and all(stack.element in rows for stack in before.stacks)
        and not any(loop.cond.arguments[slot].uses for slot in slots)
    )
    return Batch(slots, scans) if is_apart and slots and not before.effects else None


def _drops_one_axis(element: Tensor, facts: Facts) -> bool:
    """Whether it is read from a tensor, by one index."""
    return len(facts.shape(element.node.inputs[0]) or ()) == len(facts.shape(element) or ()) + 1


def _has_open_batch(tensor: Tensor, facts: Facts) -> bool:
    shape = facts.shape(tensor) or ()
    return shape[:1] == (None,) and None not in shape[1:]


def _keeps_rows_apart(node: Node, rows: set[Tensor], facts: Facts) -> bool:
    shapes = {t: facts.shape(t) for t in node.inputs if t not in rows}
    if not (
        facts.is_plain(node)
        and all(_has_open_batch(tensor, facts) for tensor in node.outputs)
        and all(shape is not None and None not in shape for shape in shapes.values())
    ):
        return False
    ranks = [len(facts.shape(t) or ()) for t in (Tensor(node), *node.inputs) if t not in shapes]
    if node.op in _ELEMENTWISE_OPS:
        shared = (shape or () for shape in shapes.values())
        return len(set(ranks)) == 1 and all(len(s) < ranks[0] or s[0] == 1 for s in shared)
    if node.op == "Select":
        return not shapes
    if splits_or_joins_columns(node, facts):
        return node.op != "ConcatV2" or rows.issuperset(node.inputs[:-1])
    if not rows.isdisjoint(node.inputs[1:]):
        return False
    if node.op in PRODUCTS or node.op == "BiasAdd":
        return not node.attr("transpose_a")
    if node.op == "Tile":
        return (facts.sizes(node.inputs[1]) or ())[:1] == (1,)
    if node.op in traits.REDUCTION_OPS or node.op == "ExpandDims":
        axes = facts.constant(node.inputs[1])
        return axes is not None and bool((axes % max(ranks)).all())
    return bool((part := axis_slice(node, facts)) and part.axis)
