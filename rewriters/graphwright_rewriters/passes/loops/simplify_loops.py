from __future__ import annotations

from collections.abc import Hashable

from tensorflow.core.framework.types_pb2 import DT_VARIANT

from graphwright_rewriters.analysis.loops import Loop, impure_nodes, loop_of
from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.traits import WHILE_OPS
from graphwright_rewriters.graph.walk import behind_identities, reach
from graphwright_rewriters.passes.loops import _lists
from graphwright_rewriters.passes.loops._base import LoopPass, editable_loops, used_outputs
from graphwright_rewriters.rewriting import Builder, Rewriter
from graphwright_rewriters.rewriting.functions import SMALL_BYTES, copy_function
from graphwright_rewriters.rewriting.loops import (
    awaited_by,
    narrow,
    remove_dead_variables,
    replace_loop,
)
from graphwright_rewriters.rewriting.preheader import Preheader

_MAX_COPIED_NODES = 256


class SimplifyLoops(LoopPass):
    """Remove a loop's bookkeeping, and let other passes see its constants and shapes.

    - Variables that nothing reads go, and so does a loop that is left with none.
    - Counters that count alike become one.
    - A list of which only the last element is read becomes a plain variable.
    - A list that only holds the rows of a tensor becomes that tensor.
    - A constant that the loop alone needs moves into its body, where scales can be folded into it.
      `hoist_invariants` moves it out again.
    - The shapes that the loop declares are narrowed to what its inputs give.

    A recurrent layer that fails on a sequence of no steps may then give its initial state. The pass
    works on `While`, so run `upgrade_loops` first for the loops of TensorFlow 1, and `prune` after.
    """

    name = "simplify_loops"

    def apply(self, rewriter: Rewriter) -> None:
        _unshare_functions(rewriter)
        for before in editable_loops(rewriter):
            loop = before.loop
            _drop_needless_ends(loop, rewriter)
            _sink_constants(loop, rewriter)
            _lists.read_from_tensors(loop, rewriter)
            rewriter.changed("loops given narrower shapes", narrow(loop, rewriter.facts))
            _merge_variables(before, rewriter)
            before = Preheader(loop, rewriter)
            _lists.keep_last_elements(before, rewriter)
            if not before.effects:
                _forward_outputs(before, rewriter)
            if before.effects or loop.node.uses:
                rewriter.changed("variables removed", remove_dead_variables(loop, rewriter))
            else:
                replace_loop(loop, {}, rewriter)
                rewriter.changed("loops removed")


def _unshare_functions(rewriter: Rewriter) -> None:
    """A layer that is called twice has two loops with one body. A small, pure one is copied."""
    graph = rewriter.graph
    sites, used = call_sites(graph), graph.reachable_functions(graph.main, graph.pinned_functions)
    for loop in filter(None, map(loop_of, rewriter.nodes(*WHILE_OPS))):
        for key, function in (("cond", loop.cond), ("body", loop.body)):
            others = (n for n, _ in sites[function] if n is not loop.node)
            if (
                loop.node.scope is graph.main
                and any(n.scope is graph.main or n.scope.name in used for n in others)
                and len(function) <= _MAX_COPIED_NODES
                and not impure_nodes(function)
                and all(_is_small(Tensor(node), rewriter) for node in function.with_op("Const"))
            ):
                sites[function] = [site for site in sites[function] if site[0] is not loop.node]
                loop.node.edit_attrs()[key].func.name = copy_function(function, rewriter).name
                rewriter.changed("shared functions copied")


def _is_small(constant: Tensor, rewriter: Rewriter) -> bool:
    facts = rewriter.facts
    return bool(facts.constant_path(constant)) and facts.stored_bytes(constant) <= SMALL_BYTES


def _drop_needless_ends(loop: Loop, rewriter: Rewriter) -> None:
    """A function still waits for the read of a variable that has been frozen."""
    for function in (loop.cond, loop.body):
        ends = dict.fromkeys(function.control_outputs)
        needless = [node for node in ends if not rewriter.facts.is_ordered(node)]
        rewriter.drop_control_outputs(function, needless)
        rewriter.changed("control outputs removed", len(needless))


def _sink_constants(loop: Loop, rewriter: Rewriter) -> None:
    facts = rewriter.facts
    for slot, start in enumerate(loop.node.inputs):
        path = facts.constant_path(start) if loop.is_invariant(slot) else []
        if not path or any(node.controls for node in path) or start.dtype == DT_VARIANT:
            continue
        is_own = facts.is_sole_reader(start) and not loop.cond.arguments[slot].uses
        for function in (loop.cond, loop.body) if is_own or _is_small(start, rewriter) else ():
            argument = function.arguments[slot]
            if uses := _reads_of(argument, loop, slot):
                rewriter.reroute(uses, Builder.like(path[-1]).named(path[-1].name))
                rewriter.changed("constants moved into loops")


def _reads_of(argument: Node, loop: Loop, slot: int) -> list[Use]:
    """Those besides the one that hands it on to the next iteration, directly or by identities."""
    handing = reach(
        [loop.body.results.inputs[slot].node],
        lambda node: [node.inputs[0].node] if node.op == "Identity" else [],
    )
    sources = handing if argument in handing else [argument]
    uses = (use for node in sources for use in node.uses)
    return [u for u in uses if u.node not in handing and u != (loop.body.results, slot)]


def _merge_variables(before: Preheader, rewriter: Rewriter) -> None:
    """Those that start alike and change alike."""
    loop, first = before.loop, dict[Hashable, int]()
    for slot, start in enumerate(loop.node.inputs):
        step = 0 if loop.is_invariant(slot) else loop.step_of(slot)
        known = before.known_integer(start)
        origin = behind_identities(start) if known is None else (start.dtype, known)
        twin = first.setdefault((origin, loop.next_value(slot) if step is None else step), slot)
        if twin == slot:
            continue
        output = Tensor(loop.node, slot)
        reads = [(output.uses, Tensor(loop.node, twin))]
        for function in (loop.cond, loop.body):
            argument = function.arguments[slot]
            uses = list(argument.uses) if step else _reads_of(argument, loop, slot)
            reads.append((uses, Tensor(function.arguments[twin])))
        for uses, tensor in reads:
            if uses:
                rewriter.reroute(uses, tensor)
        rewriter.changed("variables merged", any(uses for uses, _ in reads))


def _forward_outputs(before: Preheader, rewriter: Rewriter) -> None:
    """What is known without the loop is no reason to keep it."""
    loop = before.loop
    for output in used_outputs(loop.node):
        is_counter = before.counter_of(Tensor(loop.body.arguments[output.port])) is not None
        if loop.is_invariant(output.port) or (is_counter and before.is_counted):
            value = Builder(loop.node).op("Identity", before.last_value(output.port))
            after = rewriter.tensor(loop.node.scope, value.after(awaited_by(loop, before.facts)))
            rewriter.replace_all_uses(output, after)
            rewriter.changed("outputs computed without their loops")
