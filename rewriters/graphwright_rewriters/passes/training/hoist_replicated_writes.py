from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.analysis.happens_before import HappensBefore
from graphwright_rewriters.analysis.regions import (
    PER_REPLICA_OPS,
    Accesses,
    Region,
    regions_of,
    unmark,
)
from graphwright_rewriters.graph import Function, Node, Tensor, Use
from graphwright_rewriters.graph.values import small_constant
from graphwright_rewriters.graph.walk import behind_identities, reach
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter

_OUTPUT = "TPUReplicatedOutput"


@dataclass(frozen=True)
class HoistReplicatedWrites(GraphPass):
    """Write a shared variable once, after the replicas, where each of them ended by writing it.

    An `AssignVariableOp` in a replicated region moves out if its handle is shared by all replicas
    and every other access to that variable in the region comes before it. Handing the handle to a
    call, a loop or an unknown op is an access. The write keeps its name, takes replica 0's value
    through a `TPUReplicatedOutput`, and whatever waited for it outside still does. The report notes
    a value that depends on a replica's own input, since the other replicas' values are lost.

    This follows TensorFlow's `tf-hoist-replicate-invariant-resource-writes`, and is tested against
    that pass and the whole TPU bridge. Unlike it, this follows handles through `Identity`, treats
    handles with one shared name as one variable, and reuses an output that has the value. It helps
    a runtime that does not run the bridge, which does the same by itself. It has not run on a TPU.
    """

    name = "hoist_replicated_writes"

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        regions = regions_of(graph)
        if not regions:
            return
        effects = EffectAnalysis(graph)
        for region in regions:
            writes = _last_writes(region, effects, rewriter)
            per_replica = _per_replica_nodes(region)
            for write in writes:
                if write.inputs[1].node in per_replica:
                    rewriter.log.note(
                        f"{write.label} keeps only replica 0's value, which is not reduced."
                    )
            _hoist(region, writes, rewriter)
            rewriter.changed("writes hoisted", len(writes))


def _last_writes(region: Region, effects: EffectAnalysis, rewriter: Rewriter) -> list[Node]:
    accesses = Accesses(region, effects)
    order = accesses.order()
    # Running one of these would no longer run a write that came before it.
    fetched = [
        node for node in region.members if _is_fetched(node) and not _can_leave(node, region)
    ]
    writes = []
    for node in order.nodes:
        if node not in region or not node.op.startswith("Assign") or len(node.inputs) != 2:
            continue
        always_runs = isinstance(region.scope, Function) and node in region.scope.pinned
        others = accesses.to(effects.resources(node.inputs[0]))
        if refusal := _refusal(node, region, others, order):
            rewriter.declined(node, refusal)
        elif not always_runs and any(n is not node and order.reaches(node, n) for n in fetched):
            rewriter.declined(node, "an output inside the region waits for it")
        else:
            writes.append(node)
    return writes


def _is_fetched(node: Node) -> bool:
    return node in node.scope.pinned or any(use.node.op == "_Retval" for use in node.uses)


def _can_leave(node: Node, region: Region) -> bool:
    is_last = not any(user in region for user in node.control_users)
    return node.op == "NoOp" and is_last and not isinstance(node.scope, Function)


def _refusal(write: Node, region: Region, others: list[Node], order: HappensBefore) -> str | None:
    origin = behind_identities(write.inputs[0]).node
    if write in region.nested:
        return "it is inside a branch or a loop"
    if origin.op in PER_REPLICA_OPS:
        return "each replica has its own variable"
    if origin in region:
        return "its handle is made inside the region"
    if write.op != "AssignVariableOp":
        return "it is not a plain assignment; run forward_variable_writes first"
    if not all(order.reaches(other, write) for other in others):
        return "another access to the variable does not come before it"
    return None


def _per_replica_nodes(region: Region) -> dict[Node, None]:
    """The nodes whose values depend on a replica's own input, with no reduction over all."""

    def reduces(node: Node) -> bool:
        groups = small_constant(node.inputs[-1]) if node.op == "CrossReplicaSum" else None
        return groups is not None and groups.ndim == 2 and len(groups) == 1

    sources = (t.node for m in region.members for t in m.inputs if t.node.op in PER_REPLICA_OPS)
    return reach(
        sources, lambda n: [u.node for u in n.uses if u.node in region and not reduces(u.node)]
    )


def _hoist(region: Region, writes: list[Node], rewriter: Rewriter) -> None:
    for node in reach(writes, lambda n: [s for s in n.successors() if s in region]):
        if _is_fetched(node) and _can_leave(node, region):
            unmark(node)
            del region.members[node]
    waiting = _outside_users(region, writes)
    for write in writes:
        handle, value = write.inputs
        while handle.node in region:
            for source in handle.node.controls:
                rewriter.add_control(write, source)
            handle = handle.node.inputs[0]
        # A member that waited for the write would close a cycle through the whole region.
        for user in [node for node in write.control_users if node in region]:
            rewriter.remove_control(user, write)
            for source in (value.node, *write.controls):
                if source not in writes:
                    rewriter.add_control(user, source)
        if region.metadata in write.controls:
            rewriter.remove_control(write, region.metadata)
        rewriter.set_inputs(
            write, [handle, Tensor(_output_for(value, write, region, waiting, rewriter))]
        )
        unmark(write)
    barriers: dict[tuple[Node, ...], list[Node]] = {}
    for node, awaited in waiting.items():
        if awaited not in barriers:
            # One node in between keeps the edges from growing with writes times users.
            barrier = Builder(region.metadata).op("NoOp", role="writes").on("").after(awaited)
            is_many = len(awaited) > 2
            barriers[awaited] = [rewriter.add(region.scope, barrier)] if is_many else list(awaited)
        for source in barriers[awaited]:
            rewriter.add_control(node, source)
    for write in writes:
        del region.members[write]


def _outside_users(region: Region, writes: list[Node]) -> dict[Node, tuple[Node, ...]]:
    """For each node that is or will be outside, the writes that reach it only through members."""
    moving = set(writes)
    waiting: defaultdict[Node, list[Node]] = defaultdict(list)

    def is_inside(node: Node) -> bool:
        return (node in region and node not in moving) or (
            node.op == _OUTPUT and not _is_fetched(node)
        )

    for write in writes:
        behind = reach([write], lambda node: filter(is_inside, node.successors()))
        for node in dict.fromkeys(s for member in behind for s in member.successors()):
            already = write in node.controls and node not in moving
            if not is_inside(node) and node.op != "_Retval" and not already:
                waiting[node].append(write)
    return {node: tuple(awaited) for node, awaited in waiting.items()}


def _output_for(
    value: Tensor, write: Node, region: Region, waiting: Collection[Node], rewriter: Rewriter
) -> Node:
    """A `TPUReplicatedOutput` that carries the value, and waits for nothing else."""
    copies = [
        Tensor(user)
        for user, _ in value.uses
        if user.op == "Identity" and user in region and set(user.controls) <= {region.metadata}
    ]
    uses: list[Use] = [use for tensor in (value, *copies) for use in tensor.uses]
    for user, _ in uses:
        is_free = not user.controls and user not in waiting
        if user.op == _OUTPUT and is_free and user.inputs[0].node in region:
            return user
    core = (
        value.node.device
        if "TPU_REPLICATED_CORE" in value.node.device
        else "/device:TPU_REPLICATED_CORE:0"
    )
    build, marks = Builder(write), region.marks | {"_tpu_output_identity": AttrValue(b=True)}
    result = build.op("Identity", value, role="result", T=write.attr("dtype"), **marks)
    member = rewriter.add(region.scope, result.on(core).after([region.metadata]))
    region.members[member] = None
    output = build.op(_OUTPUT, Tensor(member), role="replicas", num_replicas=region.replicas)
    return rewriter.add(region.scope, output.on(""))
