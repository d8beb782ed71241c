"""Rectifiers that turn NaN into 0, once oneDNN has fused them with the layer before."""

from __future__ import annotations

from collections.abc import Iterator

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_FLOAT, DT_HALF

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Graph, Node, Tensor, Use, values
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.graph.traits import (
    ADD_OPS,
    BATCH_NORM_OPS,
    RESHAPE_OPS,
    SCALE_OPS,
    SUM_OPS,
)
from graphwright_rewriters.graph.walk import ancestors
from graphwright_rewriters.passes.inference._hazards.hazard import hazard
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.rewriting import Facts, GraphView, Match
from graphwright_rewriters.rewriting.facts import SMALL_ELEMENTS
from graphwright_rewriters.rewriting.patterns import either, op, single_use
from graphwright_rewriters.targets import Feature

_RECTIFIER_OPS = ("Relu", "Relu6", "LeakyRelu")
_FUSED_DTYPES = (DT_FLOAT, DT_BFLOAT16, DT_HALF)
_LAYERS = frozenset({"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul"})
_SHIFTS = SUM_OPS | {"BiasAdd", "AddN"}
# These bring their own shift. `Rsqrt` stands for an instance norm.
_SHIFTED_LAYERS = BATCH_NORM_OPS | {"_FusedConv2D", "_FusedMatMul", "Rsqrt"}
_REARRANGED = _SHIFTS | SCALE_OPS
_MAX_NODES = 24


def must_keep_nan(node: Node) -> bool:
    """Whether fusing this activation would lose a NaN that the original hands on."""
    graph = node.scope.graph
    if graph.context.may_drop_nan or not graph.context.target.has(Feature.TENSORFLOW):
        return False
    return _is_rectifier(node) and node not in graph.may_fuse and node not in graph.nan_tested


def _is_rectifier(node: Node) -> bool:
    has_slope = node.op == "LeakyRelu" and node.attr("alpha")
    return node.op in _RECTIFIER_OPS and not has_slope and node.attr("T") in _FUSED_DTYPES


@hazard("rectifiers", op(_RECTIFIER_OPS, ...))
def lost_nan(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """The loader folds scales, joins shifts and skips reshapes first, so those part nothing."""
    rectifier = match.root
    if not must_keep_nan(rectifier) or _gates_its_input(rectifier, graph):
        return
    pending = [(rectifier.inputs[0], False)]
    for tensor, is_shifted in pending:
        node = graph.unreshaped(tensor).node
        if node.op in _SHIFTED_LAYERS or (is_shifted and node.op in _LAYERS):
            yield Use(rectifier, 0)
            return
        if len(pending) < _MAX_NODES and (node.op in _REARRANGED or node.op in RESHAPE_OPS):
            operands = node.inputs[: 1 if node.op in RESHAPE_OPS else _MAX_NODES]
            pending += [(operand, is_shifted or node.op in _SHIFTS) for operand in operands]


def _gates_its_input(rectifier: Node, graph: LoadedGraph) -> bool:
    """In hard swish, `x * relu6(x + 3)`, the product brings the NaN back."""
    shift = graph.source(rectifier.inputs[0]).node
    slot = graph.constant_slot(shift) if shift.op in ADD_OPS else None
    return slot is not None and any(
        graph.unscaled(use.node.inputs[1 - use.slot])[0] == graph.source(shift.inputs[1 - slot])
        for use in graph.readers(rectifier, SCALE_OPS)
    )


# After any other layer than `Conv2D`, a batch norm's fate depends on what else is in the graph.
_NORMALIZED = op(BATCH_NORM_OPS, single_use(op("Conv2D", ...)), ..., is_training=False)
_BIASED = op(ADD_OPS | {"BiasAdd"}, single_use(op(_LAYERS, ..., name="layer")), "bias", name="sum")
_FUSED = op(_RECTIFIER_OPS, either(single_use(_NORMALIZED), single_use(_BIASED)))


def fused_rectifiers(graph: Graph) -> Iterator[Node]:
    """Those that the loader is sure to fuse as the graph stands."""
    if not graph.has_op(*_RECTIFIER_OPS):
        return
    compiled, view = functions_set_apart(graph), _FusibleGraph(graph)
    for node in graph.with_op(*_RECTIFIER_OPS):
        if node.scope.name not in compiled and any(map(_is_fused, view.matches(_FUSED, node))):
            yield node


def _is_fused(match: Match) -> bool:
    if not match.sum:
        return True
    if not _is_kept_bias(match.bias):
        return False
    shapes = Shapes.of(match.facts.graph)
    return match.sum.op == "BiasAdd" or shapes[match.bias] not in (
        None,
        shapes[Tensor(match.layer)],
    )


class _FusibleGraph(GraphView):
    """An `Identity` counts as a node here, since the loader does not always remove it in time."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(Facts(graph), lambda node, _: node.is_well_formed and not node.controls)
        self._graph = graph
        self._needed = ancestors(tensor.node for tensor in graph.outputs)
        self._fed = {tensor.node for tensor in graph.inputs}

    def admits(self, node: Node) -> bool:
        is_noticed = node.control_users or node in node.scope.pinned or node in self._fed
        return not is_noticed and self.allows(node) and not is_compiled(node.proto)

    def is_only_reader(self, reader: Node, node: Node) -> bool:
        return node.device == reader.device and sum(map(self._is_run, Tensor(node).uses)) <= 1

    def _is_run(self, use: Use) -> bool:
        return use.node.scope is not self._graph.main or use.node in self._needed


def _is_kept_bias(tensor: Tensor) -> bool:
    """The loader removes a constant one of zeros, and with it the fusion."""
    for _ in range(_MAX_NODES):
        node = tensor.node
        if node.op not in (*RESHAPE_OPS, "Identity", "Cast", "Enter") or not node.inputs:
            break
        tensor = node.inputs[0]
    value = values.constant(tensor, SMALL_ELEMENTS)
    if value is None:
        return tensor.node.op in ("ReadVariableOp", "VariableV2")
    return bool(value.ndim and value.any())
