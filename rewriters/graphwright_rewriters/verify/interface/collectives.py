"""Stand-ins for the ops through which the replicas of a mirrored step exchange values.

The real ones need the job's devices, and may use the network. Here each replica has a queue to
each other, inside the session. Replicas make their exchanges in one order, so that pairs them up.
"""

from __future__ import annotations

import functools
from collections import defaultdict

import numpy as np
from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.values import small_constant
from graphwright_rewriters.rewriting import Builder, New, Rewriter, Value

_GATHER = "CollectiveGatherV2"
_MERGING_OPS = {b"Add": "AddV2", b"Mul": "Mul", b"Min": "Minimum", b"Max": "Maximum"}
_QUEUE_OPS = ("FIFOQueueV2", "QueueEnqueueV2", "QueueDequeueV2")
# The queues grow as the square of this.
_MAX_REPLICAS = 16


def stand_in_for_collectives(graph: Graph) -> list[Node]:
    """Gives the queues' ops, which are on no allowlist. A group with members elsewhere stays."""
    groups: defaultdict[tuple[int, ...], list[Node]] = defaultdict(list)
    for node in graph.with_op("CollectiveReduceV2", _GATHER):
        settings = [small_constant(t) for t in node.inputs[1:3] if node.is_well_formed]
        numbers = [v.item() for v in settings if v is not None and v.size == 1]
        is_known = node.op == _GATHER or node.attr("merge_op") in _MERGING_OPS
        if len(numbers) == 2 and is_known and node.op not in graph.functions:
            groups[tuple(numbers)].append(node)
    rewriter, made = Rewriter(graph), []
    has_impostor = not graph.functions.keys().isdisjoint(_QUEUE_OPS)
    for (size, key), nodes in () if has_impostor else groups.items():
        devices = sorted({node.device for node in nodes}, key=lambda name: (len(name), name))
        for node in nodes if len(devices) == size <= _MAX_REPLICAS else ():
            made += _exchange(node, key, devices.index(node.device), size, rewriter)
    return made


def _exchange(node: Node, key: int, rank: int, size: int, rewriter: Rewriter) -> list[Node]:
    build, value, dtype = Builder(node), node.inputs[0], node.attr("T")
    made: list[Node] = []

    def add(new: New) -> Node:
        made.append(rewriter.add(node.scope, new))
        return made[-1]

    def queue(sender: int, receiver: int) -> Tensor:
        name = f"collective/{key}/{dtype}/{sender}/{receiver}"
        return Tensor(add(build.op("FIFOQueueV2", component_types=[dtype], shared_name=name)))

    others = [other for other in range(size) if other != rank]
    sends = [build.op("QueueEnqueueV2", queue(rank, other), value) for other in others]
    sent = [add(send.after(node.controls)) for send in sends]
    parts: list[Value] = [
        Tensor(add(build.op("QueueDequeueV2", queue(n, rank), component_types=[dtype]).after(sent)))
        for n in others
    ]
    parts.insert(rank, value)
    rewriter.reset(node, build.op("Identity", _combined(node, parts)).after(list(node.controls)))
    return made


def _combined(node: Node, parts: list[Value]) -> Value:
    build = Builder(node)
    if node.op == _GATHER:
        return build.op("ConcatV2", *parts, build.integers(0, "axis")) if parts[1:] else parts[0]
    merge = functools.partial(build.op, _MERGING_OPS[node.attr("merge_op")])
    total = functools.reduce(merge, parts)
    count = np.array(len(parts), as_dtype(node.attr("T")).as_numpy_dtype)
    is_mean = node.attr("final_op") == b"Div"
    return build.op("Div", total, build.constant(count)) if is_mean else total
