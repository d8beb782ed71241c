"""What a MetaGraph and a SavedModel both consist of: a graph, its description, and files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_rewriters.formats.files.folder import CHECKPOINT_SUFFIX, Files
from graphwright_rewriters.graph.weights import Weights

# These name an op to run, and are not for callers.
OP_SIGNATURES = ("__saved_model_init_op", "__saved_model_train_op")
SAVED_CHECKPOINT = "variables/variables"


class Signature(NamedTuple):
    """One way in which callers run a graph."""

    key: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Bundle:
    graph_def: GraphDef
    weights: Weights
    name: str
    _: KW_ONLY
    meta: MetaGraphDef = field(default_factory=MetaGraphDef)
    """The chosen MetaGraph, without its graph."""
    saved_model: SavedModel | None = None
    """The SavedModel that it is in, if any, with an empty MetaGraph in its place."""
    other_files: Files = field(default_factory=dict)
    chosen_signatures: tuple[str, ...] = ()
    requested_keys: tuple[str, ...] = ()
    """The keys by which the request named inputs and outputs."""
    given_checkpoint: str = ""
    """The prefix of a checkpoint that the request gave beside the graph."""

    @property
    def signatures(self) -> list[Signature]:
        calls = {key: [name] for key, name in self.calls_without_outputs.items()}
        return [
            Signature(
                key,
                tensor_names(signature.inputs),
                calls.get(key) or tensor_names(signature.outputs),
            )
            for key, signature in sorted(self.meta.signature_def.items())
            if key not in OP_SIGNATURES and key in (self.chosen_signatures or [key])
        ]

    @property
    def calls_without_outputs(self) -> dict[str, str]:
        """The node that runs each signature which only has effects. Just Python's objects tell."""
        keys = {key for key, signature in self.meta.signature_def.items() if not signature.outputs}
        if not keys:
            return {}
        functions = {name: key for key, name in self.signature_functions.items() if key in keys}
        calls = (
            (node.attr["f"].func.name, node) for node in self.graph_def.node if "f" in node.attr
        )
        return {functions[name]: node.name for name, node in calls if name in functions}

    @property
    def signature_functions(self) -> dict[str, str]:
        """The function that Python's loader calls for each signature, in TensorFlow 2's layout."""
        objects = dict(enumerate(self.meta.object_graph_def.nodes))
        maps = (
            saved for saved in objects.values() if saved.user_object.identifier == "signature_map"
        )
        return {
            child.local_name: objects[child.node_id].bare_concrete_function.concrete_function_name
            for saved in maps
            for child in saved.children
            if child.node_id in objects
        }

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
        return self.name.removesuffix(".meta") if self.saved_model is None else SAVED_CHECKPOINT

    @property
    def checkpoint_title(self) -> str:
        """The prefix as its owner knows it."""
        return self.given_checkpoint or self.checkpoint_prefix

    @property
    def checkpoint_files(self) -> Files:
        """The checkpoint's files, by what follows its prefix."""
        prefix = self.checkpoint_prefix
        return {
            name.removeprefix(prefix): content
            for name, content in self.other_files.items()
            if name.startswith(prefix) and CHECKPOINT_SUFFIX.fullmatch(name.removeprefix(prefix))
        }


def tensor_names(infos: Mapping[str, TensorInfo]) -> list[str]:
    return [name for key in sorted(infos) for name in names_in(infos[key])]


def names_in(info: TensorInfo) -> Iterator[str]:
    """The tensors that make up a dense, sparse or ragged value."""
    if info.name:
        yield info.name
    yield from (name for _, name in info.coo_sparse.ListFields())
    for component in info.composite_tensor.components:
        yield from names_in(component)


def python_arguments(signature: SignatureDef) -> dict[str, str]:
    """The tensor for each keyword by which Python calls it."""
    named: dict[str, str] = {}
    for key, info in sorted(signature.inputs.items()):
        parts = _components(info)
        if info.name:
            suffixes = [""]
        elif info.HasField("coo_sparse"):
            suffixes = ["_indices", "_values", "_dense_shape"]
        else:
            suffixes = [f"_component_{number}" for number in range(len(parts))]
        named |= {key + suffix: name for suffix, name in zip(suffixes, parts, strict=True)}
    return named


def python_results(signature: SignatureDef) -> list[str]:
    """The signature's outputs, in the order in which Python flattens them."""
    return [name for _, info in sorted(signature.outputs.items()) for name in _components(info)]


def _components(info: TensorInfo) -> list[str]:
    if not info.HasField("coo_sparse"):
        return list(names_in(info))
    sparse = info.coo_sparse
    return [sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name]
