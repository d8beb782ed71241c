"""Any graph as a SavedModel, which is what TensorFlow's converter takes."""

from __future__ import annotations

from dataclasses import replace

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.analysis.tables import table_initializers
from graphwright_rewriters.formats.bundle import SAVED_CHECKPOINT, Bundle
from graphwright_rewriters.formats.files.folder import assets_among
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.formats.meta_graph import MetaGraphModel
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.formats.state.embed import embed_assets
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.rewriting import Builder, Rewriter


def as_bundle(model: GraphModel) -> MetaGraphModel:
    if isinstance(model, MetaGraphModel):
        return model
    return MetaGraphModel(model.graph_def, model.weights, model.name, model.form)


def as_saved_model(model: GraphModel) -> SavedModelFolder:
    """One that was not a SavedModel gets its saver and any missing signature by being frozen."""
    if isinstance(model, SavedModelFolder):
        return model
    bundle, meta = as_bundle(model), MetaGraphDef()
    meta.CopyFrom(bundle.meta)
    meta.meta_info_def.tags[:] = ["serve"]
    meta.meta_info_def.ClearField("tensorflow_version")  # The loader trips on the oldest ones.
    with model.open() as graph:
        if names := setup_names(graph, bundle):
            meta.collection_def[references.INIT_COLLECTIONS[0]].node_list.value[:] = names
    checkpoint = {SAVED_CHECKPOINT + end: file for end, file in bundle.checkpoint_files.items()}
    return SavedModelFolder(
        *(model.graph_def, model.weights, model.name, Form.FORM_BINARY),
        meta=meta,
        saved_model=SavedModel(saved_model_schema_version=1, meta_graphs=[{}]),
        other_files={**assets_among(bundle.other_files), **checkpoint},
        chosen_signatures=bundle.chosen_signatures,
        given_checkpoint=bundle.checkpoint_title,
    )


def with_assets_inside(model: SavedModelFolder) -> SavedModelFolder:
    """For freezing. Otherwise the converter leaves a vocabulary's table empty, and says nothing."""
    if not (assets := references.assets(model.meta)):
        return model
    model, meta = model.copy(), MetaGraphDef()
    with model.open() as graph:
        embed_assets(graph, assets, model.other_files)
        for path in filter(None, map(graph.main.find_tensor, assets)):
            _bypass_variables(path, Rewriter(graph, sweeps=False))
        store_graph(graph)
    meta.CopyFrom(model.meta)
    meta.ClearField("asset_file_def")
    meta.collection_def.pop(references.ASSET_COLLECTION, None)
    return replace(model, meta=meta)


def _bypass_variables(path: Tensor, rewriter: Rewriter) -> None:
    """TensorFlow 2 keeps an asset's path in a variable, and the converter drops what uses one."""
    for assign in [use.node for use in path.uses if use.node.op == "AssignVariableOp"]:
        others = [use.node for use in assign.inputs[0].uses if use.node is not assign]
        if all(node.op in ("ReadVariableOp", "VarIsInitializedOp") for node in others):
            for read in (node for node in others if node.op == "ReadVariableOp"):
                rewriter.reset(read, Builder(read).op("Identity", path))
            rewriter.reset(assign, Builder(assign).op("NoOp"))


def setup_names(graph: Graph, model: Bundle) -> list[str]:
    """The ops that whoever loads the model runs, once its variables are restored."""
    if names := references.setup_ops(model.meta):
        return names
    if graph.main.get(references.INIT_OP):
        return [references.INIT_OP]
    lookups = dict.fromkeys(node for node in graph.main if node.op.startswith("LookupTableFind"))
    return [node.name for node in table_initializers(graph, lookups)]
