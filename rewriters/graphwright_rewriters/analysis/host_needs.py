"""What a graph needs of the host that runs it, beyond the `portable` target."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16

from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.marks import has_flag
from graphwright_rewriters.targets import FEATURE_NAMES, NOTHING, Feature

# By the last release that we know to lack them. Ops for TPUs alone are left out.
NEWER_OPS = {
    "2.13": """Conv DumpTensor FFTND IFFTND IRFFTND RFFTND RelayoutLike SparseSegmentMeanGradV2
        SparseSegmentSqrtNGradV2 SparseSegmentSumGradV2 TFRecordDatasetV2 _MklFusedInstanceNorm""",
    "2.15": """CalibrationStatisticsSaver CheckPinned DatasetFingerprint GlobalShuffleDataset
        IndexFlatMapDataset IteratorGetModelProto ListSnapshotChunksDataset WeightedFlatMapDataset
        _MklNativeSparseMatrixMatMul _QuantizedMatMul""",
    "2.19": "DecodeJxl DecodeWebP",
}
_MUST_COMPILE = "_XlaMustCompile"
_NEEDS_LAYOUT = ("Conv", "MaxPool", "AvgPool", "DepthwiseConv", "DepthToSpace", "SpaceToDepth")


class Need(NamedTuple):
    what: str
    feature: Feature = NOTHING
    """Empty if no target offers it."""


def _need(feature: Feature) -> Need:
    return Need(FEATURE_NAMES[feature], feature)


@functools.lru_cache(maxsize=4096)
def needs_of_op(op: str) -> tuple[Need, ...]:
    needs = [
        Need(f"a TensorFlow that is newer than {release}")
        for release, ops in NEWER_OPS.items()
        if op in ops.split()
    ]
    if op.startswith(("_Mkl", "_Quantized", "_FusedQuantized")):
        needs += [_need(Feature.ONEDNN), *[_need(Feature.VNNI)] * ("Quantized" in op)]
    elif op.startswith(("Cudnn", "Nccl")):
        needs.append(_need(Feature.GPU))
    elif op.startswith("TPU") or "TPUEmbedding" in op:
        needs.append(Need("a TPU"))
    elif op.startswith("Xla"):
        needs.append(_need(Feature.XLA))
    elif "PyFunc" in op:
        needs.append(Need("the Python process that made it, whose functions it calls"))
    return tuple(needs)


def host_needs(graph: Graph) -> dict[Need, list[Node]]:
    """Each need, with the nodes that have it. A function that nothing calls has none."""
    found, called = defaultdict(list), graph.reachable_functions(graph.main)
    for scope in (graph.main, *called.values()):
        for node in scope:
            for need in dict.fromkeys(_needs_of_node(node, graph)):
                found[need].append(node)
    return found


def _needs_of_node(node: Node, graph: Graph) -> Iterator[Need]:
    if node.op not in graph.functions:
        yield from needs_of_op(node.op)
        if node.op_def is None:
            yield Need(f"the library that defines the op {node.op}")
    bodies = (graph.functions[name].proto for name in node.called_functions())
    if any(has_flag(proto, _MUST_COMPILE) for proto in (node.proto, *bodies)):
        yield _need(Feature.XLA)
    if node.op.startswith("_Mkl") and node.attr("T") == DT_BFLOAT16:
        yield _need(Feature.BFLOAT16)
    if node.op.startswith(_NEEDS_LAYOUT) and node.attr("data_format") in (b"NCHW", b"NCDHW"):
        yield Need("oneDNN switched on, or a GPU, for channels-first images")
    if (device := parse_device(node.device)) and device.type == "GPU":
        yield Need("a GPU, unless the session allows soft placement")
