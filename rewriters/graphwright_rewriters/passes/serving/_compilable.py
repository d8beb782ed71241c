"""Clustering: the parts of a graph that XLA can compile once for each shape of the inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

from tensorflow.core.framework import types_pb2

from graphwright_rewriters.analysis.frames import after_control_flow
from graphwright_rewriters.graph import Node, Scope, Tensor, traits
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.walk import topological_order
from graphwright_rewriters.passes.serving._base import runs_on_cpu
from graphwright_rewriters.rewriting import Facts

_ALL, _NONE = slice(None), slice(0)
_FIRST, _LATER, _LAST = slice(1), slice(1, None), slice(-1, None)
_PLAIN_OPS = """
    AddN BiasAdd Softmax LogSoftmax Pow Select SelectV2 LogicalNot ZerosLike OnesLike
    Einsum Conv2D Conv3D DepthwiseConv2dNative AvgPool Pack Unpack Squeeze IdentityN Snapshot
"""
_SIZED_OPS = """
    Reshape ExpandDims Transpose Tile BroadcastTo Slice StridedSlice SplitV Pad PadV2 Cumsum
    ReverseV2 GatherV2
"""
# For each op, the operands that XLA has to know as it compiles. A lookup's indices count as such.
_KNOWN_OPERANDS = {
    **dict.fromkeys(_PLAIN_OPS.split(), _NONE),
    **dict.fromkeys(traits.UNARY_OPS | traits.BINARY_OPS | traits.COMPARISON_OPS, _NONE),
    **dict.fromkeys(traits.PRODUCT_OPS | traits.MEASURING_OPS | {"MaxPool"}, _NONE),
    **dict.fromkeys([*_SIZED_OPS.split(), *traits.REDUCTION_OPS], _LATER),
    "ConcatV2": _LAST,
    "Split": _FIRST,
    "Fill": _FIRST,
    "Range": _ALL,
}
_DIVISIONS = ("FloorDiv", "FloorMod", "RealDiv", "Pow")
# They are not compiled, but their shapes follow from those of the inputs.
_STEADY_OPS = (
    traits.PLACEHOLDER_OPS
    | traits.BATCH_NORM_OPS
    | {"_Arg", "Const", "ReadVariableOp", "VarHandleOp", "Gather", "GatherV2", "ResourceGather"}
    | {"_FusedMatMul", "_FusedConv2D", "EnsureShape", "CheckNumerics"}
    | {"ClipByValue", "ArgMax", "ArgMin"}
)
_INTEGERS = (types_pb2.DT_INT32, types_pb2.DT_INT64)
_DTYPES = {types_pb2.DT_FLOAT, types_pb2.DT_DOUBLE, types_pb2.DT_BOOL, *_INTEGERS}
_MAX_INLAID_ELEMENTS = 256


def is_inlaid(node: Node, facts: Facts) -> bool:
    """Whether it is a constant so small that each compiled part gets a copy."""
    if node.op != "Const" or node.controls or not facts.is_plain(node):
        return False
    return (facts.constant_size(Tensor(node)) or 0) <= _MAX_INLAID_ELEMENTS


def refusals(scope: Scope, facts: Facts, left_ops: Collection[str]) -> dict[Node, str | None]:
    """For each node, in order, why it cannot be compiled, or None if it can."""
    in_flow = after_control_flow(scope)
    steady: set[Node] = set()  # Their shapes follow from the shapes of the inputs.
    known: set[Node] = set()  # So do their values.
    found: dict[Node, str | None] = {}
    for node in topological_order(scope):
        sources = [tensor.node for tensor in node.inputs]
        misfit = _misfit(node, steady, known, facts)
        if not misfit or _is_steady_anyway(node, steady.issuperset(sources), facts):
            steady.add(node)
        is_derived = node.op in traits.MEASURING_OPS or known.issuperset(sources)
        if (not misfit and is_derived) or is_inlaid(node, facts):
            known.add(node)
        if node.op in left_ops:
            found[node] = "the option `leave` names its op"
        elif node in in_flow:
            found[node] = "it is in or after a Switch/Merge branch or loop"
        elif not misfit and _may_fail(node, known):
            found[node] = "XLA gives an answer for a bad index or a zero, where TensorFlow fails"
        else:
            found[node] = misfit or _obstacle(node, facts)
    return found


def xla_regions(refused: Mapping[Node, str | None], facts: Facts) -> list[list[Node]]:
    """Sets of the nodes with no refusal, in order, each of which can run as one op.

    No path leaves one and comes back. And the same outputs need all its nodes, so that fetching
    some of them takes no more inputs than it did.
    """
    order = list(refused)
    outputs = _outputs_by_node(order, facts)
    kinds: dict[Node, Hashable] = {
        node: (outputs[node], node.device) for node in order if outputs[node] and not refused[node]
    }
    depths: defaultdict[Node, int] = defaultdict(int)
    regions: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in order:
        kind = kinds.get(node)
        sources = (source for source in node.predecessors() if not is_inlaid(source, facts))
        depths[node] = max((depths[s] + (kinds.get(s) != kind) for s in sources), default=0)
        if kind:
            regions[kind, depths[node]].append(node)
    return list(regions.values())


def _outputs_by_node(order: list[Node], facts: Facts) -> dict[Node, int]:
    """The pinned nodes that need each node, as bits."""
    pinned = order[0].scope.pinned if order else {}
    needed_by = defaultdict(int, {node: 1 << bit for bit, node in enumerate(pinned)})
    for node in reversed(order):
        for source in node.predecessors() if node not in facts.fed else ():
            needed_by[source] |= needed_by[node]
    return needed_by


def _misfit(node: Node, steady: set[Node], known: set[Node], facts: Facts) -> str | None:
    """Why one program for each shape of the inputs would not do for it."""
    sources = [tensor.node for tensor in node.inputs]
    if is_compiled(node.proto):
        return "it is compiled already"
    if node.called_functions():
        return "it runs a function, and only the top level is compiled: run `inference` first"
    if node.op not in _KNOWN_OPERANDS:
        return f"{node.op} is not among the ops that the pass compiles"
    if not facts.is_plain(node):
        return "callers feed it, or an op overwrites it"
    if not (steady.issuperset(sources) and known.issuperset(sources[_KNOWN_OPERANDS[node.op]])):
        return "its sizes or indices follow the values of the inputs"
    return None


def _may_fail(node: Node, known: Collection[Node]) -> bool:
    """Whether it is a lookup or an integer division, other than in the arithmetic of sizes."""
    if node.op == "GatherV2":
        return node.inputs[0].node.op != "Shape" or node.inputs[1].node.op != "Const"
    is_division = node.op in _DIVISIONS and Tensor(node).dtype in _INTEGERS
    return is_division and node.inputs[1].node not in known


def _is_steady_anyway(node: Node, has_steady_inputs: bool, facts: Facts) -> bool:
    if node in facts.fed or (node.op in _STEADY_OPS and has_steady_inputs):
        return True
    return all(element_count(facts.shape(tensor)) is not None for tensor in node.outputs)


def _obstacle(node: Node, facts: Facts) -> str | None:
    """Why it cannot move into a compiled function."""
    if node.controls or node.control_users:
        return "it has a control edge"
    if not runs_on_cpu(node):
        return "it asks for another device or kernel"
    if node.op.endswith("Pool") and node.attr("padding") == b"EXPLICIT":
        return "XLA has no pooling with explicit padding"
    if not _DTYPES.issuperset([*(node.output_dtypes or [0]), *(t.dtype for t in node.inputs)]):
        return "only float32, float64, int32, int64 and bool are compiled"
    if facts.reads_reference(node):
        return "a write may change one of its inputs"
    return None
