"""Input pipelines, which never run. What a graph reads from one is fed instead."""

from __future__ import annotations

import re
from collections.abc import Collection

from tensorflow.core.framework.types_pb2 import DT_VARIANT

from graphwright_rewriters.analysis.frames import nested_nodes
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.tensors import Shape, shape_from_proto

_READING_OPS = (
    *("IteratorGetNext", "IteratorGetNextSync", "MultiDeviceIteratorGetNextFromShard"),
    *(f"QueueDequeue{count}{version}" for count in ("", "Many", "UpTo") for version in ("", "V2")),
)
# These make, start, name, fill, measure or close a pipeline, and give none of its data.
_PLUMBING = re.compile(
    r"(Make|OneShot|Anonymous|Delete)?(MultiDevice)?Iterator(Init|(To|From)StringHandle)?(V\d)?"
    r"|\w*Queue(Enqueue(Many)?|Close|IsClosed|Size)?(V2)?"
)


def pipeline_readers(graph: Graph) -> list[Node]:
    """The nodes that read from a pipeline. One in a loop or a branch cannot be fed."""
    readers = [node for node in graph.main.with_op(*_READING_OPS) if node.output_dtypes]
    nested = nested_nodes(graph.main) if readers else ()
    return [node for node in readers if node not in nested]


def read_shape(tensor: Tensor) -> Shape | None:
    """The shape that a pipeline declares for a result of one of its readers."""
    node, port = tensor
    if node.op not in _READING_OPS or not node.inputs:
        return None
    declared = node.attr("output_shapes") or node.inputs[0].node.attr("shapes") or []
    shape = shape_from_proto(declared[port]) if port < len(declared) else None
    is_batch = "Many" in node.op or "UpTo" in node.op
    return (None, *shape) if shape is not None and is_batch else shape


def is_plumbing(obstacles: Collection[Node]) -> bool:
    """Whether these ops, which keep an output from running, only look after a pipeline."""
    return all(
        _PLUMBING.fullmatch(node.op)
        or ("Dataset" in node.op and node.output_dtypes in ([DT_VARIANT], None))
        for node in obstacles
    )
