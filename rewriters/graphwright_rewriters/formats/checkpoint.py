"""The values in a checkpoint, by the variable or table that the model's saver restores them to."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.savers import RESTORE_OPS
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.handles import Origins
from graphwright_rewriters.graph.values import Array, constant
from graphwright_rewriters.graph.walk import reach

SUFFIX = re.compile(r"\.index|\.data-\d{5}-of-\d{5}|-\d{5}-of-\d{5}|")
"""What follows a checkpoint's prefix in the name of one of its files, in either format."""

_MAX_KEYS = 1 << 20


class Restored(NamedTuple):
    variables: dict[str, Array]
    tables: dict[str, dict[int, Array]]
    """For each mutable table, its keys under 1 and its values under 2."""


def read_checkpoint(graph: Graph, files: Mapping[str, bytes], owner: str) -> Restored:
    """`files` are the checkpoint's, by suffix. No path that the graph names is ever opened."""
    restored = Restored({}, {})
    if not files:
        return restored
    with tempfile.TemporaryDirectory() as folder:
        for suffix, content in files.items():
            Path(folder, f"checkpoint{suffix}").write_bytes(content)
        prefix = str(Path(folder, "checkpoint" if ".index" in files else "checkpoint*"))
        try:
            reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            for target, slot, key, part in _restores(graph):
                if not reader.has_tensor(key):
                    continue
                value = _slice(reader.get_tensor(key), part)
                if "HashTable" in target.op:
                    restored.tables.setdefault(target.name, {})[slot] = value
                else:
                    restored.variables[target.name] = value
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            detail = str(getattr(error, "message", error)).replace(folder, "")[:200]
            raise InvalidInputError(
                ErrorReason.MALFORMED_MODEL,
                f"{owner}: its checkpoint cannot be read ({detail}). Copy all its files again; "
                "if they are Git LFS pointers, run `git lfs pull`.",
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


def _restores(graph: Graph) -> Iterator[tuple[Node, int, str, str]]:
    """Each restored node, the input that its value goes to, and that value's key and slice."""
    origins = Origins(graph)
    for restore in graph.with_op(*RESTORE_OPS):
        keys, parts = (_strings(restore, slot) for slot in (1, 2))
        for port, key in enumerate(keys):
            uses = Tensor(restore, port).uses
            copies = reach((u.node for u in uses if u.node.op == "Identity"), _identity_users)
            for user, slot in [*uses, *(use for copy in copies for use in copy.uses)]:
                if slot and user.op.startswith(("Assign", "LookupTableImport")):
                    target = origins.of(user.inputs[0])
                    if target and target.scope is graph.main:
                        yield target, slot, key, parts[port] if port < len(parts) else ""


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
