from __future__ import annotations

from collections.abc import Collection

from graphwright_rewriters.graph import Function, Node, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.calls import runs_in_parts
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.marks import is_compiled, is_guard
from graphwright_rewriters.graph.traits import (
    COPY_OPS,
    IDENTITY_OPS,
    IN_PLACE_OPS,
    JOINING_OPS,
    SWITCH_OPS,
)
from graphwright_rewriters.passes.inference._prerequisites import Prerequisites
from graphwright_rewriters.rewriting import GraphPass, Rewriter, Skip

PASSING_OPS = IDENTITY_OPS | COPY_OPS | {"NoOp"}
_MAX_NEW_EDGES = 64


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

    TensorFlow runs each part of a call, an `If`, a `Case` or a `While` as soon as that part can
    run, so their arguments do not stand in for control edges, nor one output for another.

    Inputs and outputs stay, and so does an identity that marks a branch of a `Switch` or one such
    output, reads a reference variable, moves a tensor to another device, or comes from
    `guard_fusions`.
    """

    name = "remove_identities"
    precedes_guards = True
    skips = Skip.DIFFERENTIATED

    def apply(self, rewriter: Rewriter) -> None:
        remover = IdentityRemover(rewriter)
        for node in rewriter.visit_with_controlled(PASSING_OPS):
            remover.visit(node)
        for scope in rewriter.scopes:
            if isinstance(scope, Function):
                _drop_idle_control_outputs(scope, rewriter)


def _decides_gradient(node: Node) -> bool:
    return node.op in ("StopGradient", "PreventGradient") or "_gradient_op_type" in node.proto.attr


class IdentityRemover:
    def __init__(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        self._rewriter, self._facts = rewriter, rewriter.facts
        self._writes_in_place = graph.has_op(*IN_PLACE_OPS)
        self._trainable = graph.reachable_functions((), graph.pinned_functions)
        self._before = Prerequisites(graph)

    def visit(self, node: Node) -> None:
        if node.controls and not is_compiled(node.proto):
            drop_needless_controls(node, self._before, self._rewriter)
        if node in node.scope.pinned:
            return
        if node.op == "Const":
            self._free_constant(node)
        elif node.op in PASSING_OPS and node.is_well_formed:
            self.remove(node)

    def remove(self, node: Node) -> None:
        """Remove a node that hands values on and is not pinned, or decline it."""
        if refusal := self._refusal(node) or self._bypass(node):
            self._rewriter.declined(node, refusal)
        else:
            self._rewriter.changed("nodes removed")

    def _free_constant(self, node: Node) -> None:
        """Outside branches and loops, a constant's users can do its waiting."""
        if not node.controls or self._before.follows_control_flow(node):
            return
        users, sources = dict.fromkeys(node.successors()), list(node.controls)
        if not _handover_refusal(users, sources):
            for source in sources:
                self._rewriter.remove_control(node, source)
                for user in users:
                    self._rewriter.add_control(user, source)
            self._rewriter.changed("constants freed of control edges")

    def _refusal(self, node: Node) -> str | None:
        # Most have their dtype alone, and so no mark.
        if len(node.proto.attr) > (node.op != "NoOp"):
            if is_compiled(node.proto):
                return "it belongs to a compiled or replicated cluster"
            if is_guard(node):
                return "it is marked to outlast TensorFlow's optimizers"
        if node.scope.name in self._trainable and _decides_gradient(node):
            return "it decides a gradient of a saved function"
        if node.op in COPY_OPS and self._writes_in_place:
            return "it copies a tensor, and the graph writes to tensors in place"
        if node.op in COPY_OPS and self._facts.may_change(node.inputs[0]):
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
        for_readers, for_control_users = self._awaited_inputs(node)
        if not (node.controls or for_readers or for_control_users):
            self._rewriter.bypass(node, (), ())
            return None
        for source, port in (*for_readers, *for_control_users):
            if source.op in SWITCH_OPS:
                return "it marks a branch of a Switch for control edges"
            if runs_in_parts(source) and self._before.differs_from_node(Tensor(source, port)):
                return "it marks one output of a call, a branch or a loop for control edges"
            if source in self._facts.fed:
                return "a control edge from the input before it would make that run when fed"
        first, second = _sources(node, for_readers), _sources(node, for_control_users)
        refusal = first and _handover_refusal({use.node for use in node.uses}, first)
        if refusal := refusal or _handover_refusal(node.control_users, second):
            return refusal
        self._rewriter.bypass(node, first, second)
        return None

    def _awaited_inputs(self, node: Node) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs that its readers have to wait for in its place, and its control users."""
        if (len(node.inputs) < 2 and not node.control_users) or not self._before.of_tensors(
            node.inputs
        ):
            return [], []
        bits = {tensor: self._before.of_tensors([tensor]) for tensor in node.inputs}
        # Each output of an IdentityN waits for every input, and not only for its own.
        shared = -1
        for use in node.uses:
            shared &= bits[node.inputs[use.tensor.port]]
        handed_over = 0
        for source in node.controls:
            handed_over |= self._before.of_node(source)

        def not_implied(covered: int) -> list[Tensor]:
            return [tensor for tensor in bits if not self._before.implies(covered, bits[tensor])]

        for_control_users = not_implied(handed_over) if node.control_users else []
        return not_implied(shared | handed_over), for_control_users


def drop_needless_controls(node: Node, before: Prerequisites, rewriter: Rewriter) -> None:
    bits = {source: before.of_node(source) for source in node.controls}
    joins = node.op in JOINING_OPS
    covered = 0 if joins or not any(bits.values()) else before.of_inputs(node)
    # A later source may cover an earlier one, and its bits then make the larger number.
    # Stand-ins come last, when all that they may stand for has been seen.
    for source in sorted(bits, key=lambda n: (before.has_stand_in(bits[n]), -bits[n])):
        if not before.implies(covered, bits[source]):
            covered |= 0 if joins else bits[source]
        else:
            rewriter.remove_control(node, source)
            rewriter.changed("control edges removed")


def _sources(node: Node, tensors: list[Tensor]) -> list[Node]:
    return [*node.controls, *(tensor.node for tensor in tensors)]


def _handover_refusal(users: Collection[Node], sources: list[Node]) -> str | None:
    if sources and any(user.op == "_Retval" or user.op in JOINING_OPS for user in users):
        return "it holds control edges for a Merge or a function's result"
    if len(sources) > 1 and len(sources) * len(users) > _MAX_NEW_EDGES:
        return "it gathers many control edges"
    return None


def _drop_idle_control_outputs(function: Function, rewriter: Rewriter) -> None:
    ends = dict.fromkeys(function.control_outputs)
    idle = [n for n in ends if n.op == "NoOp" and not n.predecessors() and not n.successors()]
    rewriter.drop_control_outputs(function, idle)
    rewriter.remove(idle)
    rewriter.changed("nodes removed", len(idle))
