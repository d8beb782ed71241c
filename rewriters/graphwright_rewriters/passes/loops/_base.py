"""What the loop passes share: which loops they may edit."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.analysis.frames import is_nested
from graphwright_rewriters.analysis.loops import Loop, impure_nodes, own_loops
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import IN_PLACE_OPS, WHILE_OPS
from graphwright_rewriters.graph.walk import ancestors
from graphwright_rewriters.rewriting import Facts, GraphPass, Rewriter, Skip
from graphwright_rewriters.rewriting.preheader import Preheader

RARE_ATTR = "_needs_no_unrolling"
"""Marks a loop that is left with only a few iterations, or with large ones."""


class LoopPass(GraphPass):
    skips = Skip.DIFFERENTIATED | Skip.COMPILED
    needs_ops = WHILE_OPS
    needs_guards = True


def editable_loops(rewriter: Rewriter, *, inner_first: bool = False) -> Iterator[Preheader]:
    """Each is analysed when its turn comes."""
    scopes, loops = set(rewriter.scopes), list(own_loops(rewriter.graph))
    for loop in reversed(loops) if inner_first else loops:
        if scopes.issuperset((loop.node.scope, loop.cond, loop.body)):
            if refusal := _refusal(loop, rewriter.facts):
                rewriter.declined(loop.node, refusal)
            else:
                yield Preheader(loop, rewriter)


def _refusal(loop: Loop, facts: Facts) -> str | None:
    node, graph = loop.node, facts.graph
    if node in graph.main.pinned or not facts.is_plain(node):
        return "callers name it, so its outputs have to keep their numbers"
    if is_compiled(node.proto):
        return "it is compiled by XLA or replicated"
    if is_nested(node):
        return "it is inside a Switch/Merge branch or loop"
    if facts.reads_reference(node) or graph.has_op(*IN_PLACE_OPS):
        return "a write in place may change its inputs"
    if loop.cond.opaque_outputs or loop.body.opaque_outputs or len(loop.cond.results.inputs) != 1:
        return "its functions read the outputs of an unknown op, or do not fit it"
    return None


def remove_dead_nodes(loop: Loop, rewriter: Rewriter) -> None:
    """The pure nodes of its functions that an edit has left unused."""
    for function in (loop.cond, loop.body):
        needed = ancestors([*function.pinned, *impure_nodes(function)])
        rewriter.remove(node for node in function if node not in needed)


def used_outputs(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.outputs if tensor.uses]
