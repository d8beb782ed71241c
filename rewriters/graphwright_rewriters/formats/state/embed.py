"""Assets and saved tables, embedded in the graph as constants so that it needs no file."""

from __future__ import annotations

import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_STRING
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.calls import calls_of
from graphwright_rewriters.graph.handles import Origins
from graphwright_rewriters.graph.traits import CALL_OPS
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
    paths = _Paths(graph)

    def content_at(path: Tensor) -> bytes | None:
        if (file_name := paths.at(path)) is None:
            return None
        if file_name not in assets.values():  # A loader takes an asset's name whole.
            file_name = posixpath.basename(file_name)
        content = files.get(f"assets/{file_name}")
        return None if content is None else bytes(content)

    for node in (node for node in graph.with_op(*ASSET_READERS) if node.is_well_formed):
        content = content_at(node.inputs[-1])
        if content is not None and node.op == "ReadFile":
            _become_string(node, content, rewriter)
        elif content is not None and (table := paths.origins.of(node.inputs[0])):
            # TensorFlow would fail on such a file too. The op stays, and is never run.
            with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError):
                keys, values = _parse_vocabulary(content, node, table)
                rewriter.replace(node, _filling(node.inputs[0], table, keys, values, beside=node))


def crossed_assets(graph: Graph, meta: MetaGraphDef) -> set[tuple[str, str]]:
    """Each file that a session hands to a function, with another that Python would hand it.

    Python goes by the saved objects. The assets have to be embedded already.
    """
    objects, files = meta.object_graph_def, dict(enumerate(meta.asset_file_def))
    names = {
        number: file.filename
        for number, saved in enumerate(objects.nodes if files else ())
        if saved.HasField("asset") and (file := files.get(saved.asset.asset_file_def_index))
    }
    if not names:
        return set()
    paths, found = _Paths(graph), set[tuple[str | None, str]]()
    for call in filter(None, map(calls_of, graph.main.with_op(*CALL_OPS))):
        if (name := call.functions[0].name) in objects.concrete_functions:
            bound = objects.concrete_functions[name].bound_inputs
            pairs = zip(reversed(call.arguments), reversed(bound), strict=False)
            found |= {(paths.at(path), names[number]) for path, number in pairs if number in names}
    return {(given, own) for given, own in found if given and given != own}


class _Paths:
    """The constant strings behind tensors. TensorFlow 2 keeps an asset's path in a variable."""

    def __init__(self, graph: Graph) -> None:
        self.origins = Origins(graph)
        self._assigned: defaultdict[Node | None, list[Tensor]] = defaultdict(list)
        for write in graph.with_op("AssignVariableOp"):
            if write.is_well_formed and write.attr("dtype") == DT_STRING:
                self._assigned[self.origins.of(write.inputs[0])].append(write.inputs[1])

    def at(self, path: Tensor) -> str | None:
        sources = set(map(self._assigned_value, self.origins.all_of(path)))
        value = small_constant(Tensor(sources.pop())) if len(sources) == 1 else None
        if value is None or value.shape or value.dtype.kind != "O":
            return None
        return str(value.item().decode(errors="replace"))

    def _assigned_value(self, node: Node) -> Node:
        is_read = node.op == "ReadVariableOp" and node.inputs
        variable = self.origins.of(node.inputs[0]) if is_read else None
        values = set(map(self.origins.of, self._assigned.get(variable, ()) if variable else ()))
        return (len(values) == 1 and values.pop()) or node


def _become_string(node: Node, content: bytes, rewriter: Rewriter) -> None:
    rewriter.replace(node, Builder(node).constant(np.array(content, object), DT_STRING))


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
