"""Assets and saved tables, embedded in the graph as constants so that it needs no file."""

from __future__ import annotations

import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.handles import Origins
from graphwright_rewriters.graph.values import Array, small_constant
from graphwright_rewriters.rewriting import Builder, New, Rewriter

ASSET_READERS = ("ReadFile", "InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
_WHOLE_LINE, _LINE_NUMBER = -2, -1


def embed_tables(graph: Graph, tables: Mapping[str, Mapping[int, Array]]) -> list[Node]:
    """Add and return an op that fills each mutable table with what its checkpoint holds."""
    added = []
    for name, content in tables.items():
        table = graph.main.get(name)
        if table and content.keys() == {1, 2}:
            fill = _filling(Tensor(table), table, content[1], content[2], beside=table)
            added.append(Rewriter(graph).add(graph.main, fill))
    return added


def embed_assets(graph: Graph, assets: Mapping[str, str], files: Files) -> None:
    """Take tables' entries and files' contents from constants, where the model has those files.

    `assets` has the file that a loader would feed to each tensor.
    """
    rewriter = Rewriter(graph, sweeps=False)
    for name, file_name in assets.items():
        if tensor := graph.main.find_tensor(name):
            _become_string(tensor.node, file_name.encode(), rewriter)
    origins = Origins(graph)
    assigned: defaultdict[Node | None, list[Tensor]] = defaultdict(list)
    for write in graph.with_op("AssignVariableOp"):
        if write.is_well_formed and write.attr("dtype") == DT_STRING:
            assigned[origins.of(write.inputs[0])].append(write.inputs[1])

    def content_at(path: Tensor) -> bytes | None:
        sources = {_assigned_value(source, assigned, origins) for source in origins.all_of(path)}
        value = small_constant(Tensor(sources.pop())) if len(sources) == 1 else None
        if value is None or value.shape or value.dtype.kind != "O":
            return None
        file_name = value.item().decode(errors="replace")
        if file_name not in assets.values():  # A loader takes an asset's name whole.
            file_name = posixpath.basename(file_name)
        content = files.get(f"assets/{file_name}")
        return None if content is None else bytes(content)

    for node in (node for node in graph.with_op(*ASSET_READERS) if node.is_well_formed):
        content = content_at(node.inputs[-1])
        if content is not None and node.op == "ReadFile":
            _become_string(node, content, rewriter)
        elif content is not None and (table := origins.of(node.inputs[0])):
            # TensorFlow would fail on such a file too. The op stays, and is never run.
            with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError):
                keys, values = _parse_vocabulary(content, node, table)
                rewriter.replace(node, _filling(node.inputs[0], table, keys, values, beside=node))


def _become_string(node: Node, content: bytes, rewriter: Rewriter) -> None:
    rewriter.replace(node, Builder(node).constant(np.array(content, object), DT_STRING))


def _assigned_value(
    node: Node, assigned: Mapping[Node | None, list[Tensor]], origins: Origins
) -> Node:
    """TensorFlow 2 keeps an asset's path in a variable."""
    variable = origins.of(node.inputs[0]) if node.op == "ReadVariableOp" and node.inputs else None
    values = {origins.of(value) for value in assigned.get(variable, ())} if variable else set()
    return (len(values) == 1 and values.pop()) or node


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


def _filling(handle: Tensor, table: Node, keys: Array, values: Array, beside: Node) -> New:
    build = Builder(beside)
    entries = [
        build.constant(keys, table.attr("key_dtype"), "keys"),
        build.constant(values, table.attr("value_dtype"), "values"),
    ]
    if "Dense" in table.op:
        # Its checkpoint holds raw buckets, whose shape inference would reject if it knew it.
        entries = [
            build.op("PlaceholderWithDefault", e, role="buckets", shape=None) for e in entries
        ]
    op = "LookupTableImportV2" if table.op.endswith("V2") else "LookupTableImport"
    op = "InitializeTable" if table.op == "HashTable" else op
    return build.op(op, handle, *entries, role="restore")
