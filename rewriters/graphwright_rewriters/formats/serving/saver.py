"""The checkpoint of a served model, and the ops by which a session restores and saves it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_STRING
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saver_pb2 import SaverDef

from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.serving.objects import ObjectGraph
from graphwright_rewriters.formats.state.checkpoint_files import OBJECT_GRAPH_KEY, write_checkpoint
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.edits import add_node
from graphwright_rewriters.graph.traits import VARIABLE_OPS
from graphwright_rewriters.graph.values import Array, write_constant

_STRING = AttrValue(type=DT_STRING)


def save_variables(graph: Graph, meta: MetaGraphDef, objects: ObjectGraph | None) -> Files:
    """Add a saver, and give the checkpoint's files by suffix. Without objects, keys are names."""
    values = remaining_variables(graph)
    keys = objects.keys if objects else {node: node.name for node in values}
    stored = {key: values[node] for node, key in keys.items()}
    if objects:
        stored[OBJECT_GRAPH_KEY] = np.array(objects.for_checkpoint(), object)
    if not stored:
        return {}
    _add_saver(graph, keys, meta)
    return write_checkpoint(stored)


def remaining_variables(graph: Graph) -> dict[Node, Array]:
    nodes = graph.main.with_op(*VARIABLE_OPS)
    return {node: graph.variables[node.name] for node in nodes if node.name in graph.variables}


def add_constant(graph: Graph, name: str, value: Array, dtype: int) -> Tensor:
    node = add_node(graph.main, "Const", name)
    write_constant(node, value, dtype)
    return Tensor(node)


def assign(variable: Node, value: Tensor) -> Node:
    dtype = AttrValue(type=variable.attr("dtype"))
    op, attrs = "Assign", {"T": dtype, "validate_shape": AttrValue(b=False)}
    if variable.op == "VarHandleOp":
        op, attrs = "AssignVariableOp", {"dtype": dtype}
    return add_node(
        variable.scope, op, f"{variable.name}/restore", [Tensor(variable), value], attrs
    )


def _add_saver(graph: Graph, keys: Mapping[Node, str], meta: MetaGraphDef) -> None:
    """A loader that finds a checkpoint runs the saver, so there is one even with no variables."""
    scope = graph.main
    default = [_strings(graph, "default", b"variables")]
    scalar = {"dtype": _STRING, "shape": AttrValue(shape={})}
    path = Tensor(add_node(scope, "PlaceholderWithDefault", "saver/path", default, scalar))
    assigns, writes = _add_transfers(path, keys, meta) if keys else ([], [])
    saved = add_node(scope, "Identity", "saver/saved", [path], {"T": _STRING}, controls=writes)
    restored = add_node(scope, "NoOp", "saver/restore_all", controls=assigns)
    meta.saver_def.filename_tensor_name = f"{path.name}:0"
    meta.saver_def.save_tensor_name = f"{saved.name}:0"
    meta.saver_def.restore_op_name = restored.name
    meta.saver_def.version = SaverDef.V2


def _add_transfers(
    path: Tensor, keys: Mapping[Node, str], meta: MetaGraphDef
) -> tuple[list[Node], list[Node]]:
    """Returns the ops that set the variables from the file, and those that write it."""
    scope = path.node.scope
    where = [
        path,
        _strings(scope.graph, "keys", [key.encode() for key in keys.values()]),
        _strings(scope.graph, "slices", [b""] * len(keys)),
    ]
    listed = {"dtypes": AttrValue(list={"type": [node.attr("dtype") for node in keys]})}
    restore = add_node(scope, "RestoreV2", "saver/read", where, listed)
    assigns, reads = [], []
    for port, node in enumerate(keys):
        is_resource = node.op == "VarHandleOp"
        op, key = ("ReadVariableOp", "dtype") if is_resource else ("Identity", "T")
        typed = {key: AttrValue(type=node.attr("dtype"))}
        reads.append(Tensor(add_node(scope, op, f"{node.name}/snapshot", [Tensor(node)], typed)))
        assigns.append(assign(node, Tensor(restore, port)))
        described = VariableDef(
            variable_name=f"{node.name}:0",
            initializer_name=assigns[-1].name,
            snapshot_name=f"{reads[-1].name}:0",
            is_resource=is_resource,
        )
        meta.collection_def["variables"].bytes_list.value.append(described.SerializeToString())
    return assigns, [add_node(scope, "SaveV2", "saver/write", [*where, *reads], listed)]


def _strings(graph: Graph, name: str, value: object) -> Tensor:
    return add_constant(graph, f"saver/{name}", np.array(value, object), DT_STRING)
