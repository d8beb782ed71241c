"""Putting what a model keeps beside its graph into the graph, so that it needs no file."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_rewriters.graph import Graph, Node, Tensor, edits
from graphwright_rewriters.graph.handles import Origins
from graphwright_rewriters.graph.values import Array, small_constant, write_constant
from graphwright_rewriters.models.files.folder import Files

ASSET_READERS = ("ReadFile", "InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
_WHOLE_LINE, _LINE_NUMBER = -2, -1


def embed_tables(graph: Graph, tables: Mapping[str, Mapping[int, Array]]) -> list[Node]:
    """Add and return an op that fills each mutable table with what its checkpoint holds."""
    added = []
    for name, content in tables.items():
        table = graph.main.get(name)
        if table and content.keys() == {1, 2}:
            node = graph.main.add("NoOp", f"{name}/restore")
            _import_into(node, Tensor(table), table, content[1], content[2])
            added.append(node)
    return added


def embed_assets(graph: Graph, assets: Mapping[str, str], files: Files) -> None:
    """Take tables' entries and files' contents from constants, where the model has those files.

    `assets` has the file that a loader would feed to each tensor.
    """
    for name, file_name in assets.items():
        if tensor := graph.main.find_tensor(name):
            graph.main.redefine(tensor.node, "Const", [], {})
            write_constant(tensor.node, np.array(file_name.encode(), object), DT_STRING)
    origins = Origins(graph)

    def content_at(path: Tensor) -> bytes | None:
        sources = {_assigned_value(source, origins) for source in origins.all_of(path)}
        value = small_constant(Tensor(sources.pop())) if len(sources) == 1 else None
        if value is None or value.shape or value.dtype.kind != "O":
            return None
        file_name = posixpath.basename(value.item().decode(errors="replace"))
        content = files.get(f"assets/{file_name}")
        return None if content is None else bytes(content)

    for node in filter(edits.is_well_formed, graph.with_op(*ASSET_READERS)):
        content = content_at(node.inputs[-1])
        if content is not None and node.op == "ReadFile":
            edits.become_constant(node, np.array(content, object), DT_STRING)
        elif content is not None and (table := origins.of(node.inputs[0])):
            # TensorFlow would fail on such a file too. The op stays, and is never run.
            with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError):
                _import_into(node, node.inputs[0], table, *_parse_vocabulary(content, node, table))


def _assigned_value(node: Node, origins: Origins) -> Node:
    """TensorFlow 2 keeps an asset's path in a variable."""
    variable = origins.of(node.inputs[0]) if node.op == "ReadVariableOp" and node.inputs else None
    writes = (
        [user for user, _ in variable.uses if user.op == "AssignVariableOp"] if variable else []
    )
    return (len(writes) == 1 and origins.of(writes[0].inputs[-1])) or node


def _parse_vocabulary(content: bytes, node: Node, table: Node) -> list[Array]:
    lines = content.replace(b"\r", b"").removesuffix(b"\n").split(b"\n") if content else []
    size = node.attr("vocab_size", -1)
    if size > len(lines) or b"" in lines:
        raise ValueError
    lines = lines[:size] if size >= 0 else lines
    columns = []
    for role in ("key", "value"):
        index, dtype = node.attr(f"{role}_index"), tf.as_dtype(table.attr(f"{role}_dtype"))
        if index == _LINE_NUMBER:
            columns.append(np.arange(len(lines), dtype=np.int64) + node.attr("offset", 0))
            continue
        cells = (
            lines
            if index == _WHOLE_LINE
            else [line.split(node.attr("delimiter"))[index] for line in lines]
        )
        column = np.array(cells, object)
        columns.append(
            column if dtype == tf.string else column.astype(bytes).astype(dtype.as_numpy_dtype)
        )
    return columns


def _of_unknown_shape(tensor: Tensor) -> Tensor:
    attrs = {
        "dtype": AttrValue(type=tensor.dtype),
        "shape": AttrValue(shape={"unknown_rank": True}),
    }
    name = f"{tensor.node.name}/buckets"
    return Tensor(tensor.node.scope.add("PlaceholderWithDefault", name, [tensor], attrs))


def _import_into(node: Node, handle: Tensor, table: Node, keys: Array, values: Array) -> None:
    key_type, value_type = table.attr("key_dtype"), table.attr("value_dtype")
    inputs = [
        handle,
        edits.add_constant(node, f"{node.name}/keys", keys, key_type, ()),
        edits.add_constant(node, f"{node.name}/values", values, value_type, ()),
    ]
    if "Dense" in table.op:
        # Its checkpoint holds raw buckets, whose shape inference would reject if it knew it.
        inputs[1:] = [_of_unknown_shape(tensor) for tensor in inputs[1:]]
    op = "LookupTableImportV2" if table.op.endswith("V2") else "LookupTableImport"
    attrs = {"Tin": AttrValue(type=key_type), "Tout": AttrValue(type=value_type)}
    if table.op == "HashTable":
        op, attrs = "InitializeTable", {"Tkey": attrs["Tin"], "Tval": attrs["Tout"]}
    node.scope.redefine(node, op, inputs, attrs)
