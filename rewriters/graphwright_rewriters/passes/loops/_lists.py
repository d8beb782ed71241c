"""For `simplify_loops`: lists that a plain tensor can stand for."""

from __future__ import annotations

from graphwright_rewriters.analysis.iterations import Stack
from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape, merge_shapes
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import behind_identities
from graphwright_rewriters.passes.serving._slices import picked_index
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter
from graphwright_rewriters.rewriting.loops import add_variables, set_next_value
from graphwright_rewriters.rewriting.preheader import Preheader


def read_from_tensors(loop: Loop, rewriter: Rewriter) -> None:
    facts, reads = rewriter.facts, dict[Tensor, list[Node]]()
    for read in loop.body.with_op("TensorListGetItem"):
        slot = loop.slot_of(read.inputs[0]) if facts.is_plain(read) else None
        if slot is not None and loop.is_invariant(slot) and facts.shape(read.inputs[1]) == ():
            maker = loop.node.inputs[slot].node
            if maker.op == "TensorListFromTensor" and _only_wraps(maker, facts):
                reads.setdefault(maker.inputs[0], []).append(read)
    if not reads:
        return
    shapes = [_rows_shape(rows, own, facts) for rows, own in reads.items()]
    arguments = add_variables(loop, list(reads), rewriter, shapes)
    for argument, own in zip(arguments, reads.values(), strict=True):
        for read in own:
            rewriter.replace(read, Builder(read).gather(argument, read.inputs[1]))
    rewriter.changed("lists read as tensors", len(reads))


def _only_wraps(maker: Node, facts: Facts) -> bool:
    return facts.is_plain(maker) and not (maker.controls or facts.reads_reference(maker))


def _rows_shape(rows: Tensor, reads: list[Node], facts: Facts) -> Shape | None:
    """A read may know more of it than the tensor itself does."""
    element = facts.shape(Tensor(reads[0]))
    return merge_shapes(facts.shape(rows), None if element is None else (None, *element))


def keep_last_elements(before: Preheader, rewriter: Rewriter) -> None:
    for stack in before.stacks:
        readers = _readers_of_last(stack, before)
        if not readers or not (last := _last_element(stack, before, rewriter)):
            continue
        for reader in readers:
            build = Builder(reader)
            row = build.op("ExpandDims", last, build.integers(0, "axis"))
            rewriter.replace(reader, row if reader.op == "TensorListStack" else last)
        rewriter.changed("lists cut to their last elements")


def _readers_of_last(stack: Stack, before: Preheader) -> list[Node]:
    """All that the list is needed for, if that is its last element alone."""
    stackers, facts = before.stackers(stack) or [], before.facts
    if not stackers or not stack.place:
        return []
    users = [user for node in stackers for user, _ in node.uses]
    is_private = not any(node.control_users or node in node.scope.pinned for node in stackers)
    is_sliced = is_private and all(picked_index(user, facts) == (0, -1) for user in users)
    length = before.known_integer(before.start(stack.slot).node.inputs[1])
    if length == 1 and facts.constant(stack.place) == 0:
        return users if is_sliced else stackers
    return users if is_sliced and before.is_in_order(stack) and before.is_full(stack) else []


def _last_element(stack: Stack, before: Preheader, rewriter: Rewriter) -> Tensor | None:
    """With no iterations a list gives zeros if it knows their shape, and fails if not."""
    loop, element = before.loop, behind_identities(stack.element)
    stated = stated_shape(stack, before)
    is_whole = stated is not None and None not in stated
    if before.known_count or fails_when_empty(stack, before):
        twins = (s for s in range(len(loop.node.inputs)) if loop.next_value(s) == element)
        if (twin := next(twins, None)) is not None:
            return Tensor(loop.node, twin)
    shape = merge_shapes(stated, before.facts.shape(element))
    if shape is None or not (before.known_count or is_whole):
        return None
    slot = len(loop.node.inputs)
    add_variables(loop, [before.build.zeros(shape, element.base_dtype)], rewriter, [shape])
    set_next_value(loop, slot, stack.element, rewriter)
    return Tensor(loop.node, slot)


def stated_shape(stack: Stack, before: Preheader) -> Shape | None:
    """What the list's maker and readers say of its elements."""
    return merge_shapes(*(_as_shape(sizes) for sizes in _statements(stack, before)))


def fails_when_empty(stack: Stack, before: Preheader) -> bool:
    """Whether they all leave a size open, so that a list with no element cannot be stacked."""
    shape = stated_shape(stack, before)
    is_constant = all(sizes is not None for sizes in _statements(stack, before))
    return is_constant and (shape is None or None in shape)


def _statements(stack: Stack, before: Preheader) -> list[Array | None]:
    given = [before.start(stack.slot).node.inputs[0]]
    given += (reader.inputs[1] for reader in before.stackers(stack) or ())
    return list(map(before.facts.constant, given))


def _as_shape(sizes: Array | None) -> Shape | None:
    if sizes is None or sizes.ndim != 1:
        return None
    return tuple(None if size < 0 else size for size in sizes.tolist())
