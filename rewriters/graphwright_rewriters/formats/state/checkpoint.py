"""Checkpoint restoration: the value that the model's saver gives each variable and table."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.state.checkpoint_files import Checkpoint, open_checkpoint
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.handles import Origins
from graphwright_rewriters.graph.tensors import (
    dtype_name,
    element_count,
    format_shape,
    merge_shapes,
    weight_shape,
)
from graphwright_rewriters.graph.traits import RESTORE_OPS, VARIABLE_OPS
from graphwright_rewriters.graph.values import Array, constant
from graphwright_rewriters.graph.walk import reach

_MAX_KEYS = 1 << 20
_PARTITION = re.compile(r"(.+)/part_([0-9]{1,9})")


@dataclass
class RestoredState:
    """What restoring a checkpoint sets, and what it fails to."""

    variables: dict[str, Array] = field(default_factory=dict)
    tables: dict[str, dict[int, Array]] = field(default_factory=dict)
    """For each mutable table, its keys under 1 and its values under 2."""
    objects: dict[int, str] = field(default_factory=dict)
    """The node that holds each of TensorFlow 2's objects, by its number in the object graph."""
    missing: dict[str, str] = field(default_factory=dict)
    """The keys that the model's saver asks for and the checkpoint lacks, each with its node."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """For each node whose value is listed but cannot be had, the reason."""

    def require_readable(self, names: Iterable[str]) -> None:
        for name in names if self.unreadable else ():
            if name in self.unreadable:
                raise InvalidInputError(ErrorReason.MALFORMED_MODEL, self.unreadable[name])


def read_checkpoint(graph: Graph, model: Bundle) -> RestoredState:
    """What restoring the model would set. No path that the graph names is ever opened."""
    restored = RestoredState()
    if not model.checkpoint_files and model.saved_model is None:
        return restored
    own = _run_by_saver(graph, model)
    # A SavedModel's loader runs its saver alone. Whoever loads a `.meta` may use another.
    # One with a given checkpoint is another kind of model, wrapped for TFLite's converter.
    is_saved_model = model.saved_model is not None and not model.given_checkpoint
    others = [] if is_saved_model else [n for n in graph.with_op(*RESTORE_OPS) if n not in own]
    with open_checkpoint(model) as checkpoint:
        origins = Origins(graph)
        for user, slot, key, part in _restores([*others, *own]):
            target = origins.of(user.inputs[0])
            is_run = user in own
            if key not in checkpoint.shapes:
                if is_run:
                    restored.missing[key] = target.name if target else ""
            elif target and target.scope is graph.main and (is_run or others):
                _restore(restored, checkpoint, target, slot, key, part)
        # With no saver of its own, a graph is restored by the names of its variables.
        if not is_saved_model and not own:
            for variable, key, part in _by_name(graph, checkpoint):
                _restore(restored, checkpoint, variable, 1, key, part)
    for name in list(restored.variables) if model.given_checkpoint else ():
        _check_fit(restored, graph.main.get(name), model)
    return restored


def _restore(
    restored: RestoredState, checkpoint: Checkpoint, target: Node, slot: int, key: str, part: str
) -> None:
    if key in checkpoint.object_numbers:
        restored.objects[checkpoint.object_numbers[key]] = target.name
    try:
        value = checkpoint.read(key, part)
    except InvalidInputError as error:
        restored.unreadable[target.name] = str(error)
        return
    if "HashTable" in target.op:
        restored.tables.setdefault(target.name, {})[slot] = value
    else:
        restored.variables[target.name] = value


def _by_name(graph: Graph, checkpoint: Checkpoint) -> Iterator[tuple[Node, str, str]]:
    """Each variable that a checkpoint has under its name, with its key and its slice."""
    partitions: defaultdict[str, list[tuple[int, Node]]] = defaultdict(list)
    for node in graph.main.with_op(*VARIABLE_OPS):
        names = node.name, node.attr("shared_name", b"").decode(errors="replace")
        if key := next(filter(None, map(checkpoint.key_for, names)), None):
            yield node, key, ""
        elif (match := _PARTITION.fullmatch(node.name)) and match[1] in checkpoint.shapes:
            partitions[match[1]].append((int(match[2]), node))
    for key, numbered in partitions.items():
        whole, offsets = checkpoint.shapes[key], [0] * len(checkpoint.shapes[key])
        nodes = [node for _, node in sorted(numbered, key=lambda pair: pair[0])]
        shapes = [weight_shape(node.proto) or () for node in nodes]
        if any(len(shape) != len(whole) or None in shape for shape in shapes):
            continue
        # Only if every part is there do their sizes tell where each begins.
        if sum(element_count(shape) or 0 for shape in shapes) != math.prod(whole):
            continue
        for node, shape in zip(nodes, shapes, strict=True):
            yield node, key, ":".join(f"{a},{n}" for a, n in zip(offsets, shape, strict=True))
            offsets = [
                (a + (n or 0)) % max(size, 1)
                for a, n, size in zip(offsets, shape, whole, strict=True)
            ]


def _check_fit(restored: RestoredState, variable: Node | None, model: Bundle) -> None:
    """A checkpoint that the user chose may be another graph's."""
    if variable is None or variable.op not in VARIABLE_OPS:
        return
    value, declared = restored.variables[variable.name], weight_shape(variable.proto)
    # To the oldest op, an empty shape is an unknown one.
    declared = None if variable.op == "Variable" and not declared else declared
    found, wanted = tf.as_dtype(value.dtype).name, dtype_name(variable.attr("dtype"))
    if found != wanted or merge_shapes(declared, value.shape) is None:
        del restored.variables[variable.name]
        restored.unreadable[variable.name] = (
            f"{model.name}: the checkpoint {model.checkpoint_title} has {found}"
            f"{format_shape(value.shape)} for {variable.name!r}, which is {wanted}"
            f"{format_shape(declared)}. Give the checkpoint that was saved from this graph."
        )


def _run_by_saver(graph: Graph, model: Bundle) -> dict[Node, None]:
    """The nodes that the saver's restore op runs, in functions too."""
    root = graph.main.find_tensor(model.meta.saver_def.restore_op_name)
    nodes = reach([root.node] if root else [], Node.predecessors)
    return dict.fromkeys(graph.with_bodies(nodes))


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
    if value is None or value.dtype.kind != "O":
        return []
    return [item.decode(errors="replace") for item in value.flat]
