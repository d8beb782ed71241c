from __future__ import annotations

from graphwright_rewriters.analysis.iterations import Stack
from graphwright_rewriters.analysis.loops import impure_nodes
from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Scope, Tensor, Use
from graphwright_rewriters.graph.traits import PRODUCT_OPS
from graphwright_rewriters.graph.walk import reach, topological_order
from graphwright_rewriters.passes.loops._base import LoopPass, editable_loops, remove_dead_nodes
from graphwright_rewriters.passes.loops._batching import LAYER_OPS, Batcher
from graphwright_rewriters.passes.loops._light import is_light
from graphwright_rewriters.passes.loops._lists import fails_when_empty
from graphwright_rewriters.passes.loops._regroup import regroup_sums
from graphwright_rewriters.passes.serving._widening import is_dense, sharing_inputs, widen
from graphwright_rewriters.rewriting import Builder, Rewriter
from graphwright_rewriters.rewriting.loops import add_variables, awaited_by, set_next_value
from graphwright_rewriters.rewriting.preheader import Preheader

_COSTLY_OPS = LAYER_OPS | PRODUCT_OPS


class BatchAcrossTime(LoopPass):
    """Do the work that no earlier iteration bears on for all iterations at once.

    - The product of a scanned input with a constant becomes one product before the loop, with its
      bias. A product of the input and the state side by side is split for that.
    - A product whose result is only stacked becomes one product after the loop.
    - A `map_fn` whose work has a batched form becomes that form. That covers arithmetic, products,
      convolutions, pooling, resizing, reductions, lookups, reshapes and slices.
    - In a small recurrence, the products that are left become one where they read one state.

    The trip count has to be known when the loop starts, so a loop that may end early is left. The
    values of all iterations are then in memory together. So each has to be at most 8 times the size
    of what is scanned, or 4,096 elements for each row of the batch. Results change by rounding.
    Follow the pass with `simplify_loops` and `prune`.
    """

    name = "batch_across_time"

    def apply(self, rewriter: Rewriter) -> None:
        for before in editable_loops(rewriter, inner_first=True):
            if not before.is_counted:
                if before.loop.body.has_op(*_COSTLY_OPS):
                    rewriter.declined(before.loop.node, "its trip count is not known as it starts")
                continue
            loop = before.loop
            if regroup_sums(loop, Batcher(before).rows, rewriter):
                before = Preheader(loop, rewriter)
            batcher = Batcher(before)
            stacks = [s for s in before.stacks if before.is_in_order(s) and before.stackers(s)]
            mapped = [stack for stack in stacks if stack.element in batcher.rows]
            for stack in mapped:
                _replace_list(stack, batcher, before, rewriter)
            ignored = {stack.write for stack in mapped}
            _move_before(_costly_results(before, batcher, ignored), batcher, before, rewriter)
            for stack in stacks:
                if stack not in mapped and before.is_full(stack):
                    _move_after(stack, before, rewriter)
            before.await_reads()
            remove_dead_nodes(loop, rewriter)
            if is_light(loop, rewriter.facts):
                _join_gates(loop.body, rewriter)


def _join_gates(body: Scope, rewriter: Rewriter) -> None:
    """`batch_towers` would give them a batched product, with which no loop is pinned."""
    products = (node for node in body.with_op("MatMul") if is_dense(node, rewriter.facts))
    for sharers in sharing_inputs(products):
        rewriter.changed("products joined", widen(sharers, rewriter))


def _replace_list(stack: Stack, batcher: Batcher, before: Preheader, rewriter: Rewriter) -> None:
    whole_list = before.stacked(stack, batcher.rows[stack.element].value)
    rows = rewriter.tensor(before.loop.node.scope, whole_list)
    for reader in before.stackers(stack) or ():
        waits = [
            *reader.controls,
            *awaited_by(before.loop, before.facts),
            *[before.loop.node] * bool(before.effects),
        ]
        rewriter.reset(reader, Builder(reader).op("Identity", rows).after(waits))
    rewriter.changed("maps vectorized")


def _costly_results(before: Preheader, batcher: Batcher, ignored: set[Node]) -> list[Tensor]:
    """Those that the rest of the body needs. A split stays, or each part would be scanned."""
    body, moved, costly = before.loop.body, set[Node](), dict[Node, None]()
    for node in topological_order(body):
        sources = [t.node for t in node.inputs if t in batcher.rows]
        is_scan = any(tensor in before.scans for tensor in node.outputs) or node.op == "_Arg"
        is_single = node.outputs == [Tensor(node)] and moved.issuperset(sources)
        if any(t in batcher.rows for t in node.outputs) and (is_scan or is_single):
            moved.add(node)
            if node.op in _COSTLY_OPS or any(source in costly for source in sources):
                costly[node] = None
    wanted = [t.node for t in body.results.inputs if t.node not in ignored]
    needed = reach(
        [*wanted, *impure_nodes(body), *body.control_outputs],
        lambda node: () if node in costly else node.predecessors(),
    )
    return [Tensor(node) for node in costly if node in needed]


def _move_before(
    tensors: list[Tensor], batcher: Batcher, before: Preheader, rewriter: Rewriter
) -> None:
    if not tensors:
        return
    loop, facts = before.loop, rewriter.facts
    shapes = [(before.known_count, *(facts.shape(tensor) or ())) for tensor in tensors]
    step = _iteration_number(before, rewriter)
    sequences = add_variables(loop, [batcher.rows[t].value for t in tensors], rewriter, shapes)
    for tensor, sequence in zip(tensors, sequences, strict=True):
        rewriter.reset(tensor.node, Builder(tensor.node).gather(sequence, step))
    rewriter.changed("products moved before loops", len(tensors))


def _iteration_number(before: Preheader, rewriter: Rewriter) -> Tensor:
    loop = before.loop
    counters = filter(before.counts_from_zero, map(Tensor, loop.body.arguments))
    if counter := next((t for t in counters if rewriter.facts.shape(t) == ()), None):
        return counter
    [counter] = add_variables(loop, [before.build.integers(0, "first")], rewriter)
    build = Builder(counter.node)
    following = build.op("AddV2", counter, build.integers(1, "one"))
    set_next_value(loop, len(loop.node.inputs) - 1, following, rewriter)
    return counter


def _move_after(stack: Stack, before: Preheader, rewriter: Rewriter) -> None:
    """The list takes the input of the layers that lead to it, and they follow the loop."""
    facts, source = rewriter.facts, _input_of_last_layers(stack.element, before)
    if not source or (shape := facts.shape(source)) is None or source.dtype != stack.element.dtype:
        return
    maker, readers = before.start(stack.slot).node, before.stackers(stack) or []
    is_known = before.known_count or whole(shape) is not None or fails_when_empty(stack, before)
    if not is_known or not maker.has_single_use:
        return
    sizes = before.build.integers([-1 if size is None else size for size in shape], "element_shape")
    stacked = before.build.op(
        "TensorListStack", Tensor(before.loop.node, stack.slot), sizes, element_dtype=source.dtype
    )
    if not (found := Batcher(before, {source: stacked}).rows.get(stack.element)):
        return
    rows = rewriter.tensor(maker.scope, found.value)
    rewriter.reroute([Use(maker, 0)], sizes)
    rewriter.reroute([Use(stack.write, len(stack.write.inputs) - 1)], source)
    for reader in readers:
        rewriter.reset(reader, Builder(reader).op("Identity", rows).after(list(reader.controls)))
    rewriter.changed("products moved after loops")


def _input_of_last_layers(element: Tensor, before: Preheader) -> Tensor | None:
    """That of the first product in a row of ops whose results nothing but the list needs."""
    source, tensor = None, element
    while tensor.node.has_single_use and tensor.node.is_pure:
        node = tensor.node
        varying = [t for t in node.inputs if t.node not in before.invariants]
        others = (before.facts.shape(t) for t in node.inputs if t not in varying)
        # Anything wider could give elements of several shapes the same one.
        if len(varying) != 1 or not (node.op in LAYER_OPS or all(len(s or ()) < 2 for s in others)):
            break
        tensor = varying[0]
        source = tensor if node.op in LAYER_OPS else source
    return source
