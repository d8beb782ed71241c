"""A guess at which tensors are a graph's results."""

from __future__ import annotations

import re

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_rewriters.analysis.savers import saver_nodes
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.interface import results_of, unconsumed
from graphwright_rewriters.graph.traits import EXIT_OPS, PLACEHOLDER_OPS, SWITCH_OPS, VARIABLE_OPS

# Building a graph leaves many of these unconsumed, and nobody fetches them.
_LEFTOVER_OPS = frozenset(
    {"Const", "IsVariableInitialized", "VarIsInitializedOp", "ReadVariableOp"}
    | {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "TensorArraySizeV3"}
    | {*PLACEHOLDER_OPS, *VARIABLE_OPS, *SWITCH_OPS}
)


def likely_outputs(graph: Graph) -> list[Tensor]:
    """The unconsumed tensors, without savers and leftovers unless there is nothing else."""
    ends = [node for node in unconsumed(graph) if output_count(node) != 0]
    saving = saver_nodes(graph)
    likely = [node for node in ends if node not in saving and not is_leftover(node)]
    retvals = [tensor for node in graph.main.with_op("_Retval") for tensor in node.inputs]
    return retvals or [tensor for node in likely or ends for tensor in results_of(node)]


def is_leftover(node: Node) -> bool:
    """Whether an unconsumed node is likely a by-product of building the graph."""
    if Tensor(node).dtype in (DT_RESOURCE, DT_VARIANT):
        return True
    if node.op == "Assign":
        return re.search(r"/Assign(_\d+)?$", node.name) is not None
    if node.op in EXIT_OPS:
        return any(other.uses or other.control_users for other in _exits_of_same_loop(node))
    if node.op == "Identity" and node.inputs:
        return node.inputs[0].node.op in (*SWITCH_OPS, *VARIABLE_OPS)
    return node.op in _LEFTOVER_OPS or node.op.endswith("Summary")


def _exits_of_same_loop(exit_node: Node) -> list[Node]:
    conditions = (t.node for switch, _ in exit_node.inputs for t in switch.inputs[1:])
    switches = (use.node for condition in conditions for use in condition.uses)
    return [use.node for switch in switches for use in switch.uses if use.node.op in EXIT_OPS]
