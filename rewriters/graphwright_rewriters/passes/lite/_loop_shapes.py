"""Narrowing the shapes that a loop declares to those that its variables really have."""

from __future__ import annotations

from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.analysis.shapes.feeds import loosened
from graphwright_rewriters.graph.tensors import Shape, merge_shapes, shape_to_proto
from graphwright_rewriters.passes.lite._functions import Shapes, declare_arguments
from graphwright_rewriters.rewriting import Facts


def narrow(loop: Loop, facts: Facts) -> None:
    """A loop that was traced with an open batch still declares one after `pin_inputs`.

    It assumes the shapes that the loop starts with, and opens each size that the body may change.
    """
    declared = declared_shapes(loop, facts)
    shapes = _within(declared, list(map(facts.shape, loop.node.inputs)))
    while True:
        declare_arguments(loop.body, shapes)
        results = _within(declared, list(map(facts.shape, loop.body.results.inputs)))
        if (wider := list(map(loosened, shapes, results))) == shapes:
            break
        shapes = wider
    declare_arguments(loop.cond, shapes)
    attrs = loop.node.edit_attrs()
    attrs.pop("_output_shapes", None)
    attrs["output_shapes"].list.Clear()
    attrs["output_shapes"].list.shape.extend(map(shape_to_proto, shapes))


def declared_shapes(loop: Loop, facts: Facts) -> list[Shape | None]:
    return list(map(facts.shape, loop.node.outputs))


def _within(declared: Shapes, found: Shapes) -> list[Shape | None]:
    merged = map(merge_shapes, declared, found)
    return [old if new is None else new for old, new in zip(declared, merged, strict=True)]
