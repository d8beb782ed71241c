from __future__ import annotations

import functools
from collections.abc import Callable

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.graph import Function, Graph, Node, Scope
from graphwright_rewriters.graph.calls import callees_first, calls_of
from graphwright_rewriters.graph.marks import drop_private_attrs, is_compiled
from graphwright_rewriters.graph.traits import CASE_OPS, IF_OPS, Effect, effect_of
from graphwright_rewriters.passes.inference._call_paths import CallPaths
from graphwright_rewriters.passes.inference._selectors import ConditionValues
from graphwright_rewriters.passes.inference._switches import resolve_switches, taken_ports
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter


class ResolveBranches(GraphPass):
    """Keep only the branch that a constant condition takes.

    After `pin_inputs` has fixed a flag, this removes dropout and other training branches. A
    `Switch` and its `Merge` become identities, and the nodes of the other branch are removed. An
    `If` or a `Case` becomes a call of the chosen function, for `inline_functions`.

    The condition may come through identities, logical ops and earlier branches, or be an argument
    that is the same constant in every call of a function that no saved object offers. Any other
    that is computed needs `fold_constants` first. One that can be fed is not constant, and the
    report then gives the `pin_inputs` that fixes it. The `Switch` of a loop is never touched.

    A `Switch` stays if an input or an output is in the branch that is not taken, or if a write
    outside that branch runs only because the branch reads its result. An `If` or a `Case` stays if
    its branch draws from a seed in a function that is called more than once.
    """

    name = "resolve_branches"
    needs_guards = True

    def applies_to(self, graph: Graph) -> bool:
        return any(map(_has_branches, graph.scopes()))

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        selectors = ConditionValues(graph)
        effects = functools.cache(functools.partial(EffectAnalysis, graph))
        paths = functools.cache(functools.partial(CallPaths, graph))
        for scope in (graph.main, *reversed(callees_first(graph))):
            if isinstance(scope, Function):
                if scope.is_template:
                    continue
                selectors.enter(scope)
            if taken := _taken_ports(scope, selectors, rewriter):
                resolve_switches(
                    scope, taken, functools.partial(_changes_state, effects()), rewriter
                )
            for node in scope.with_op(*IF_OPS, *CASE_OPS):
                _resolve_functional(node, selectors, paths, rewriter)


def _has_branches(scope: Scope) -> bool:
    switches = scope.with_op("Switch", "RefSwitch")
    conditions = (source for node in switches for source, _ in node.inputs[1:])
    return scope.has_op(*IF_OPS, *CASE_OPS) or any(node.op != "LoopCond" for node in conditions)


def _changes_state(effects: EffectAnalysis, node: Node) -> bool:
    found = effects.of(node)
    # What a draw, a check or a call of them writes is itself, which no later run can see.
    return found.unknown or effect_of(node.op) == Effect.WRITER or bool(found.writes - {node})


def _taken_ports(scope: Scope, selectors: ConditionValues, rewriter: Rewriter) -> dict[Node, int]:
    if not _has_branches(scope):
        return {}
    taken = taken_ports(scope, selectors)
    for node in [node for node in taken if node in scope.pinned]:
        rewriter.declined(node, "it is an input or an output, so both its ports must stay")
        del taken[node]
    return taken


def _resolve_functional(
    node: Node, selectors: ConditionValues, paths: Callable[[], CallPaths], rewriter: Rewriter
) -> None:
    call = calls_of(node)
    value = selectors.value(node.inputs[0]) if node.is_well_formed else None
    if call is None or value is None or (node.op in CASE_OPS and value.dtype.kind != "i"):
        return
    if node.op in IF_OPS:
        branch = node.attr("then_branch" if value else "else_branch")
    else:
        branches = node.attr("branches")
        branch = branches[int(value) if 0 <= value < len(branches) else -1]
    function = node.scope.graph.functions[branch.name]
    if paths().shares_stream(function):
        rewriter.declined(
            node, "its branch draws from a seed, and as a call would draw other numbers"
        )
        return
    op = "PartitionedCall" if node.op.startswith("Stateless") else "StatefulPartitionedCall"
    types = {name: node.attr(name) for name in ("Tin", "Tout")}
    called = Builder(node).op(op, *call.arguments, f=AttrValue(func=branch), **types)
    if not is_compiled(node.proto):
        drop_private_attrs(node)
    rewriter.replace(node, called)
    _avoid_name_clashes(node, function, rewriter)
    rewriter.changed("conditionals resolved")


def _avoid_name_clashes(call: Node, function: Function, rewriter: Rewriter) -> None:
    """TensorFlow inlines `Identity` as `cond/Identity`, and aborts if `tf.cond` took that name."""
    for node in [] if function.is_template else function.with_op("Identity"):
        if call.scope.get(f"{call.name}/{node.name}") and node not in function.pinned:
            rewriter.merge(node, rewriter.copy(node, f"taken/{node.name}"))
