"""Files that TensorFlow's own loaders may be given, to verify, time or convert a model.

A loader imports every function and runs what the model tells it to, so the whole model has to be
on the allowlist. Its saver and the readers of its vocabularies are not, and are made harmless.
The files work in the working directory alone. Only a process that can be lost makes them.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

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
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.traits import VARIABLE_OPS
from graphwright_rewriters.isolation.sanitize import sanitize_whole
from graphwright_rewriters.support import buffers

META_GRAPH = "model.meta"
SETUP_COLLECTION = references.INIT_COLLECTIONS[0]


def safe_saved_model(model: SavedModelFolder) -> Files:
    """With the chosen MetaGraph alone."""
    model = model.copy()
    with model.open() as graph:
        _sanitize(graph, model)
    files = {SAVED_CHECKPOINT + end: file for end, file in model.checkpoint_files.items()}
    return replace(
        model,
        name="saved_model.pb",
        form=Form.FORM_BINARY,
        saved_model=SavedModel(saved_model_schema_version=1, meta_graphs=[{}]),
        other_files={**files, **assets_among(model.other_files)},
    ).save(Form.FORM_UNSPECIFIED)


def safe_meta_graph(model: GraphModel) -> Files:
    """For a session: with a saver of its own, and a collection of the ops to run after that."""
    bundle, meta = as_bundle(model).copy(), MetaGraphDef()
    with bundle.open() as graph:
        restored = read_checkpoint(graph, bundle)
        graph.variables = restored.variables
        filling = [*_initializers(graph), *embed_tables(graph, restored.tables)]
        setup = [*(node.name for node in filling), *setup_names(graph, bundle)]
        checkpoint = save_variables(graph, meta, None)
        _sanitize(graph, bundle)
    meta.collection_def[SETUP_COLLECTION].node_list.value[:] = setup
    meta.graph_def.CopyFrom(bundle.graph_def)
    files = {SAVED_CHECKPOINT + end: file for end, file in checkpoint.items()}
    return {META_GRAPH: encode(meta, Form.FORM_BINARY, bundle.weights), **files}


def write_files(files: Files, folder: Path = Path()) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.writelines(buffers.chunks(content))


def _initializers(graph: Graph) -> list[Node]:
    """Those of the variables that have no stored values."""
    unset = (n for n in graph.main.with_op(*VARIABLE_OPS) if n.name not in graph.variables)
    return list(filter(None, (graph.main.get(f"{node.name}/Assign") for node in unset)))


def _sanitize(graph: Graph, model: Bundle) -> None:
    embed_assets(graph, references.assets(model.meta), model.other_files)
    if culprit := sanitize_whole(graph, SAVED_CHECKPOINT):
        raise _forbidden(culprit)


def _forbidden(node: Node) -> InvalidInputError:
    kind = "is never run" if node.op_def else "is not a known op"
    advice = (
        "If the outputs do not need it, first rewrite with `pipeline='inference'` and `outputs`"
    )
    if node.op in ASSET_READERS:
        advice = "The file that it reads has to come with the model, as an asset"
    return InvalidInputError(
        ErrorReason.FORBIDDEN_OP,
        f"The node {node.label!r} is a {node.op}, which {kind}, and only a model that is wholly "
        f"on the allowlist is timed or converted. {advice}.",
    )
