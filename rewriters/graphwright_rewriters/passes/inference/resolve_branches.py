from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.execution.allowlist import family_of
from graphwright_rewriters.graph import Function, Graph, Node, Scope, Tensor, edits
from graphwright_rewriters.graph.calls import CASE_OPS, IF_OPS, callees_first, calls_of
from graphwright_rewriters.passes._marks import drop_call_attrs, is_compiled
from graphwright_rewriters.passes.base import GraphPass, Log
from graphwright_rewriters.passes.inference._call_paths import CallPaths
from graphwright_rewriters.passes.inference._selectors import Selectors
from graphwright_rewriters.passes.inference._switches import resolve_switches, taken_ports


@dataclass(frozen=True)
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

    def run(self, graph: Graph, log: Log) -> None:
        if not any(graph.with_op("Switch", "RefSwitch", *IF_OPS, *CASE_OPS)):
            return
        selectors = Selectors(graph)
        effects = functools.cache(functools.partial(EffectAnalysis, graph))
        paths = functools.cache(functools.partial(CallPaths, graph))
        for scope in (graph.main, *reversed(callees_first(graph))):
            if isinstance(scope, Function):
                if scope.is_template:
                    continue
                selectors.enter(scope)
            if taken := _taken_ports(scope, selectors, log):
                resolve_switches(scope, taken, functools.partial(_changes_state, effects()), log)
            for node in scope.with_op(*IF_OPS, *CASE_OPS):
                _resolve_functional(node, selectors, paths, log)


def _changes_state(effects: EffectAnalysis, node: Node) -> bool:
    found = effects.of(node)
    # What a draw, a check or a call of them writes is itself, which no later run can see.
    return found.unknown or family_of(node.op) == "writer" or bool(found.writes - {node})


def _taken_ports(scope: Scope, selectors: Selectors, log: Log) -> dict[Node, int]:
    if not any(scope.with_op("Switch", "RefSwitch", *IF_OPS, *CASE_OPS)):
        return {}
    taken = taken_ports(scope, selectors)
    for node in [node for node in taken if node in scope.pinned]:
        log.declined(node, "it is an input or an output, so both its ports must stay")
        del taken[node]
    return taken


def _resolve_functional(
    node: Node, selectors: Selectors, paths: Callable[[], CallPaths], log: Log
) -> None:
    call = calls_of(node)
    value = selectors.value(node.inputs[0]) if edits.is_well_formed(node) else None
    if call is None or value is None or (node.op in CASE_OPS and value.dtype.kind != "i"):
        return
    if node.op in IF_OPS:
        branch = node.attr("then_branch" if value else "else_branch")
    else:
        branches = node.attr("branches")
        branch = branches[int(value) if 0 <= value < len(branches) else -1]
    function = node.scope.graph.functions[branch.name]
    if paths().shares_stream(function):
        log.declined(node, "its branch draws from a seed, and as a call would draw other numbers")
        return
    attributes = {
        "f": AttrValue(func=branch),
        "Tin": AttrValue(list={"type": node.attr("Tin")}),
        "Tout": AttrValue(list={"type": node.attr("Tout")}),
    }
    op = "PartitionedCall" if node.op.startswith("Stateless") else "StatefulPartitionedCall"
    if not is_compiled(node.proto):
        drop_call_attrs(node)
    edits.redefine(node, op, call.arguments, attributes)
    _avoid_name_clashes(node, function)
    log.changed("conditionals resolved")


def _avoid_name_clashes(call: Node, function: Function) -> None:
    """TensorFlow inlines `Identity` as `cond/Identity`, and aborts if `tf.cond` took that name."""
    for node in [] if function.is_template else function.with_op("Identity"):
        if call.scope.get(f"{call.name}/{node.name}") and node not in function.pinned:
            renamed = function.copy(node, f"taken/{node.name}")
            edits.redirect(Tensor(node), Tensor(renamed))
            for waiter in list(node.control_users):
                function.remove_control(waiter, node)
                function.add_control(waiter, renamed)
            function.remove([node])
