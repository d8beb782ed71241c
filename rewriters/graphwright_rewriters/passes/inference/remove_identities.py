from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.graph import Function, Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.edits import fed_nodes, is_well_formed
from graphwright_rewriters.graph.tensors import IN_PLACE_OPS
from graphwright_rewriters.graph.walk import SWITCH_OPS, topological_order
from graphwright_rewriters.passes._marks import is_compiled, is_guard, undifferentiated_scopes
from graphwright_rewriters.passes.base import GraphPass, Log
from graphwright_rewriters.passes.inference._prerequisites import JOINING_OPS, Prerequisites

_COPY_OPS = ("Snapshot", "DeepCopy")
_PASSING_OPS = frozenset(
    {"NoOp", "Identity", "IdentityN", "StopGradient", "PreventGradient", *_COPY_OPS}
)
_MAX_NEW_EDGES = 64


@dataclass(frozen=True)
class RemoveIdentities(GraphPass):
    """Remove nodes that only hand values on, and control edges that order nothing.

    The nodes are `Identity`, `IdentityN`, `StopGradient`, `PreventGradient`, `Snapshot`,
    `DeepCopy` and `NoOp`. What they waited for passes to their users. Gradients that are taken of
    the result afterwards are no longer stopped or customised, except in the functions of a
    SavedModel that keeps its Python objects, which can still be trained.

    A control edge stays only if it puts its target after an effect, a check or an unknown op, or
    in a Switch/Merge branch or loop, and the target's other edges do not do so already. Using a
    tensor that shares a reference variable's buffer is an effect. Nodes that ran only for the sake
    of a removed edge are left to `prune`.

    Inputs and outputs stay, and so does an identity that marks a branch of a `Switch`, reads a
    reference variable, moves a tensor to another device, or comes from `guard_fusions`.
    """

    name = "remove_identities"
    keeps_shapes = True

    def run(self, graph: Graph, log: Log) -> None:
        scopes = undifferentiated_scopes(graph)
        busy = [scope for scope in scopes if _has_candidates(scope)]
        if busy:
            effects = EffectAnalysis(graph)
            writes_in_place = any(graph.with_op(*IN_PLACE_OPS))
            trainable = graph.reachable_functions((), graph.pinned_functions)
            for scope in busy:
                _Sweep(
                    scope,
                    effects,
                    log,
                    keep_copies=writes_in_place,
                    keep_gradients=scope.name in trainable,
                ).run()
        for scope in scopes:
            if isinstance(scope, Function):
                _drop_idle_control_outputs(scope, log)


def _has_candidates(scope: Scope) -> bool:
    return any(
        node.controls or (node.op in _PASSING_OPS and node not in scope.pinned)
        for node in scope.nodes()
    )


def _decides_gradient(node: Node) -> bool:
    return node.op in ("StopGradient", "PreventGradient") or "_gradient_op_type" in node.proto.attr


class _Sweep:
    def __init__(
        self,
        scope: Scope,
        effects: EffectAnalysis,
        log: Log,
        *,
        keep_copies: bool,
        keep_gradients: bool,
    ) -> None:
        self._scope = scope
        self._log = log
        self._keep_copies = keep_copies
        self._keep_gradients = keep_gradients
        self._fed = fed_nodes(scope)
        self._views = effects.views
        self._before = Prerequisites(scope, effects)

    def run(self) -> None:
        for node in topological_order(self._scope):
            if node.controls and not is_compiled(node.proto):
                self._drop_needless_controls(node)
            self._before.record(node)
            if node in self._scope.pinned:
                continue
            if node.op == "Const":
                self._free_constant(node)
            elif node.op in _PASSING_OPS and is_well_formed(node):
                refusal = self._refusal(node) or self._bypass(node)
                if refusal:
                    self._log.declined(node, refusal)

    def _drop_needless_controls(self, node: Node) -> None:
        joins = node.op in JOINING_OPS
        covered = 0 if joins else self._before.of_tensors(node.inputs)
        # A later source may cover an earlier one, and its bits then make the larger number.
        for source in sorted(node.controls, key=self._before.of_node, reverse=True):
            bits = self._before.of_node(source)
            if bits & ~covered:
                covered |= 0 if joins else bits
            else:
                self._scope.remove_control(node, source)
                self._log.changed("control edges removed")

    def _free_constant(self, node: Node) -> None:
        """Outside branches and loops, a constant's users can do its waiting."""
        if not node.controls or self._before.follows_control_flow(node):
            return
        users, sources = dict.fromkeys(node.successors()), list(node.controls)
        if not _handover_refusal(users, sources):
            self._add_controls(users, sources)
            for source in sources:
                self._scope.remove_control(node, source)
            self._before.record(node)
            self._log.changed("constants freed of control edges")

    def _refusal(self, node: Node) -> str | None:
        if is_compiled(node.proto):
            return "it belongs to a compiled or replicated cluster"
        if is_guard(node):
            return "it is marked to outlast TensorFlow's optimizers"
        if self._keep_gradients and _decides_gradient(node):
            return "it decides a gradient of a saved function"
        if node.op in _COPY_OPS and self._keep_copies:
            return "it copies a tensor, and the graph writes to tensors in place"
        if node.op in _COPY_OPS and self._views.may_change(node.inputs[0]):
            return "it copies a reference variable, which a write may change"
        for tensor in node.inputs:
            if tensor.node.output_dtypes is None:
                return "it reads an unknown op, whose output may be a reference"
            if (tensor.dtype or 0) > REF_OFFSET:
                return "it reads a reference variable"
            here = node.device
            there = here and tensor.node.device
            if there and parse_device(here) != parse_device(there):
                return "it moves a tensor to another device"
        for use in node.uses:
            if not 0 <= use.tensor.port < len(node.inputs):
                return "a node reads an output that it does not have"
        return None

    def _bypass(self, node: Node) -> str | None:
        """Remove a node, or say why its users cannot wait for what it waits for."""
        inputs = node.inputs
        has_waits = node.controls or len(inputs) > 1 or self._before.of_tensors(inputs)
        if has_waits and (refusal := self._hand_over_waits(node)):
            return refusal
        for use in list(node.uses):
            self._scope.set_input(use, inputs[use.tensor.port])
        for waiter in list(node.control_users):
            self._scope.remove_control(waiter, node)
        self._scope.remove([node])
        self._before.forget(node)
        self._log.changed("nodes removed")
        return None

    def _hand_over_waits(self, node: Node) -> str | None:
        bits = {tensor: self._before.of_tensors([tensor]) for tensor in node.inputs}
        # Each output of an IdentityN waits for every input, and not only for its own.
        shared = -1
        for use in node.uses:
            shared &= bits[node.inputs[use.tensor.port]]
        for_readers = [tensor for tensor in bits if bits[tensor] & ~shared]
        for_waiters = [tensor for tensor in bits if bits[tensor] and node.control_users]
        for source, _ in (*for_readers, *for_waiters):
            if source.op in SWITCH_OPS:
                return "it marks a branch of a Switch for control edges"
            if source in self._fed:
                return "a control edge from the input before it would make that run when fed"
        handovers = [
            (list(dict.fromkeys(use.node for use in node.uses)), _sources(node, for_readers)),
            (list(node.control_users), _sources(node, for_waiters)),
        ]
        for users, sources in handovers:
            if refusal := _handover_refusal(users, sources):
                return refusal
        for users, sources in handovers:
            self._add_controls(users, sources)
        return None

    def _add_controls(self, users: Collection[Node], sources: list[Node]) -> None:
        for user in users:
            for source in sources:
                self._scope.add_control(user, source)


def _sources(node: Node, tensors: list[Tensor]) -> list[Node]:
    return [*node.controls, *(tensor.node for tensor in tensors)]


def _handover_refusal(users: Collection[Node], sources: list[Node]) -> str | None:
    if sources and any(user.op == "_Retval" or user.op in JOINING_OPS for user in users):
        return "it holds control edges for a Merge or a function's result"
    if len(sources) > 1 and len(sources) * len(users) > _MAX_NEW_EDGES:
        return "it gathers many control edges"
    return None


def _drop_idle_control_outputs(function: Function, log: Log) -> None:
    idle = {
        node.name: node
        for node in function.control_outputs
        if node.op == "NoOp" and not node.predecessors() and not node.successors()
    }
    if not idle:
        return
    proto = function.proto
    for key in [key for key, name in proto.control_ret.items() if name in idle]:
        del proto.control_ret[key]
    declared = proto.signature.control_output
    declared[:] = [key for key in declared if key in proto.control_ret]
    function.control_outputs = [node for node in function.control_outputs if node.name not in idle]
    for node in idle.values():
        del function.pinned[node]
    function.remove(idle.values())
    log.changed("nodes removed", len(idle))
