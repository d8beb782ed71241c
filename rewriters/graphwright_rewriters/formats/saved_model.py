"""A SavedModel: a folder with MetaGraphs, their checkpoint and their assets."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats.files.encoding import Source, encode
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.meta_graph import MetaGraphModel, parse_holder
from graphwright_rewriters.formats.model import Model
from graphwright_rewriters.options import Options


@dataclass(frozen=True)
class SavedModelFolder(MetaGraphModel):
    """One of its MetaGraphs is the model. The others are carried along."""

    precedence = 20

    @classmethod
    def read(cls, source: Source, others: Files, options: Options) -> Model | None:
        if not (parsed := parse_holder(source, SavedModel)):
            return None
        message, weights = parsed
        chosen = _choose(message, options, source.name)
        model = cls._take_apart(chosen, weights, source, others, options)
        # A fresh message, since a cleared one still holds on to the graph's memory.
        return replace(model, saved_model=SavedModel.FromString(message.SerializeToString()))

    @property
    def description(self) -> str:
        version = 2 if self.meta.HasField("object_graph_def") else 1
        tags = ", ".join(self.meta.meta_info_def.tags)
        return f"TensorFlow {version} SavedModel (tags: {tags})"

    @property
    def files_nearby(self) -> Files:
        return {}

    def save(self, form: Form.ValueType) -> Files:
        message = SavedModel()
        message.CopyFrom(self.saved_model)
        self._assemble(next(meta for meta in message.meta_graphs if not meta.ListFields()))
        return {self.name: encode(message, self.form, self.weights), **self.other_files}


def _choose(saved_model: SavedModel, options: Options, name: str) -> MetaGraphDef:
    metas = [meta for meta in saved_model.meta_graphs if meta.ListFields()]
    if len(metas) == 1 and not options.tags:
        return metas[0]
    wanted = set(options.tags or ["serve"])
    for meta in metas:
        if set(meta.meta_info_def.tags) == wanted:
            return meta
    offered = "; ".join(",".join(meta.meta_info_def.tags) for meta in metas)
    raise InvalidInputError(
        ErrorReason.INVALID_OPTION,
        f"{name} has no MetaGraph tagged {','.join(sorted(wanted))!r}. "
        f"Give `tags` as one of: {offered!r}.",
    )
