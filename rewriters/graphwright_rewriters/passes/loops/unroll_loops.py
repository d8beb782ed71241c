from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.traits import FLOW_OPS
from graphwright_rewriters.passes.loops._base import (
    RARE_ATTR,
    LoopPass,
    editable_loops,
    remove_dead_nodes,
    used_outputs,
)
from graphwright_rewriters.passes.loops._light import is_light
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter, option
from graphwright_rewriters.rewriting.functions import copy_function, copy_nodes
from graphwright_rewriters.rewriting.loops import (
    add_variables,
    move_weights_out,
    replace_loop,
    set_next_value,
)
from graphwright_rewriters.rewriting.preheader import Preheader

_MAX_NEW_NODES, _MAX_FACTOR = 160, 8
# A node in a loop takes about as long to load as this many of an export's own.
_COST_OF_NODE = 3


@dataclass(frozen=True)
class UnrollLoops(LoopPass):
    """Unroll loops, so that less time goes into running them.

    A short loop with a constant trip count becomes its iterations. A recurrence of small ops runs
    up to 8 steps in each iteration, and a copy of the loop runs any that are left. No value
    changes, and a loop grows by at most 160 nodes. The pass leaves loops with effects or calls.
    """

    name = "unroll_loops"

    keep_start: bool = option(
        False,
        "Add only a third as many nodes as earlier passes have removed, so that the model starts "
        "no later than the original. `serving` sets this.",
    )

    def apply(self, rewriter: Rewriter) -> None:
        graph, loops = rewriter.graph, editable_loops(rewriter, inner_first=True)
        plain = [
            each.loop
            for each in loops
            if each.is_counted and not each.effects and _can_copy(each.loop)
        ]
        spare = (graph.loaded_nodes - graph.node_count) // _COST_OF_NODE // (len(plain) or 1)
        room = min(max(spare, 0), _MAX_NEW_NODES) if self.keep_start else _MAX_NEW_NODES
        for loop in plain:
            before = Preheader(loop, rewriter)
            count, copies = before.known_count, room // max(len(_work(loop)), 1)
            most = min(1 + copies, _MAX_FACTOR)
            if count is not None and count <= most:
                _unroll_whole(loop, count, rewriter)
                rewriter.changed("loops unrolled")
                continue
            even = (n for n in range(most, most // 2, -1) if count and not count % n)
            # Without such a divisor, one of the copies goes to the steps that are left.
            factor = next(even, min(copies, _MAX_FACTOR))
            if factor > 1 and _gains(loop, rewriter.facts):
                _unroll_by(factor, before, rewriter)
                rewriter.changed("loops partly unrolled")


def _can_copy(loop: Loop) -> bool:
    """A kernel that keeps a copy of its weights would then keep several."""
    return not loop.body.has_op(*FLOW_OPS) and not any(
        node.called_functions() or node.attr("is_filter_const") for node in loop.body
    )


def _gains(loop: Loop, facts: Facts) -> bool:
    return RARE_ATTR not in loop.node.proto.attr and is_light(loop, facts)


def _work(loop: Loop) -> list[Node]:
    """Constants are shared by the copies."""
    nodes = (n for n in loop.body if n.op not in ("_Arg", "_Retval"))
    return [node for node in nodes if node.op != "Const" or node.controls]


def _steps(
    loop: Loop, scope: Scope, values: Sequence[Tensor], count: int, rewriter: Rewriter
) -> list[Tensor]:
    """What the variables are after so many more iterations, which are copied to this scope."""
    body, work = loop.body, _work(loop)
    constants = [node for node in body.with_op("Const") if not node.controls]
    shared = copy_nodes(constants if count and scope is not body else (), scope, {}, rewriter)
    given = {t: t if scope is body else shared(t) for t in map(Tensor, constants if count else ())}
    for _ in range(count):
        given |= dict(zip(map(Tensor, body.arguments), values, strict=True))
        values = list(map(copy_nodes(work, scope, given, rewriter), body.results.inputs))
    return list(values)


def _unroll_whole(loop: Loop, count: int, rewriter: Rewriter) -> None:
    values = _steps(loop, loop.node.scope, loop.node.inputs, count, rewriter)
    replace_loop(
        loop, {output: values[output.port] for output in used_outputs(loop.node)}, rewriter
    )


def _unroll_by(factor: int, before: Preheader, rewriter: Rewriter) -> None:
    loop, build = before.loop, before.build
    assert before.bounds
    node, bound = loop.node, before.bounds[0]
    steps = build.integers(factor, "steps")
    done = build.op("Mul", build.op("FloorDiv", before.count, steps), steps, role="unrolled")
    stop = build.op("AddV2" if bound.step > 0 else "Sub", before.start(bound.counter), done)
    stop_tensor = rewriter.tensor(node.scope, stop)
    if before.known_count is None or before.known_count % factor:
        move_weights_out(loop, rewriter)
        _add_remainder(loop, rewriter)
    values = _steps(loop, loop.body, loop.body.results.inputs, factor - 1, rewriter)
    for slot, value in enumerate(values):
        set_next_value(loop, slot, value, rewriter)
    add_variables(loop, [stop_tensor], rewriter, [()])
    counter, limit = (Tensor(loop.cond.arguments[slot]) for slot in (bound.counter, -1))
    goes_on = Builder(limit.node).op("NotEqual", counter, limit)
    rewriter.set_inputs(loop.cond.results, [rewriter.tensor(loop.cond, goes_on)])
    remove_dead_nodes(loop, rewriter)


def _add_remainder(loop: Loop, rewriter: Rewriter) -> None:
    """A copy of the loop, which goes on from where that ends."""
    node, uses = loop.node, [output.uses for output in loop.node.outputs]
    rest = rewriter.copy(node, f"{node.name}/remainder")
    for key, function in (("cond", loop.cond), ("body", loop.body)):
        rest.edit_attrs()[key].func.name = copy_function(function, rewriter).name
    rest.edit_attrs()[RARE_ATTR].b = True
    rewriter.set_inputs(rest, node.outputs)
    for port, own in enumerate(uses):
        if own:
            rewriter.reroute(own, Tensor(rest, port))
