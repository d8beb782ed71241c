"""Edits of a `While`: its variables, the shapes that it declares, and its removal."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from graphwright_rewriters.analysis.loops import Loop, impure_nodes
from graphwright_rewriters.analysis.shapes.feeds import loosened
from graphwright_rewriters.graph import Node, Tensor, Use, edits
from graphwright_rewriters.graph.tensors import Shape, merge_shapes, shape_to_proto
from graphwright_rewriters.graph.walk import ancestors, reach
from graphwright_rewriters.rewriting.builder import Builder, Value
from graphwright_rewriters.rewriting.control_deps import inherited_controls
from graphwright_rewriters.rewriting.facts import Facts
from graphwright_rewriters.rewriting.functions import (
    SMALL_BYTES,
    Shapes,
    declare_arguments,
    free_constants,
)
from graphwright_rewriters.rewriting.rewriter import Rewriter

# They go by slots.
_STALE_ATTRS = ("_output_shapes", "_num_original_outputs", "_read_only_resource_inputs")


def awaited_by(loop: Loop, facts: Facts, kept: Collection[Tensor] = ()) -> list[Node]:
    """What it waits for, by itself or through an input that is not `kept`.

    `tf.control_dependencies` around a loop leaves its edges on the loop's constants alone.
    """
    return [*loop.node.controls, *inherited_controls([loop.node], kept, facts, may_die=True)]


def add_variables(
    loop: Loop, starts: Sequence[Value], rewriter: Rewriter, shapes: Shapes | None = None
) -> list[Tensor]:
    """Gives their arguments in the body. Each is invariant until it is given a next value."""
    declared, first = declared_shapes(loop, rewriter.facts), len(loop.node.inputs)
    tensors = [rewriter.tensor(loop.node.scope, value) for value in starts]
    shapes = shapes or list(map(rewriter.facts.shape, tensors))
    for tensor in tensors:
        edits.add_argument(loop.cond, tensor.base_dtype)
        edits.add_result(loop.body, Tensor(edits.add_argument(loop.body, tensor.base_dtype)))
    for function in (loop.cond, loop.body):
        declare_arguments(function, shapes, first)
    edits.set_inputs(loop.node, [*loop.node.inputs, *tensors])
    _declare(loop, [*declared, *shapes])
    return list(map(Tensor, loop.body.arguments[first:]))


def set_next_value(loop: Loop, slot: int, value: Value, rewriter: Rewriter) -> None:
    edits.set_input(Use(loop.body.results, slot), rewriter.tensor(loop.body, value))


def remove_dead_variables(loop: Loop, rewriter: Rewriter) -> int:
    """Those that no output, effect or condition needs. Gives their number."""
    body, results = loop.body, loop.body.results.inputs
    slots = {argument: slot for slot, argument in enumerate(body.arguments)}
    effects = impure_nodes(body)
    live = {use.tensor.port for use in loop.node.uses}
    live |= {slot for slot, argument in enumerate(loop.cond.arguments) if argument.successors()}

    def needs(node: Node) -> list[Node]:
        return [results[slots[node]].node] if node in slots else node.predecessors()

    def needed() -> dict[Node, None]:
        return reach([*(body.arguments[s] for s in live), *body.control_outputs, *effects], needs)

    # An effect runs for the sake of some result, which has to stay.
    ends = [results[slots[node]].node for node in needed() if node in slots]
    awaited = ancestors([*ends, *body.control_outputs])
    later = reach((node for node in effects if node not in awaited), Node.successors)
    live |= {slot for slot, result in enumerate(results) if result.node in later}
    staying = needed()
    kept = [slot for argument, slot in slots.items() if argument in staying]
    if not kept or len(kept) == len(slots):
        return 0
    _keep_variables(loop, kept, rewriter)
    rewriter.remove(node for node in body if node not in staying and node is not body.results)
    return len(slots) - len(kept)


def _keep_variables(loop: Loop, slots: Sequence[int], rewriter: Rewriter) -> None:
    """Remove the others. The caller removes the nodes that read them."""
    node, declared = loop.node, declared_shapes(loop, rewriter.facts)
    places = {slot: place for place, slot in enumerate(slots)}
    starts = [node.inputs[slot] for slot in slots]
    for source in awaited_by(loop, rewriter.facts, set(starts)):
        edits.add_control(node, source)
    for use in list(node.uses):
        edits.set_input(use, Tensor(node, places[use.tensor.port]))
    edits.keep_results(loop.body, slots)
    for function in (loop.cond, loop.body):
        edits.keep_arguments(function, slots)
    edits.set_inputs(node, starts)
    _declare(loop, [declared[slot] for slot in slots])


def move_out(loop: Loop, values: Mapping[Tensor, Value], rewriter: Rewriter) -> None:
    """Have the body read each of these tensors from a new variable, which starts at its value."""
    if values:
        arguments = add_variables(loop, list(values.values()), rewriter)
        for tensor, argument in zip(values, arguments, strict=True):
            edits.replace_all_uses(tensor, argument)


def move_weights_out(loop: Loop, rewriter: Rewriter) -> int:
    """The large constants of its body. Gives their number."""
    free = free_constants(loop.body, SMALL_BYTES, rewriter.facts)
    move_out(loop, {Tensor(n): Builder.like(n).named(n.name) for n in free}, rewriter)
    rewriter.remove(free)
    return len(free)


def replace_loop(loop: Loop, values: Mapping[Tensor, Value], rewriter: Rewriter) -> None:
    """Remove a loop that has no effects. Each of its outputs, or else each reader, has a value.

    The node stays, to hand those on, and to wait for what it waited for.
    """
    node, controls = loop.node, awaited_by(loop, rewriter.facts)
    tensors = [rewriter.tensor(node.scope, value) for value in values.values()]
    uses = [tensor.uses for tensor in values]
    readers = [tensor.node for tensor in values if tensor.node is not node]
    for reader in readers:
        edits.set_inputs(reader, [])
    forward = Builder(node).forward(tensors, [tensor.base_dtype for tensor in tensors])
    node.edit_attrs().pop("_output_shapes", None)
    rewriter.reset(node, forward.after(controls))
    for port, (tensor, own) in enumerate(zip(values, uses, strict=True)):
        if tensor.node is node:
            for use in own:
                edits.set_input(use, Tensor(node, port))
        else:
            waits = list(tensor.node.controls)
            rewriter.reset(
                tensor.node, Builder(node).op("Identity", Tensor(node, port)).after(waits)
            )


def narrow(loop: Loop, facts: Facts) -> bool:
    """Declare the shapes that its variables really have. Says whether those are new.

    A loop that was traced with an open batch still declares one after `pin_inputs`. This assumes
    the shapes that the loop starts with, and opens each size that the body may change.
    """
    declared = declared_shapes(loop, facts)
    shapes = _within(declared, list(map(facts.shape, loop.node.inputs)))
    given = ([facts.shape(Tensor(n)) for n in f.arguments] for f in (loop.cond, loop.body))
    if all(own == shapes == declared for own in given):
        return False
    while True:
        declare_arguments(loop.body, shapes)
        results = _within(declared, list(map(facts.shape, loop.body.results.inputs)))
        if (wider := list(map(loosened, shapes, results))) == shapes:
            break
        shapes = wider
    declare_arguments(loop.cond, shapes)
    _declare(loop, shapes)
    return shapes != declared


def declared_shapes(loop: Loop, facts: Facts) -> list[Shape | None]:
    return list(map(facts.shape, loop.node.outputs))


def _declare(loop: Loop, shapes: Shapes) -> None:
    attrs = loop.node.edit_attrs()
    loop.node.proto.ClearField("experimental_type")
    for name in _STALE_ATTRS:
        attrs.pop(name, None)
    attrs["T"].list.type[:] = [argument.attr("T") for argument in loop.body.arguments]
    attrs["output_shapes"].list.Clear()
    attrs["output_shapes"].list.shape.extend(map(shape_to_proto, shapes))


def _within(declared: Shapes, found: Shapes) -> list[Shape | None]:
    merged = map(merge_shapes, declared, found)
    return [old if new is None else new for old, new in zip(declared, merged, strict=True)]
