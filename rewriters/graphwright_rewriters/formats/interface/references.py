"""The names by which a MetaGraph refers into its graph, outside its signatures."""

from __future__ import annotations

import re
from collections.abc import Iterator

from google.protobuf.message import DecodeError
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef

from graphwright_rewriters.formats.bundle import tensor_names

INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
ASSET_COLLECTION = "saved_model_assets"
INIT_OP = "graphwright_init"
"""Sets up a frozen model. It is not "init", which a TensorFlow 1 graph usually has or had."""

# A string field in any serialized message: a tag, a length, and then what could be a name.
_NAME = re.compile(rb"[A-Za-z0-9.][A-Za-z0-9_./>-]*")


def assets(meta: MetaGraphDef) -> dict[str, str]:
    """For each tensor that is fed an asset's path, that asset's file name."""
    found = list(meta.asset_file_def)
    if (collection := meta.collection_def.get(ASSET_COLLECTION)) is not None:
        for packed in collection.any_list.value:
            packed.Unpack(asset := AssetFileDef())
            found.append(asset)
    return {asset.tensor_info.name: asset.filename for asset in found}


def setup_ops(meta: MetaGraphDef) -> list[str]:
    """What a loader runs after it has restored the variables."""
    if (signature := meta.signature_def.get("__saved_model_init_op")) is not None:
        return tensor_names(signature.outputs)
    for key in INIT_COLLECTIONS:
        if names := _node_list(meta, key):
            return names
    local = variable_defs(meta, "local_variables")
    return _node_list(meta, "table_initializer") + [variable.initializer_name for variable in local]


def variable_defs(meta: MetaGraphDef, key: str) -> Iterator[VariableDef]:
    collection = meta.collection_def.get(key)
    for content in collection.bytes_list.value if collection else ():
        try:
            yield VariableDef.FromString(content)
        except DecodeError:
            continue


def all_names(meta: MetaGraphDef) -> Iterator[str]:
    """Every string that may name a node. Those that name none do no harm."""
    saver = meta.saver_def
    yield from (saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name)
    yield from assets(meta)
    for signature in meta.signature_def.values():
        yield from tensor_names(signature.inputs) + tensor_names(signature.outputs)
    for collection in meta.collection_def.values():
        yield from collection.node_list.value
        # Collections hold messages of any kind, so their bytes are searched.
        for content in (
            *collection.bytes_list.value,
            *(a.value for a in collection.any_list.value),
        ):
            for match in _NAME.finditer(content):
                word = match[0].decode()
                # The length and the next tag may look like letters of the name.
                yield from (word, word[1:], word[2:], word[:-1], word[1:-1])


def function_names(meta: MetaGraphDef) -> list[str]:
    """The functions that TensorFlow 2's objects call."""
    objects = meta.object_graph_def
    bare = (node.bare_concrete_function.concrete_function_name for node in objects.nodes)
    listed = (name for node in objects.nodes for name in node.function.concrete_functions)
    return sorted({*objects.concrete_functions, *bare, *listed})


def _node_list(meta: MetaGraphDef, key: str) -> list[str]:
    collection = meta.collection_def.get(key)
    return list(collection.node_list.value) if collection else []
