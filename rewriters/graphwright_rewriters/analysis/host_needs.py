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
from graphwright_rewriters.targets import FEATURE_NAMES, NOTHING, Feature, Target

# By the last release that we know to lack them. Ops for TPUs alone are left out.
NEWER_OPS = {
    "2.13": """Conv DumpTensor FFTND IFFTND IRFFTND RFFTND RelayoutLike SparseSegmentMeanGradV2
        SparseSegmentSqrtNGradV2 SparseSegmentSumGradV2 TFRecordDatasetV2 _MklFusedInstanceNorm""",
    "2.15": "DatasetFingerprint ListSnapshotChunksDataset",
    "2.16": """CalibrationStatisticsSaver GlobalShuffleDataset IndexFlatMapDataset
        IteratorGetModelProto WeightedFlatMapDataset _MklNativeSparseMatrixMatMul
        _QuantizedMatMul""",
    "2.17": "CheckPinned",
    "2.19": "DecodeJxl DecodeWebP",
}
# The same for steps among the `fused_ops` of oneDNN's kernels.
_NEWER_STEPS = {"Mish": "2.13", "_FusedHardSwish": "2.15"}
_ONEDNN_OPS = ("_Mkl", "_Quantized", "_FusedQuantized")
_MUST_COMPILE = "_XlaMustCompile"
_NEEDS_LAYOUT = ("Conv", "MaxPool", "AvgPool", "DepthwiseConv", "DepthToSpace", "SpaceToDepth")


class Need(NamedTuple):
    what: str
    feature: Feature = NOTHING
    """Empty if it is none of a target's features."""
    lacking_release: str = ""
    """The last release of TensorFlow that is known to be too old."""

    def is_beyond(self, target: Target) -> bool:
        """Whether the target rules it out. None rules out what it is silent on, such as a TPU."""
        return not target.has(self.feature) or self.lacking_release >= target.oldest_tensorflow


def _need(feature: Feature) -> Need:
    return Need(FEATURE_NAMES[feature], feature)


def _newer_than(release: str) -> Need:
    return Need(f"a TensorFlow that is newer than {release}", lacking_release=release)


@functools.lru_cache(maxsize=4096)
def needs_of_op(op: str) -> tuple[Need, ...]:
    needs = [_newer_than(release) for release, ops in NEWER_OPS.items() if op in ops.split()]
    if op.startswith(_ONEDNN_OPS):
        needs += [_need(Feature.ONEDNN), *[_need(Feature.VNNI)] * (op == "_QuantizedMatMul")]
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


def kernel_needs(graph: Graph) -> dict[str, list[Need]]:
    """By op, what its kernels need. It is quick, since it looks only at the nodes of oneDNN."""
    found = {op: list(needs_of_op(op)) for op in sorted(graph.ops() - graph.functions.keys())}
    for node in graph.with_op(*(op for op in found if op.startswith(_ONEDNN_OPS))):
        found[node.op] += _needs_of_onednn_attrs(node)
    return found


def can_fuse(step: str, target: Target) -> bool:
    """Whether the target's oldest TensorFlow knows this step of oneDNN's kernels."""
    return _NEWER_STEPS.get(step, "") < target.oldest_tensorflow


def _needs_of_onednn_attrs(node: Node) -> Iterator[Need]:
    # Besides `T`, an int8 kernel has types for its bias, its summand and its output.
    if any(value.type == DT_BFLOAT16 for value in node.proto.attr.values()):
        yield _need(Feature.BFLOAT16)
    for step in node.attr("fused_ops", ()):
        if release := _NEWER_STEPS.get(step.decode(errors="replace")):
            yield _newer_than(release)


def _needs_of_node(node: Node, graph: Graph) -> Iterator[Need]:
    if node.op not in graph.functions:
        yield from needs_of_op(node.op)
        if node.op_def is None:
            yield Need(f"the library that defines the op {node.op}")
    bodies = (graph.functions[name].proto for name in node.called_functions())
    if any(has_flag(proto, _MUST_COMPILE) for proto in (node.proto, *bodies)):
        yield _need(Feature.XLA)
    if node.op.startswith(_ONEDNN_OPS):
        yield from _needs_of_onednn_attrs(node)
    if node.op.startswith(_NEEDS_LAYOUT) and node.attr("data_format") in (b"NCHW", b"NCDHW"):
        yield Need("oneDNN switched on, or a GPU, for channels-first images")
    if (device := parse_device(node.device)) and device.type == "GPU":
        yield Need("a GPU, unless the session allows soft placement")
