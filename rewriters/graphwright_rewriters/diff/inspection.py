"""A description of one graph: what goes in, what comes out, and what it is made of."""

from __future__ import annotations

import functools
import heapq
import operator
from collections import Counter

from graphwright_protos.v1.report_pb2 import Inspection, Need, TensorInfo
from graphwright_rewriters.analysis.host_needs import host_needs
from graphwright_rewriters.analysis.predictions import predictions
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.diff.builder import ranked
from graphwright_rewriters.diff.nodes import Scopes
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors, traits
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.support.limits import MAX_LISTED
from graphwright_rewriters.targets import NOTHING, Target

_WEIGHTS_LISTED = 10
_NODES_LISTED = 20


def inspect_graph(graph: Graph, description: str, size: int, *, declared: bool) -> Inspection:
    """If the model has `declared` its inputs and outputs, those are given in place of a guess."""
    nodes = [node for scope in graph.all_scopes() for node in scope]
    inputs = [Tensor(node) for node in graph.main.with_op(*PLACEHOLDER_OPS, "_Arg")]
    # Freezing leaves placeholders that nothing reads.
    inputs = [tensor for tensor in inputs if tensor.node.successors()] or inputs
    inputs, outputs = (graph.inputs, graph.outputs) if declared else (inputs, predictions(graph))
    weights = heapq.nlargest(
        _WEIGHTS_LISTED,
        graph.with_op("Const", *traits.VARIABLE_OPS),
        key=lambda node: tensors.element_count(tensors.weight_shape(node.proto)) or 0,
    )
    shapes = Shapes.of(graph)
    functions = Counter({name: len(body) for name, body in graph.functions.items()})
    needs = host_needs(graph)
    features = functools.reduce(operator.or_, (need.feature for need in needs), NOTHING)
    return Inspection(
        format=description,
        totals=Scopes.of(graph.proto).totals(size),
        inputs=[_describe_tensor(tensor, shapes) for tensor in inputs[:MAX_LISTED]],
        input_count=len(inputs),
        likely_outputs=[_describe_tensor(tensor, shapes) for tensor in outputs[:MAX_LISTED]],
        likely_output_count=len(outputs),
        largest_weights=map(_describe_weight, weights),
        functions=ranked(functions)[:MAX_LISTED],
        devices=ranked(Counter(node.device for node in nodes if node.device))[:MAX_LISTED],
        unknown_ops=sorted({node.op for node in nodes if node.op_def is None}),
        needs=[
            Need(what=need.what, nodes=[n.label for n in found[:_NODES_LISTED]], count=len(found))
            for need, found in list(needs.items())[:MAX_LISTED]
        ],
        least_target=str(Target.least_with(features)),
    )


def _describe_tensor(tensor: Tensor, shapes: Shapes) -> TensorInfo:
    return TensorInfo(
        name=tensor.name,
        op=tensor.node.op,
        dtype=tensors.dtype_name(tensor.dtype),
        shape=tensors.format_shape(shapes[tensor]),
    )


def _describe_weight(node: Node) -> TensorInfo:
    dtype = node.proto.attr.get("dtype")
    return TensorInfo(
        name=node.label,
        op=node.op,
        dtype=tensors.dtype_name(dtype and dtype.type),
        shape=tensors.format_shape(tensors.weight_shape(node.proto)),
    )
