from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_BOOL

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.traits import VARIABLE_OPS
from graphwright_rewriters.passes.inference._flows import HandleGroup, handle_groups
from graphwright_rewriters.passes.inference._retype import retype
from graphwright_rewriters.passes.inference.prune import Prune
from graphwright_rewriters.rewriting import Builder, GraphPass, New, Rewriter, option
from graphwright_rewriters.support.limits import MAX_PROTO_BYTES


@dataclass(frozen=True)
class Freeze(GraphPass):
    """Turn the variables of a SavedModel or MetaGraph into constants of the same names.

    It first removes what the outputs do not need, the saver and the training ops included. Then it
    follows each resource or reference variable through calls, loops, branches and gathers. A
    variable that is still written, or that would take the graph past 2 GiB, stays a variable and
    keeps its value. Tables stay, with their initializers.

    A model that has been through this pass offers its signatures and nothing else. See
    [Deployment](deployment.md).
    """

    name = "freeze"
    needs_guards = True
    ends_training = True

    max_bytes: int = option(
        MAX_PROTO_BYTES - (256 << 20), "The most bytes of weights to put in the graph.", minimum=0
    )

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        Prune().apply(rewriter)
        if not graph.main.has_op(*VARIABLE_OPS):
            return

        def size(group: HandleGroup) -> int:
            return sum(
                graph.variables[v.name].nbytes for v in group.variables if v.name in graph.variables
            )

        for group in sorted(handle_groups(graph), key=size):
            refusal = group.refusal
            if any(variable.name not in graph.variables for variable in group.variables):
                refusal = refusal or "no checkpoint came with its value"
            elif not refusal and size(group) > self.max_bytes - graph.added_bytes[self.name]:
                refusal = f"it would take the graph's weights past {self.max_bytes:,} bytes"
            if refusal:
                for variable in group.variables:
                    rewriter.declined(variable, refusal)
            else:
                graph.added_bytes[self.name] += size(group)
                _freeze(group, rewriter)
                rewriter.changed("variables frozen", len(group.variables))


def _freeze(group: HandleGroup, rewriter: Rewriter) -> None:
    graph = rewriter.graph
    dtype = group.variables[0].attr("dtype")
    shapes = {graph.variables[variable.name].shape for variable in group.variables}
    shape = shapes.pop() if len(shapes) == 1 else None
    retype(group.tensors, dtype, shape, rewriter)
    for variable in group.variables:
        rewriter.replace(
            variable, Builder(variable).constant(graph.variables[variable.name], dtype)
        )
    for reader in filter(attrgetter("is_live"), group.readers):
        rewriter.replace(reader, _read_from_value(reader, dtype))


def _read_from_value(node: Node, dtype: int) -> New:
    build, value = Builder(node), node.inputs[0]
    match node.op:
        case "ReadVariableOp":
            return build.op("Identity", value, T=dtype)
        case "ResourceGather":
            axis = node.attr("batch_dims", 0)
            inputs = value, node.inputs[1], build.integers(axis, "axis")
            return build.op("GatherV2", *inputs, Tparams=dtype, batch_dims=axis)
        case "ResourceGatherNd":
            return build.op("GatherNd", *node.inputs, Tparams=dtype)
        case "VariableShape":
            return build.op("Shape", value, T=dtype, out_type=node.attr("out_type"))
        case "DisableCopyOnRead":
            return build.op("NoOp")
    return build.constant(np.array(True), DT_BOOL)
