"""The structural difference between two GraphDefs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphwright_protos.v1.report_pb2 import Diff
from graphwright_rewriters.diff.builder import Change, DiffBuilder, other_fields
from graphwright_rewriters.diff.nodes import Nodes, Scopes
from graphwright_rewriters.graph.weights import Weight, Weights


def diff_graphs(
    before: GraphDef, after: GraphDef, sizes: tuple[int, int], weights: Weights | None = None
) -> Diff:
    """Compare two graphs, whose files have these sizes. `weights` resolves the handles of both."""
    weights = weights or Weights()
    old, new = Scopes.of(before), Scopes.of(after)
    builder = DiffBuilder(old.totals(sizes[0]), new.totals(sizes[1]), weights)

    def compare(name: str, old: Nodes | None, new: Nodes | None, fields: Iterable[Change]) -> None:
        nodes = _NodeComparer(weights, default_port="" if name else ":0")
        first = None if old is None else old.not_in(new)
        second = None if new is None else new.not_in(old)
        builder.compare_scope(name, first, second, fields, _outline, nodes.changes, nodes.differ)

    fields = [
        *other_fields(before, after, skip=("node", "library")),
        *other_fields(before.library, after.library, skip=("function",)),
    ]
    compare("", old.main, new.main, fields)
    for name in old.functions | new.functions:
        first, old_nodes = old.functions.get(name, (None, None))
        second, new_nodes = new.functions.get(name, (None, None))
        if first != second:
            changes = other_fields(first, second, skip=("node_def",)) if first and second else ()
            compare(name, old_nodes, new_nodes, changes)
    return builder.diff


class _NodeComparer(NamedTuple):
    weights: Weights
    default_port: str

    def differ(self, before: NodeDef, after: NodeDef) -> bool:
        """The commonest changes come first."""
        port = self.default_port
        return (
            before.op != after.op
            or _split_inputs(before, port) != _split_inputs(after, port)
            or bool(self._others(before, after))
        )

    def changes(self, before: NodeDef, after: NodeDef) -> list[Change]:
        return self._others(before, after) + self._input_changes(before, after)

    def _others(self, before: NodeDef, after: NodeDef) -> list[Change]:
        if before.op == after.op != "Const":
            # Most have only been rewired, and one comparison is quicker than one for each field.
            rewired = NodeDef()
            rewired.CopyFrom(before)
            rewired.input[:] = after.input
            if rewired == after:
                return []
        return [
            (field, old, new)
            for field, old, new in other_fields(before, after, skip=("name", "input"))
            if not (field == "attr value" and old and new and self._is_same_weight(old, new))
        ]

    def _is_same_weight(self, before: AttrValue, after: AttrValue) -> bool:
        """Two files have different handles for one weight, and one may hold it in its node."""
        contents = [value.tensor.tensor_content for value in (before, after)]
        if not any(map(self.weights.get, contents)):
            return False
        old, new = (self.weights.get(c) or Weight.of_file(c) for c in contents)
        moved = AttrValue()
        moved.CopyFrom(before)
        moved.tensor.tensor_content = contents[1]
        return moved == after and old.equals(new)

    def _input_changes(self, before: NodeDef, after: NodeDef) -> list[Change]:
        old_data, old_controls = _split_inputs(before, self.default_port)
        new_data, new_controls = _split_inputs(after, self.default_port)
        changes: list[Change] = [
            (f"input {slot}", old, new)
            for slot, (old, new) in enumerate(itertools.zip_longest(old_data, new_data))
            if old != new
        ]
        if old_controls != new_controls:
            changes.append(("control inputs", sorted(old_controls), sorted(new_controls)))
        return changes


def _outline(node: NodeDef) -> tuple[str, Sequence[str]]:
    return node.op, node.input


def _split_inputs(node: NodeDef, default_port: str) -> tuple[list[str], set[str]]:
    data, controls = [], set()
    for name in node.input[:]:
        if name.startswith("^"):
            controls.add(name)
        else:
            data.append(name.removesuffix(default_port))
    return data, controls
