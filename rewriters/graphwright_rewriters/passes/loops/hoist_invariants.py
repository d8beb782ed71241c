from __future__ import annotations

import math

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT
from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.analysis.shapes.sizes import MAX_SIZES
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.traits import ALIASING_OPS, MEASURING_OPS
from graphwright_rewriters.graph.walk import data_sources
from graphwright_rewriters.passes.loops._base import LoopPass, editable_loops, remove_dead_nodes
from graphwright_rewriters.rewriting import Facts, Rewriter
from graphwright_rewriters.rewriting.loops import (
    move_out,
    move_weights_out,
    remove_dead_variables,
)
from graphwright_rewriters.rewriting.preheader import Preheader

# They cost less than it does to hand a variable from one iteration to the next.
_FREE_OPS = ALIASING_OPS | MEASURING_OPS | {"_Arg", "Const", "ReadVariableOp"}


class HoistInvariants(LoopPass):
    """Loop-invariant code motion: compute before a loop what is the same in every iteration.

    That may be a cast or transposed weight, a mask, a table of positions, or the keys and values of
    cross-attention. A variable is read before the loop if nothing in the loop writes any. Large
    constants move out too, so that `store_weights` can store them.

    Unless the loop is sure to run, the work goes behind its condition. So a loop that runs no times
    neither fails for it nor pays for it. The pass leaves random ops, checks and whatever waits for
    them.
    """

    name = "hoist_invariants"

    def apply(self, rewriter: Rewriter) -> None:
        for before in editable_loops(rewriter, inner_first=True):
            loop, facts = before.loop, rewriter.facts
            tensors = _worth_hoisting(before)
            if tensors and not (before.known_count or before.can_guard):
                rewriter.declined(loop.node, "its condition has effects, or is no scalar")
            elif tensors:
                shapes = list(map(facts.shape, tensors))
                unused = [before.build.zeros(facts.shape(t) or (), t.base_dtype) for t in tensors]
                values = before.if_it_runs(list(map(before.first_value, tensors)), unused, shapes)
                move_out(loop, dict(zip(tensors, values, strict=True)), rewriter)
                before.await_reads()
                remove_dead_nodes(loop, rewriter)
                rewriter.changed("values hoisted", len(tensors))
            rewriter.changed("constants hoisted", move_weights_out(loop, rewriter))
            rewriter.changed("variables removed", remove_dead_variables(loop, rewriter))


def _worth_hoisting(before: Preheader) -> list[Tensor]:
    """The last results of each computation that takes some work."""
    facts, movable, costly = before.facts, set[Node](), dict[Node, None]()
    for node in before.invariants:
        sources = data_sources(node)
        if node.scope is before.loop.body and _can_move(node) and movable.issuperset(sources):
            movable.add(node)
            if _takes_work(node, facts) or any(source in costly for source in sources):
                costly[node] = None
    ends = (t for node in costly for t in node.outputs)
    return [tensor for tensor in ends if any(user not in costly for user, _ in tensor.uses)]


def _can_move(node: Node) -> bool:
    """A list that was made once would be copied by each iteration's first write."""
    dtypes = () if node.op == "_Arg" else node.output_dtypes or ()
    return not (is_compiled(node.proto) or {DT_RESOURCE, DT_VARIANT}.intersection(dtypes))


def _takes_work(node: Node, facts: Facts) -> bool:
    """Arithmetic on sizes stays, or shape inference could no longer follow it."""
    if node.op in _FREE_OPS:
        return False
    is_integer = all(as_dtype(tensor.dtype).is_integer for tensor in node.outputs)
    shapes = (facts.shape(tensor) for tensor in node.outputs)
    return not (is_integer and all((element_count(s) or math.inf) <= MAX_SIZES for s in shapes))
