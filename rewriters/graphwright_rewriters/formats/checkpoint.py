"""The values in a checkpoint, by the variable or table that the model's saver restores them to."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.savers import RESTORE_OPS
from graphwright_rewriters.formats.metagraph import MetaGraphModel
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.handles import Origins
from graphwright_rewriters.graph.values import Array, constant
from graphwright_rewriters.graph.walk import reach

_MAX_KEYS = 1 << 20
_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass
class Restored:
    variables: dict[str, Array] = field(default_factory=dict)
    tables: dict[str, dict[int, Array]] = field(default_factory=dict)
    """For each mutable table, its keys under 1 and its values under 2."""
    objects: dict[int, str] = field(default_factory=dict)
    """The node that holds each of TensorFlow 2's objects, by its number in the object graph."""
    missing: list[str] = field(default_factory=list)
    """The keys that the model's saver asks for, and the checkpoint lacks."""


def read_checkpoint(graph: Graph, model: MetaGraphModel) -> Restored:
    """What restoring the model would set. No path that the graph names is ever opened."""
    restored, files = Restored(), model.checkpoint_files
    if not files:
        return restored
    own = _run_by_saver(graph, model)
    # A SavedModel's loader runs its saver alone. Whoever loads a `.meta` may use another.
    others = [] if model.saved_model else [n for n in graph.with_op(*RESTORE_OPS) if n not in own]
    with tempfile.TemporaryDirectory() as folder:
        for suffix, content in files.items():
            Path(folder, f"checkpoint{suffix}").write_bytes(content)
        prefix = str(Path(folder, "checkpoint" if ".index" in files else "checkpoint*"))
        try:
            reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            owners, origins = _object_numbers(reader), Origins(graph)
            for user, slot, key, part in _restores([*others, *own]):
                target = origins.of(user.inputs[0])
                is_run = user in own
                if not reader.has_tensor(key):
                    restored.missing += [key] * is_run
                    continue
                if not target or target.scope is not graph.main or not (is_run or others):
                    continue
                if key in owners:
                    restored.objects[owners[key]] = target.name
                value = _slice(reader.get_tensor(key), part)
                if "HashTable" in target.op:
                    restored.tables.setdefault(target.name, {})[slot] = value
                else:
                    restored.variables[target.name] = value
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError, DecodeError) as error:
            detail = str(getattr(error, "message", error)).replace(folder, "")[:200]
            raise InvalidInputError(
                ErrorReason.MALFORMED_MODEL,
                f"{model.name}: its checkpoint cannot be read ({detail}). Copy all its files "
                "again; if they are Git LFS pointers, run `git lfs pull`.",
            ) from None
    return restored


def write_checkpoint(values: Mapping[str, Array]) -> dict[str, bytes]:
    """The files of a checkpoint that holds these values, by suffix."""
    with tempfile.TemporaryDirectory() as folder, tf.init_scope(), tf.device("/cpu:0"):
        tf.raw_ops.SaveV2(
            prefix=str(Path(folder, "checkpoint")),
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=[tf.constant(value) for value in values.values()],
        )
        written = sorted(Path(folder).iterdir())
        return {path.name.removeprefix("checkpoint"): path.read_bytes() for path in written}


def _run_by_saver(graph: Graph, model: MetaGraphModel) -> dict[Node, None]:
    """The nodes that the saver's restore op runs, in functions too."""
    root = graph.main.find_tensor(model.meta.saver_def.restore_op_name)
    nodes = reach([root.node] if root else [], Node.predecessors)
    bodies = graph.reachable_functions(nodes).values()
    return nodes | {node: None for body in bodies for node in body}


def _object_numbers(reader: Any) -> dict[str, int]:
    if not reader.has_tensor(_OBJECT_GRAPH_KEY):
        return {}
    objects = TrackableObjectGraph.FromString(bytes(reader.get_tensor(_OBJECT_GRAPH_KEY))).nodes
    return {
        attribute.checkpoint_key: number
        for number, saved in enumerate(objects)
        for attribute in saved.attributes
    }


def _restores(nodes: Iterable[Node]) -> Iterator[tuple[Node, int, str, str]]:
    """Each op that stores what one of these restores: its input for it, its key and its slice."""
    for restore in (node for node in nodes if node.op in RESTORE_OPS):
        keys, parts = (_strings(restore, slot) for slot in (1, 2))
        for port, key in enumerate(keys):
            uses = Tensor(restore, port).uses
            copies = reach((u.node for u in uses if u.node.op == "Identity"), _identity_users)
            for user, slot in [*uses, *(use for copy in copies for use in copy.uses)]:
                if slot and user.op.startswith(("Assign", "LookupTableImport")):
                    yield user, slot, key, parts[port] if port < len(parts) else ""


def _identity_users(node: Node) -> list[Node]:
    return [use.node for use in node.uses if use.node.op == "Identity"]


def _strings(node: Node, slot: int) -> list[str]:
    value = constant(node.inputs[slot], _MAX_KEYS) if slot < len(node.inputs) else None
    is_text = value is not None and value.dtype.kind == "O"
    return (
        [item.decode(errors="replace") for item in np.ravel(value)]
        if value is not None and is_text
        else []
    )


def _slice(value: object, part: str) -> Array:
    """One partition of a variable. `part` is the full shape and then, say, `0,5:-`."""
    whole = np.asarray(value, object if isinstance(value, bytes) else None)
    if not part:
        return whole
    spans = (span.partition(",") for span in part.split()[-1].split(":"))
    index = tuple(
        slice(int(start), int(start) + int(size)) if size else slice(None)
        for start, _, size in spans
    )
    return np.array(whole[index])
