"""Files that TensorFlow's own loaders may be given, to time a model or to convert it.

A loader imports every function and runs what the model tells it to, so the whole model has to be
on the allowlist. Its saver and the readers of its vocabularies are not, and are made harmless.
The files work in the working directory alone. Only a process that can be lost makes them.
"""

from __future__ import annotations

import secrets
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_STRING
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats.bundle import SAVED_CHECKPOINT, Bundle
from graphwright_rewriters.formats.files.encoding import encode
from graphwright_rewriters.formats.files.folder import Files, assets_among
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.formats.serving.saver import save_variables
from graphwright_rewriters.formats.state.checkpoint import read_checkpoint
from graphwright_rewriters.formats.state.embed import ASSET_READERS, embed_assets, embed_tables
from graphwright_rewriters.formats.wrap import as_bundle, setup_names
from graphwright_rewriters.graph import Graph, Node, Tensor, Use, edits
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.graph.traits import RESTORE_OPS, SAVE_OPS, VARIABLE_OPS
from graphwright_rewriters.graph.values import write_constant
from graphwright_rewriters.isolation.allowlist import is_allowed
from graphwright_rewriters.isolation.screen import reset_call_settings
from graphwright_rewriters.isolation.stablehlo import MODULE_OP, obstacle_in
from graphwright_rewriters.support import buffers

META_GRAPH = "model.meta"
SETUP_COLLECTION = references.INIT_COLLECTIONS[0]


def disarmed_saved_model(model: SavedModelFolder) -> Files:
    """With the chosen MetaGraph alone."""
    model = model.copy()
    with model.open() as graph:
        _disarm(graph, model)
    files = {SAVED_CHECKPOINT + end: file for end, file in model.checkpoint_files.items()}
    return replace(
        model,
        name="saved_model.pb",
        form=Form.FORM_BINARY,
        saved_model=SavedModel(saved_model_schema_version=1, meta_graphs=[{}]),
        other_files={**files, **assets_among(model.other_files)},
    ).save(Form.FORM_UNSPECIFIED)


def disarmed_meta_graph(model: GraphModel) -> Files:
    """For a session: with a saver of its own, and a collection of the ops to run after that."""
    bundle, meta = as_bundle(model).copy(), MetaGraphDef()
    with bundle.open() as graph:
        restored = read_checkpoint(graph, bundle)
        graph.variables = restored.variables
        filling = [*_initializers(graph), *embed_tables(graph, restored.tables)]
        setup = [*(node.name for node in filling), *setup_names(graph, bundle)]
        checkpoint = save_variables(graph, meta, None)
        _disarm(graph, bundle)
    meta.collection_def[SETUP_COLLECTION].node_list.value[:] = setup
    meta.graph_def.CopyFrom(bundle.graph_def)
    files = {SAVED_CHECKPOINT + end: file for end, file in checkpoint.items()}
    return {META_GRAPH: encode(meta, Form.FORM_BINARY, bundle.weights), **files}


def write_here(files: Files) -> None:
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with Path(name).open("wb") as file:
            file.writelines(buffers.chunks(content))


def _initializers(graph: Graph) -> list[Node]:
    """Those of the variables that have no stored values."""
    unset = (n for n in graph.main.with_op(*VARIABLE_OPS) if n.name not in graph.variables)
    return list(filter(None, (graph.main.get(f"{node.name}/Assign") for node in unset)))


def _disarm(graph: Graph, model: Bundle) -> None:
    embed_assets(graph, references.assets(model.meta), model.other_files)
    for scope in graph.all_scopes():
        for node in scope:
            is_kernel = node.is_well_formed and node.op not in graph.functions
            if is_kernel and node.op in SAVE_OPS:
                edits.redefine(node, "NoOp", [])
            elif is_kernel and node.op in RESTORE_OPS:
                _read_own_checkpoint(node)
            elif not is_allowed(node) and (node.op != MODULE_OP or obstacle_in(node)):
                raise _forbidden(node)
            node.proto.device = ""
            reset_call_settings(node.proto, as_deployed=True)
    # `SymbolicGradient` would run whatever op one of these names.
    gradients = graph.proto.library.gradient
    for index in reversed(range(len(gradients))):
        if gradients[index].gradient_func not in graph.functions:
            del gradients[index]
    store_graph(graph)


def _read_own_checkpoint(restore: Node) -> None:
    # Nothing in the model can know this name, and so have another path fed to it.
    path = edits.add_node(restore.scope, "Const", f"checkpoint_{secrets.token_hex(8)}")
    write_constant(path, np.array(SAVED_CHECKPOINT.encode(), object), DT_STRING)
    edits.set_input(Use(restore, 0), Tensor(path))


def _forbidden(node: Node) -> InvalidInputError:
    kind = "is never run" if node.op_def else "is not a known op"
    advice = "If the outputs do not need it, first rewrite with `-p inference --outputs ...`"
    if node.op in ASSET_READERS:
        advice = "The file that it reads has to come with the model, as an asset"
    return InvalidInputError(
        ErrorReason.FORBIDDEN_OP,
        f"The node {node.label!r} is a {node.op}, which {kind}, and only a model that is wholly "
        f"on the allowlist is timed or converted. {advice}.",
    )
