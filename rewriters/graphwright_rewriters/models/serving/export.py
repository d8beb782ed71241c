"""A MetaGraph cut down to what serves its signatures, or to one frozen graph."""

from __future__ import annotations

from collections.abc import MutableSequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.types_pb2 import DT_STRING
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.saver_pb2 import SaverDef

from graphwright_protos.errors import LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.execution.allowlist import is_listed
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.editing import add_node
from graphwright_rewriters.graph.storing import store_graph
from graphwright_rewriters.graph.tensors import shape_to_proto
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS, VARIABLE_OPS
from graphwright_rewriters.graph.values import Array, write_constant
from graphwright_rewriters.models.bundle import Bundle, names_in
from graphwright_rewriters.models.interface import keys, references
from graphwright_rewriters.models.state.checkpoint_files import write_checkpoint
from graphwright_rewriters.support.limits import MAX_PROTO_BYTES

_Bundle = TypeVar("_Bundle", bound=Bundle)


def to_frozen_graph(
    model: Bundle, graph: Graph, setup: list[Node], warnings: MutableSequence[str]
) -> GraphDef:
    """One GraphDef, in which one op sets up whatever state is left."""
    keys.name_nodes_by_keys(model, graph)
    values = _remaining_variables(graph)
    if sum(value.nbytes for value in values.values()) > MAX_PROTO_BYTES // 2:
        raise LimitError(
            ErrorReason.LIMIT_EXCEEDED,
            "The weights do not fit the 2 GiB of one graph. Write a SavedModel instead.",
        )
    assigns = [
        _assign(node, _constant(graph, f"{node.name}/saved", value, node.attr("dtype")))
        for node, value in values.items()
    ]
    if assigns or setup:
        init = add_node(graph.main, "NoOp", references.INIT_OP, controls=[*assigns, *setup])
        warnings.append(
            f"The graph keeps variables or tables. Run its op {init.name!r} once first."
        )
    assets = references.assets(model.meta)
    if any(not is_listed(node.op) for node in graph.main) and (
        paths := sorted({assets[name] for name in assets if graph.main.find_tensor(name)})
    ):
        warnings.append(f"The graph may read the assets {paths} from its working directory.")
    return store_graph(graph)


def to_served_model(
    model: _Bundle, graph: Graph, setup: list[Node], warnings: MutableSequence[str]
) -> _Bundle:
    """A model of the same kind with its signatures, its assets, and any variables that are left."""
    meta = MetaGraphDef(meta_info_def=model.meta.meta_info_def)
    meta.meta_info_def.ClearField("stripped_op_list")
    meta.meta_info_def.ClearField("function_aliases")
    _copy_signatures(model, graph, meta)
    files = {
        name: content for name, content in model.other_files.items() if name.startswith("assets")
    }
    for name, file_name in references.assets(model.meta).items():
        if graph.main.find_tensor(name):
            meta.asset_file_def.add(tensor_info={"name": name}, filename=file_name)
    # Without an op of its own to run, a loader would look for initializers that are gone.
    init = add_node(graph.main, "NoOp", references.INIT_OP, controls=setup)
    meta.collection_def[references.INIT_COLLECTIONS[0]].node_list.value.append(init.name)
    if values := _remaining_variables(graph):
        _add_saver(graph, list(values), meta)
        written = write_checkpoint({node.name: value for node, value in values.items()})
        files |= {model.checkpoint_prefix + suffix: content for suffix, content in written.items()}
    lost = "further training, its collections and its checkpoint"
    if model.meta.HasField("object_graph_def"):
        lost = "further training, and the Python objects, attributes and functions besides them"
    warnings.append(
        f"The model now offers only the signatures {sorted(meta.signature_def)}. Gone are {lost}."
    )
    container = None
    if model.saved_model is not None:
        container = SavedModel(saved_model_schema_version=1, meta_graphs=[{}])
        if len(model.saved_model.meta_graphs) > 1:
            warnings.append("The MetaGraphs with other tags are gone.")
    return replace(
        model,
        graph_def=store_graph(graph),
        meta=meta,
        saved_model=container,
        other_files=files,
        chosen_signatures=(),
    )


def _copy_signatures(model: Bundle, graph: Graph, meta: MetaGraphDef) -> None:
    inputs, outputs, shapes = set(graph.inputs), set(graph.outputs), Shapes.of(graph)
    for key, _, names in model.signatures:
        if not all(graph.main.find_tensor(name) in outputs for name in names):
            continue
        signature = meta.signature_def[key]
        signature.CopyFrom(model.meta.signature_def[key])
        for info in signature.outputs.values():
            _forget_row_lengths(info)
        for alias, info in list(signature.inputs.items()):
            tensors = [graph.main.find_tensor(name) for name in names_in(info)]
            if not inputs.issuperset(tensors):  # Its value has been pinned.
                del signature.inputs[alias]
                signature.defaults.pop(alias, None)
            elif (
                info.name
                and tensors[0]
                and tensors[0].node.op in PLACEHOLDER_OPS
                and (shape := shapes[tensors[0]])
            ):
                info.tensor_shape.CopyFrom(shape_to_proto(shape))
    if not meta.signature_def:
        described = [
            {
                keys.key_for(tensor): keys.describe(tensor, shapes)
                for tensor in tensors
                if tensor.dtype
            }
            for tensors in (graph.inputs, graph.outputs)
        ]
        made = SignatureDef(
            inputs=described[0], outputs=described[1], method_name="tensorflow/serving/predict"
        )
        meta.signature_def[keys.DEFAULT_SIGNATURE].CopyFrom(made)


def _forget_row_lengths(info: TensorInfo) -> None:
    """The loader for this layout fails on a ragged output whose rows have a known length."""
    spec = info.composite_tensor.type_spec
    if spec.type_spec_class == spec.RAGGED_TENSOR_SPEC:
        shape, _, ragged_rank, *_ = spec.type_state.tuple_value.values
        for dimension in shape.tensor_shape_value.dim[: ragged_rank.int64_value + 1]:
            dimension.size = -1


def _remaining_variables(graph: Graph) -> dict[Node, Array]:
    nodes = graph.main.with_op(*VARIABLE_OPS)
    return {node: graph.variables[node.name] for node in nodes if node.name in graph.variables}


def _constant(graph: Graph, name: str, value: Array, dtype: int) -> Tensor:
    node = add_node(graph.main, "Const", name)
    write_constant(node, value, dtype)
    return Tensor(node)


def _assign(variable: Node, value: Tensor) -> Node:
    dtype = AttrValue(type=variable.attr("dtype"))
    op, attrs = "Assign", {"T": dtype, "validate_shape": AttrValue(b=False)}
    if variable.op == "VarHandleOp":
        op, attrs = "AssignVariableOp", {"dtype": dtype}
    return add_node(
        variable.scope, op, f"{variable.name}/restore", [Tensor(variable), value], attrs
    )


def _add_saver(graph: Graph, variables: list[Node], meta: MetaGraphDef) -> None:
    """Add the ops that save and restore these variables, under their own names."""
    scope, dtypes = graph.main, [node.attr("dtype") for node in variables]

    def strings(name: str, value: object) -> Tensor:
        return _constant(graph, f"saver/{name}", np.array(value, object), DT_STRING)

    string_type = AttrValue(type=DT_STRING)
    default = [strings("default", b"variables")]
    path = Tensor(
        add_node(
            scope,
            "PlaceholderWithDefault",
            "saver/path",
            default,
            {"dtype": string_type, "shape": AttrValue(shape={})},
        )
    )
    where = [
        path,
        strings("keys", [node.name.encode() for node in variables]),
        strings("slices", [b""] * len(variables)),
    ]
    listed = {"dtypes": AttrValue(list={"type": dtypes})}
    restore = add_node(scope, "RestoreV2", "saver/read", where, listed)
    assigns, reads = [], []
    for port, (node, dtype) in enumerate(zip(variables, dtypes, strict=True)):
        is_resource = node.op == "VarHandleOp"
        op, key = ("ReadVariableOp", "dtype") if is_resource else ("Identity", "T")
        reads.append(
            Tensor(
                add_node(
                    scope, op, f"{node.name}/snapshot", [Tensor(node)], {key: AttrValue(type=dtype)}
                )
            )
        )
        assigns.append(_assign(node, Tensor(restore, port)))
        described = VariableDef(
            variable_name=f"{node.name}:0",
            initializer_name=assigns[-1].name,
            snapshot_name=f"{reads[-1].name}:0",
            is_resource=is_resource,
        )
        meta.collection_def["variables"].bytes_list.value.append(described.SerializeToString())
    write = add_node(scope, "SaveV2", "saver/write", [*where, *reads], listed)
    meta.saver_def.filename_tensor_name = f"{path.name}:0"
    meta.saver_def.save_tensor_name = (
        add_node(
            scope, "Identity", "saver/saved", [path], {"T": string_type}, controls=[write]
        ).name
        + ":0"
    )
    meta.saver_def.restore_op_name = add_node(
        scope, "NoOp", "saver/restore_all", controls=assigns
    ).name
    meta.saver_def.version = SaverDef.V2
