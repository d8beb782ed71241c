"""A replicated region as plain nodes, for the pass that asks for it and for verification."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_STRING

from graphwright_rewriters.analysis.effects import (
    ANONYMOUS_NAME,
    ANY,
    SCRATCH_ATTR,
    EffectAnalysis,
    Resources,
)
from graphwright_rewriters.analysis.regions import Accesses, Region, unmark
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.values import small_constant
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.rewriting import Builder, New, Rewriter

_INPUT, _OUTPUT, _SUM = "TPUReplicatedInput", "TPUReplicatedOutput", "CrossReplicaSum"
_MAX_NODES = 2_000_000


def expand(region: Region, rewriter: Rewriter) -> str | None:
    """Give each replica nodes of its own, or else the reason why that cannot be done."""
    shared = _written_shared_variables(region, EffectAnalysis(region.scope.graph))
    refusal = _refusal(region, shared)
    if refusal is None:
        _Expansion(region, rewriter).apply(shared)
    return refusal


@dataclass
class _Shared:
    """A variable that every replica is given, and that the region may write."""

    handles: list[Tensor]
    accesses: list[Node]
    dtype: int | None


def _written_shared_variables(region: Region, effects: EffectAnalysis) -> list[_Shared]:
    accesses = Accesses(region, effects)
    handles: dict[Resources, list[Tensor]] = {}
    taken = (t for node in region.members for t in node.inputs if t.dtype == DT_RESOURCE)
    for tensor in dict.fromkeys(taken):
        source = tensor.node
        enters = source not in region or source.op == "VarHandleOp"
        if enters and not (source.op == _INPUT and len(source.inputs) > 1):
            handles.setdefault(effects.resources(tensor), []).append(tensor)
    shared = []
    for resources, tensors in handles.items():
        users = accesses.to(resources)
        if any(effects.of(node).writes & (resources | {ANY}) for node in users):
            shared.append(_Shared(tensors, users, _variable_dtype(tensors, users)))
    return shared


def _variable_dtype(handles: list[Tensor], users: list[Node]) -> int | None:
    graph = users[0].scope.graph
    declared = (
        h.node.attr("_handle_dtypes") or [h.node.attr("dtype")]
        for h in handles
        if h.node.op == "VarHandleOp" or h.node.attr("_handle_dtypes")
    )
    if first := next(declared, None):
        return int(first[0])
    inner = (node for body in graph.reachable_functions(users).values() for node in body)
    direct = [node for node in users if node.op.startswith(("Assign", "ReadVar", "Resource"))]
    typed = direct or [node for node in inner if node.op.startswith(("Assign", "Resource"))]
    dtypes = {node.attr("dtype") or node.attr("T") for node in typed}
    return dtypes.pop() if len(dtypes) == 1 else None


def _refusal(region: Region, shared: list[_Shared]) -> str | None:
    count = region.replicas
    bodies = region.scope.graph.reachable_functions(region.members).values()
    if not 0 < count * len(region.members) <= _MAX_NODES:
        return f"it has no replicas, or would make more than {_MAX_NODES:,} nodes"
    if any(any(body.with_op(_SUM)) for body in bodies):
        return "it sums across replicas inside a function"
    if any(variable.dtype is None for variable in shared):
        return "it writes to a shared resource that is not a variable of known dtype"
    for node in region.members:
        if node.op == _SUM and _groups(node, count) is None:
            return "the groups of a CrossReplicaSum are not a constant that lists each replica once"
        widths = [len(t.node.inputs) for t in node.inputs if t.node.op == _INPUT]
        widths += [u.node.attr("num_replicas") for u in node.uses if u.node.op == _OUTPUT]
        if any(width not in (1, count) for width in widths):
            return "an input or an output is for another number of replicas"
    return None


def _groups(total: Node, count: int) -> dict[int, list[int]] | None:
    """The replicas that each one sums over."""
    value = small_constant(total.inputs[1]) if len(total.inputs) == 2 else None
    if value is None or value.ndim != 2 or sorted(value.ravel()) != list(range(count)):
        return None
    return {replica: group for group in value.tolist() for replica in group}


class _Expansion:
    def __init__(self, region: Region, rewriter: Rewriter) -> None:
        self._region, self._rewriter = region, rewriter
        self._scope = region.scope
        self._replicas = range(region.replicas)
        self._members = [node for node in region.members if node is not region.metadata]
        self._copies = {
            node: [rewriter.copy(node, f"{node.name}/replica_{r}") for r in self._replicas]
            for node in self._members
        }
        self._private: dict[tuple[Tensor, int], Tensor] = {}

    def apply(self, shared: list[_Shared]) -> None:
        inputs = list(
            {t.node: None for m in self._members for t in m.inputs if t.node.op == _INPUT}
        )
        for variable in shared:
            self._give_private_copies(variable)
        for node, copies in self._copies.items():
            for replica, copy in enumerate(copies):
                self._wire(node, copy, replica)
        for node in inputs:
            self._forward(node, list(node.inputs), node.controls)
        self._leave_names_behind()
        metadata = self._region.metadata
        for user in list(metadata.control_users):
            if user.op == "TPUCompilationResult":
                empty = Builder(user).constant(np.array(b"", object), DT_STRING)
                self._rewriter.replace(user, empty)
        self._forward(metadata, [], metadata.controls)
        unmark(metadata)

    def _in_replica(self, tensor: Tensor, replica: int) -> Tensor:
        node = tensor.node
        if (tensor, replica) in self._private:
            return self._private[tensor, replica]
        if node in self._copies:
            return Tensor(self._copies[node][replica], tensor.port)
        return Tensor(node, replica % len(node.inputs)) if node.op == _INPUT else tensor

    def _wire(self, node: Node, copy: Node, replica: int) -> None:
        unmark(copy)
        controls = [self._copies[c][replica] if c in self._copies else c for c in copy.controls]
        if node.op == _SUM:
            group = (_groups(node, len(self._replicas)) or {})[replica]
            terms = (self._in_replica(node.inputs[0], r) for r in group)
            self._rewriter.reset(copy, Builder(copy).op("AddN", *terms).after(controls))
            return
        self._rewriter.set_inputs(copy, [self._in_replica(t, replica) for t in node.inputs])
        for source in list(copy.controls):
            self._rewriter.remove_control(copy, source)
        for source in controls:
            self._rewriter.add_control(copy, source)

    def _give_private_copies(self, variable: _Shared) -> None:
        """Replica 0 keeps the variable. Each other gets a scratch one, with the value at entry."""
        region, handle, dtype = self._region, variable.handles[0], variable.dtype
        build = Builder(handle.node)

        def add(new: New, *waits: Node) -> Node:
            return self._rewriter.add(self._scope, new.on("").after(waits))

        entry = None
        if any(node.op != "AssignVariableOp" for node in variable.accesses):
            source = self._in_replica(handle, 0)
            read = build.op("ReadVariableOp", source, role="at_entry", dtype=dtype)
            entry = add(read, region.metadata, *self._entry_of(variable))
        attrs = {"dtype": dtype, "shape": None, "shared_name": ANONYMOUS_NAME, SCRATCH_ATTR: True}
        for replica in self._replicas:
            ready = entry
            if replica:
                scratch = Tensor(
                    add(build.op("VarHandleOp", role="scratch", **attrs), region.metadata)
                )
                self._private.update(((tensor, replica), scratch) for tensor in variable.handles)
                if entry:
                    ready = add(build.op("AssignVariableOp", scratch, Tensor(entry), role="fill"))
            for node in variable.accesses if ready else ():
                # An edge from outside a branch or loop cannot go to a node inside it.
                if ready and (node not in region.nested or node.op in ("Switch", "Enter")):
                    self._rewriter.add_control(self._copies[node][replica], ready)

    def _entry_of(self, variable: _Shared) -> list[Node]:
        """The nodes outside that some access to the variable waits for."""
        region = self._region
        inside = reach(
            variable.accesses, lambda node: [n for n in node.predecessors() if n in region]
        )
        outside = (source for node in inside for source in node.predecessors())
        return list(
            {source: None for source in outside if source not in region and source.predecessors()}
        )

    def _leave_names_behind(self) -> None:
        """Join the replicas wherever the outside reads, waits for or names a member."""
        rewriter, unneeded = self._rewriter, []
        for node in self._members:
            for user in [use.node for use in node.uses if use.node.op == _OUTPUT]:
                results = [self._in_replica(user.inputs[0], r) for r in self._replicas]
                self._forward(user, results, user.controls)
                # A hoisted write must wait until each replica has read the variable. Grappler drops
                # control edges that the IdentityN implies, and then that node's unread inputs.
                for write in [use for use in user.uses if use.node.op == "AssignVariableOp"]:
                    rewriter.reroute([write], user.inputs[write.tensor.port])
                    for tensor in user.inputs:
                        rewriter.add_control(write.node, tensor.node)
        for node, copies in self._copies.items():
            if node not in self._scope.pinned and all(
                other in self._copies for other in node.successors()
            ):
                unneeded.append(node)
                continue
            self._forward(node, [Tensor(copies[0], port) for _, port in node.outputs], copies)
            unmark(node)
        rewriter.remove(unneeded)

    def _forward(self, node: Node, inputs: list[Tensor], controls: Iterable[Node]) -> None:
        new = Builder(node).op("IdentityN" if inputs else "NoOp", *inputs)
        self._rewriter.reset(node, new.after(controls))
