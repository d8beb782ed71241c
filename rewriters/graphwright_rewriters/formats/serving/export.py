"""Export for serving: a MetaGraph cut down to its signatures, or to one frozen graph."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence
from dataclasses import replace
from typing import TypeVar

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_protos.errors import LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.formats.bundle import Bundle, names_in
from graphwright_rewriters.formats.interface import keys, references
from graphwright_rewriters.formats.serving import warm_up
from graphwright_rewriters.formats.serving.layout import LayoutError, ObjectLayout, lay_out
from graphwright_rewriters.formats.serving.saver import (
    add_constant,
    assign,
    remaining_variables,
    save_variables,
)
from graphwright_rewriters.formats.serving.unshare import separate_twins
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.edits import add_node
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.graph.tensors import shape_to_proto
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.isolation.allowlist import is_listed
from graphwright_rewriters.support.limits import MAX_PROTO_BYTES
from graphwright_rewriters.support.saved_files import belongs_to_graph, is_loaded

_Bundle = TypeVar("_Bundle", bound=Bundle)


def to_frozen_graph(
    model: Bundle, graph: Graph, setup: list[Node], warnings: MutableSequence[str]
) -> GraphDef:
    """One GraphDef, in which one op sets up whatever state is left."""
    separate_twins(graph)
    keys.name_nodes_by_keys(model, graph)
    values = remaining_variables(graph)
    if sum(value.nbytes for value in values.values()) > MAX_PROTO_BYTES // 2:
        raise LimitError(
            ErrorReason.LIMIT_EXCEEDED,
            "The weights do not fit the 2 GiB of one graph. Write a SavedModel instead.",
        )
    assigns = [
        assign(node, add_constant(graph, f"{node.name}/saved", value, node.attr("dtype")))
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
    model: _Bundle,
    graph: Graph,
    setup: list[Node],
    calls: Mapping[str, str],
    warnings: MutableSequence[str],
) -> _Bundle:
    """A model of the same kind with its signatures, its files, and any variables that are left.

    `calls` has the node that ran each signature with no outputs, before the passes.
    """
    meta = MetaGraphDef(meta_info_def=model.meta.meta_info_def)
    meta.meta_info_def.ClearField("stripped_op_list")
    meta.meta_info_def.ClearField("function_aliases")
    _copy_signatures(model, graph, meta)
    stale = [name for name in model.other_files if belongs_to_graph(name)]
    # A `.meta` file's checkpoint goes by another name.
    files = {
        name: content
        for name, content in model.other_files.items()
        if name not in stale and (model.saved_model is not None or name.startswith("assets/"))
    }
    requests = files.get(warm_up.FILE_NAME)
    if requests is not None and (misfit := warm_up.misfit(requests, meta.signature_def)):
        del files[warm_up.FILE_NAME]
        warnings.append(
            f"The model's own {warm_up.FILE_NAME} is left out, or TensorFlow Serving would not "
            f"load the result: {misfit}. `warm_up` writes one from `check.samples`."
        )
    for name, file_name in references.assets(model.meta).items():
        if graph.main.find_tensor(name):
            meta.asset_file_def.add(tensor_info={"name": name}, filename=file_name)
    # Without an op of its own to run, a loader would look for initializers that are gone.
    init = add_node(graph.main, "NoOp", references.INIT_OP, controls=setup)
    meta.collection_def[references.INIT_COLLECTIONS[0]].node_list.value.append(init.name)
    effects = {key: node for key, name in calls.items() if (node := graph.main.get(name))}
    layout = _layout(graph, meta, init, effects, warnings) if graph.gets_checkpoint else None
    separate_twins(graph)
    written = save_variables(graph, meta, layout.objects if layout else None)
    files |= {model.checkpoint_prefix + suffix: content for suffix, content in written.items()}
    graph_def = store_graph(graph)
    graph_def.library.function.extend(layout.functions if layout else ())
    gone = [name for name in stale if not (written and is_loaded(name))]
    lost = "further training, its collections and its checkpoint"
    if model.meta.HasField("object_graph_def"):
        lost = "further training, and the Python objects, attributes and functions besides them"
    warnings.append(
        f"The model now offers only the signatures {sorted(meta.signature_def)}. Gone are {lost}."
        + (f" {left_out(gone)}" if gone else "")
    )
    container = None
    if model.saved_model is not None:
        container = SavedModel(saved_model_schema_version=1, meta_graphs=[{}])
        if len(model.saved_model.meta_graphs) > 1:
            warnings.append("The MetaGraphs with other tags are gone.")
    return replace(
        model,
        graph_def=graph_def,
        meta=meta,
        saved_model=container,
        other_files=files,
        chosen_signatures=(),
    )


def left_out(stale: list[str]) -> str:
    return f"These files describe the old graph, and are left out: {', '.join(sorted(stale))}."


def _layout(
    graph: Graph,
    meta: MetaGraphDef,
    init: Node,
    effects: Mapping[str, Node],
    warnings: MutableSequence[str],
) -> ObjectLayout | None:
    try:
        return lay_out(graph, meta, init, effects)
    except LayoutError as error:
        warnings.append(
            f"The model is in TensorFlow 1's layout, which `tf.saved_model.load` is slower to "
            f"open, since {error}."
        )
    for signature in meta.signature_def.values():
        for info in signature.outputs.values():
            _forget_row_lengths(info)
    return None


def _copy_signatures(model: Bundle, graph: Graph, meta: MetaGraphDef) -> None:
    inputs, outputs, shapes = set(graph.inputs), set(graph.outputs), Shapes.of(graph)
    for key, _, names in model.signatures:
        if not all(graph.main.find_tensor(name) in outputs for name in names):
            continue
        signature = meta.signature_def[key]
        signature.CopyFrom(model.meta.signature_def[key])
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
        meta.signature_def[keys.DEFAULT_SIGNATURE].CopyFrom(keys.signature_of(model, graph))


def _forget_row_lengths(info: TensorInfo) -> None:
    """The loader for TensorFlow 1's layout fails on ragged rows of a known length."""
    spec = info.composite_tensor.type_spec
    if spec.type_spec_class == spec.RAGGED_TENSOR_SPEC:
        shape, _, ragged_rank, *_ = spec.type_state.tuple_value.values
        for dimension in shape.tensor_shape_value.dim[: ragged_rank.int64_value + 1]:
            dimension.size = -1
