"""A MetaGraph with its checkpoint, alone or inside a SavedModel."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Choice, ErrorReason, Form
from graphwright_rewriters.formats.encoding import Source, encode, is_misread
from graphwright_rewriters.formats.graphdef import GraphModel, Signature
from graphwright_rewriters.support.suggest import did_you_mean

MAIN_FILES = ("saved_model.pb", "saved_model.pbtxt")
# These name an op to run, and are not for callers.
OP_SIGNATURES = ("__saved_model_init_op", "__saved_model_train_op")

CHECKPOINT_FOLDER = "checkpoint/"
"""Where a request puts a checkpoint that is not named after its graph."""

# What follows a checkpoint's prefix in the name of one of its files, in either format.
_CHECKPOINT_SUFFIX = re.compile(r"\.index|\.data-\d{5}-of-\d{5}|-\d{5}-of-\d{5}|")
_CHECKPOINT_FILE = re.compile(rf"(.+?)({_CHECKPOINT_SUFFIX.pattern})", re.DOTALL)
_TEXT_KINDS = {b"meta_graphs": SavedModel, b"graph_def": MetaGraphDef}
_TEXT_FIELD = re.compile(rb"^(?:\xef\xbb\xbf)?(meta_graphs|graph_def):? *[{<]", re.MULTILINE)


@dataclass(frozen=True)
class MetaGraphModel(GraphModel):
    meta: MetaGraphDef = field(default_factory=MetaGraphDef)
    """The chosen MetaGraph, without its graph."""
    saved_model: SavedModel | None = None
    """The SavedModel that it is in, if any, with an empty MetaGraph in its place."""
    other_files: Mapping[str, bytes] = field(default_factory=dict)
    chosen_signatures: tuple[str, ...] = ()
    requested_keys: tuple[str, ...] = ()
    """The keys by which the request named inputs and outputs."""
    given_checkpoint: str = ""
    """The prefix of a checkpoint that the request gave beside the graph."""
    is_graph_def: bool = False
    """Whether it came as a GraphDef and a checkpoint, so that `meta` says nothing."""

    @property
    def description(self) -> str:
        if self.is_graph_def:
            return f"{super().description} with a checkpoint"
        if self.saved_model is None:
            return "MetaGraph" + " with a checkpoint" * bool(self.checkpoint_files)
        version = 2 if self.meta.HasField("object_graph_def") else 1
        tags = ", ".join(self.meta.meta_info_def.tags)
        return f"TensorFlow {version} SavedModel (tags: {tags})"

    @property
    def signatures(self) -> list[Signature]:
        return [
            Signature(key, tensor_names(signature.inputs), tensor_names(signature.outputs))
            for key, signature in sorted(self.meta.signature_def.items())
            if key not in OP_SIGNATURES and key in (self.chosen_signatures or [key])
        ]

    @property
    def input_aliases(self) -> dict[str, list[str]]:
        """For each name that a chosen signature gives an input, the tensors that have it."""
        aliases: dict[str, list[str]] = {}
        for key, _, _ in self.signatures:
            for alias, info in sorted(self.meta.signature_def[key].inputs.items()):
                name = info.name.removesuffix(":0")
                if name and name not in aliases.setdefault(alias, []):
                    aliases[alias].append(name)
        return aliases

    @property
    def checkpoint_prefix(self) -> str:
        return (
            self.name.removesuffix(".meta") if self.saved_model is None else "variables/variables"
        )

    @property
    def checkpoint_title(self) -> str:
        """The prefix as its owner knows it."""
        return self.given_checkpoint or self.checkpoint_prefix

    @property
    def checkpoint_files(self) -> dict[str, bytes]:
        """The checkpoint's files, by what follows its prefix."""
        prefix = self.checkpoint_prefix
        return {
            name.removeprefix(prefix): content
            for name, content in self.other_files.items()
            if name.startswith(prefix) and _CHECKPOINT_SUFFIX.fullmatch(name.removeprefix(prefix))
        }

    def save(self, form: Form.ValueType) -> dict[str, bytes]:
        message: Any = MetaGraphDef()
        meta = message
        if self.saved_model is not None:
            message = SavedModel()
            message.CopyFrom(self.saved_model)
            meta = next(meta for meta in message.meta_graphs if not meta.ListFields())
        meta.CopyFrom(self.meta)
        meta.graph_def.CopyFrom(self.graph_def)
        # A `.meta` goes on reading its vocabularies from where they lie.
        files = {
            name: content
            for name, content in self.other_files.items()
            if self.saved_model is not None or not name.startswith("assets/")
        }
        return {self.name: encode(message, self.form), **files}


def main_file(files: Mapping[str, bytes]) -> str:
    """Of several files, the one that holds the graph."""
    for name in files:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or str(path) != name or "\0" in name:
            raise InvalidInputError(
                ErrorReason.MALFORMED_MODEL,
                f"The file name {name!r} is not a plain path inside the model's folder.",
            )
    found = [name for name in MAIN_FILES if name in files][:1]
    if not found and any(name.startswith(CHECKPOINT_FOLDER) for name in files):
        found = [name for name in files if not name.startswith((CHECKPOINT_FOLDER, "assets/"))]
    found = found or [name for name in files if name.endswith(".meta")]
    if len(found) != 1:
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"The model has {len(files)} files, but no saved_model.pb and no one .meta file.",
        )
    return found[0]


def load(source: Source, others: Mapping[str, bytes], choice: Choice) -> MetaGraphModel | None:
    """The model whose graph is in this file, or None if the file is of another kind."""
    message = _parse(source, must=bool(others))
    if message is None:
        return None
    is_saved_model = isinstance(message, SavedModel)
    chosen = _choose(message, choice, source.name) if is_saved_model else message
    graph_def, meta = GraphDef(), MetaGraphDef()
    graph_def.CopyFrom(chosen.graph_def)
    chosen.ClearField("graph_def")
    meta.CopyFrom(chosen)
    chosen.Clear()
    known = [key for key in sorted(meta.signature_def) if key not in OP_SIGNATURES]
    for key in choice.signatures:
        if key not in known:
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                f"{source.name} has no signature {key!r}.{did_you_mean(key, known)} "
                f"It has: {known}.",
            )
    # A fresh message, since a cleared one still holds on to the graph's memory.
    container = SavedModel.FromString(message.SerializeToString()) if is_saved_model else None
    return MetaGraphModel(
        graph_def, source.name, source.form, meta, container, others, tuple(choice.signatures)
    )


def with_checkpoint(model: GraphModel, others: Mapping[str, bytes]) -> MetaGraphModel:
    """A GraphDef or a MetaGraph, with the checkpoint and the vocabularies that came beside it."""
    given = (
        name.removeprefix(CHECKPOINT_FOLDER)
        for name in others
        if name.startswith(CHECKPOINT_FOLDER)
    )
    parts = [match for name in given if (match := _CHECKPOINT_FILE.fullmatch(name))]
    if len({part[1] for part in parts}) != 1:
        raise InvalidInputError(
            ErrorReason.MALFORMED_MODEL, f"{CHECKPOINT_FOLDER} must hold one checkpoint's files."
        )
    if isinstance(model, MetaGraphModel):
        model = replace(model, name=f"{model.name.removesuffix('.meta')}.meta")
    else:
        model = MetaGraphModel(model.graph_def, model.name, model.form, is_graph_def=True)
    files = {
        model.checkpoint_prefix + part[2]: others[CHECKPOINT_FOLDER + part[0]] for part in parts
    }
    files |= {name: content for name, content in others.items() if name.startswith("assets/")}
    return replace(model, other_files=files, given_checkpoint=parts[0][1])


def tensor_names(infos: Mapping[str, TensorInfo]) -> list[str]:
    return [name for key in sorted(infos) for name in names_in(infos[key])]


def names_in(info: TensorInfo) -> Iterator[str]:
    """The tensors that make up a dense, sparse or ragged value."""
    if info.name:
        yield info.name
    yield from (name for _, name in info.coo_sparse.ListFields())
    for component in info.composite_tensor.components:
        yield from names_in(component)


def _parse(source: Source, *, must: bool) -> Any:
    if source.is_text:
        match = _TEXT_FIELD.search(source.content)
        if match:
            return source.parse(_TEXT_KINDS[match[1]])
    else:
        for kind in (SavedModel, MetaGraphDef):
            try:
                message = source.parse(kind)
            except InvalidInputError:
                continue
            metas = message.meta_graphs if kind is SavedModel else [message]
            if not is_misread(message) and any(meta.graph_def.node for meta in metas):
                return message
    if must:
        raise source.malformed(
            "not a valid SavedModel or MetaGraph. It is cut short, damaged, or another kind of "
            "file. Export or copy the model again."
        )
    return None


def _choose(saved_model: SavedModel, choice: Choice, name: str) -> MetaGraphDef:
    metas = [meta for meta in saved_model.meta_graphs if meta.ListFields()]
    if len(metas) == 1 and not choice.tags:
        return metas[0]
    wanted = set(choice.tags or ["serve"])
    for meta in metas:
        if set(meta.meta_info_def.tags) == wanted:
            return meta
    offered = "; ".join(",".join(meta.meta_info_def.tags) for meta in metas)
    raise InvalidInputError(
        ErrorReason.INVALID_OPTION,
        f"{name} has no MetaGraph tagged {','.join(sorted(wanted))!r}. "
        f"Give --tags as one of: {offered!r}.",
    )
