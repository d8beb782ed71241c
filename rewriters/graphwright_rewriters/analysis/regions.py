"""Replicated regions, as `tf.compat.v1.tpu.replicate` and `TPUStrategy` mark them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.effects import ANY, EffectAnalysis, Resource, Resources
from graphwright_rewriters.analysis.frames import BranchDepths, LoopDepths
from graphwright_rewriters.analysis.happens_before import HappensBefore
from graphwright_rewriters.graph import Graph, Node, Scope

REGION_ATTRS = ("_tpu_replicate", "_replication_info")
PER_REPLICA_OPS = ("TPUReplicatedInput", "TPUPartitionedInput", "TPUPartitionedInputV2")

_BOUNDARY_OPS = ("TPUReplicatedOutput", *PER_REPLICA_OPS)
_CLUSTER_ATTRS = (*REGION_ATTRS, "_xla_compile_device_type")
_INNER_ATTRS = ("_xla_outside_compilation", "_tpu_input_identity", "_tpu_output_identity")
_CORE_DEVICE = "TPU_REPLICATED_CORE"


@dataclass
class Region:
    """The nodes that each replica runs."""

    metadata: Node
    members: dict[Node, None]
    nested: set[Node] = field(default_factory=set)
    """The members inside a Switch/Merge branch or loop of the region's own."""

    @property
    def scope(self) -> Scope:
        return self.metadata.scope

    @property
    def replicas(self) -> int:
        return int(self.metadata.attr("num_replicas", 0))

    def __contains__(self, node: Node) -> bool:
        return node in self.members

    @property
    def marks(self) -> dict[str, AttrValue]:
        """The attributes that make a node a member."""
        stored = self.metadata.proto.attr
        return {name: stored[name] for name in _CLUSTER_ATTRS if name in stored}


class Accesses:
    """The members that may touch each resource. Taking a handle counts, but for `Identity`."""

    def __init__(self, region: Region, effects: EffectAnalysis) -> None:
        self._scope = region.scope
        self._nodes: defaultdict[Resource, list[Node]] = defaultdict(list)
        for node in region.members:
            if node.op != "Identity":
                own = effects.of(node)
                for resource in own.reads.union(own.writes, *map(effects.resources, node.inputs)):
                    self._nodes[resource].append(node)

    def to(self, resources: Resources) -> list[Node]:
        """Those that may be to one of these resources. With none known, that is all of them."""
        keys = list(self._nodes) if not resources or ANY in resources else [*resources, ANY]
        return list(dict.fromkeys(node for key in keys for node in self._nodes.get(key, ())))

    def order(self) -> HappensBefore:
        return HappensBefore(self._scope, itertools.chain(*self._nodes.values()))


def regions_of(graph: Graph) -> list[Region]:
    """The regions of every scope that may be edited."""
    regions = []
    for scope in graph.scopes():
        metadata = list(scope.with_op("TPUReplicateMetadata"))
        if not metadata:
            continue
        members: defaultdict[bytes, dict[Node, None]] = defaultdict(dict)
        for node in scope:
            if (name := region_name(node)) and node.op not in _BOUNDARY_OPS:
                members[name][node] = None
        depths = BranchDepths.of(graph), LoopDepths.of(graph)
        for node in metadata:
            if inside := members.pop(region_name(node), None):
                nested = {m for m in inside if any(d[m] > d[node] for d in depths)}
                regions.append(Region(node, inside, nested))
    return regions


def region_name(node: Node) -> bytes:
    attributes = node.proto.attr
    return next((attributes[name].s for name in REGION_ATTRS if name in attributes), b"")


def unmark(node: Node) -> None:
    """Make a member an ordinary node."""
    for name in (*_CLUSTER_ATTRS, *_INNER_ATTRS):
        node.edit_attrs().pop(name, None)
    if _CORE_DEVICE in node.device:
        node.proto.ClearField("device")
