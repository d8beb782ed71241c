"""Assembles a `Diff` whose totals are exact and whose lists are bounded."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from graphwright_protos.v1.report_pb2 import (
    Count,
    Diff,
    FieldChange,
    NodeChange,
    NodeSummary,
    ScopeDiff,
    Totals,
)
from graphwright_rewriters.limits import MAX_LISTED

_MAX_NODES_OF_A_KIND = 2_000
_MAX_FIELDS = 50
_MAX_INPUTS = 16
_MAX_VALUE_CHARACTERS = 120

_Node = TypeVar("_Node")

Change = tuple[str, Any, Any]
"""A field's name, and its two values. They are only turned into text if they are listed."""


class DiffBuilder:
    def __init__(self, before: Totals, after: Totals) -> None:
        self.diff = Diff(before=before, after=after, identical=True)

    def compare_scope(
        self,
        name: str,
        before: Mapping[str, _Node] | None,
        after: Mapping[str, _Node] | None,
        fields: Iterable[Change],
        outline: Callable[[_Node], tuple[str, Sequence[str]]],
        changes: Callable[[_Node, _Node], list[Change]],
    ) -> None:
        """Compare two sets of nodes by name. None stands for a scope that a model lacks.

        `outline` gives a node's op and inputs, and `changes` what differs between two nodes.
        """
        diff = self.diff
        status = ScopeDiff.STATUS_CHANGED
        if before is None or after is None:
            status = ScopeDiff.STATUS_ADDED if before is None else ScopeDiff.STATUS_REMOVED
        before, after = before or {}, after or {}
        scope = ScopeDiff(name=name, status=status, fields=map(_field_change, fields))

        def summary(node_name: str, node: _Node) -> NodeSummary:
            op, inputs = outline(node)
            return NodeSummary(name=node_name, op=op, inputs=inputs[:_MAX_INPUTS])

        added = [key for key in after if key not in before]
        removed = [key for key in before if key not in after]
        scope.added.extend(summary(key, after[key]) for key in added[: _room(diff.added_count)])
        scope.removed.extend(
            summary(key, before[key]) for key in removed[: _room(diff.removed_count)]
        )
        changed = 0
        room = _room(diff.changed_count)
        for key, node in after.items():
            if key in before and (found := changes(before[key], node)):
                changed += 1
                if changed <= room:
                    listed = map(_field_change, found[:_MAX_FIELDS])
                    scope.changed.append(
                        NodeChange(
                            name=key, op=outline(node)[0], fields=listed, field_count=len(found)
                        )
                    )
        if not (added or removed or changed or scope.fields) and status == ScopeDiff.STATUS_CHANGED:
            return
        scope.added_count, scope.removed_count = len(added), len(removed)
        scope.changed_count = changed
        diff.identical = False
        diff.added_count += len(added)
        diff.removed_count += len(removed)
        diff.changed_count += changed
        diff.scope_count += 1
        if len(diff.scopes) < MAX_LISTED:
            diff.scopes.append(scope)


def ranked(counts: Counter[str]) -> list[Count]:
    """Counts, the largest first and then by name."""
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return [Count(name=name, count=count) for name, count in ordered]


def other_fields(before: Any, after: Any, skip: Iterable[str]) -> Iterator[Change]:
    """What differs between two messages of one type, outside the fields that are skipped."""
    for name, field in before.DESCRIPTOR.fields_by_name.items():
        if name in skip:
            continue
        old, new = getattr(before, name), getattr(after, name)
        if isinstance(old, Mapping):
            yield from map_entries(name, old, new)
        elif field.is_repeated and list(old) != list(new):
            yield name, list(old), list(new)
        elif not field.is_repeated and old != new:
            yield name, old, new
    old, new = _unknown_fields(before), _unknown_fields(after)
    if old != new:
        yield "unknown fields", old, new


def map_entries(name: str, before: Mapping[Any, Any], after: Mapping[Any, Any]) -> Iterator[Change]:
    for key in sorted({*before, *after}):
        # Messages compare by their bits, so NaN equals itself and -0.0 differs from 0.0.
        if before.get(key) != after.get(key):
            yield f"{name} {key}", before.get(key), after.get(key)


def _unknown_fields(message: Message) -> list[tuple[int, Any]]:
    def unpack(fields: Any) -> list[tuple[int, Any]]:
        return [
            (f.field_number, f.data if isinstance(f.data, bytes | int) else unpack(f.data))
            for f in fields
        ]

    return unpack(UnknownFieldSet(message))


def _room(already_counted: int) -> int:
    return max(0, _MAX_NODES_OF_A_KIND - already_counted)


def _field_change(change: Change) -> FieldChange:
    field, before, after = change
    return FieldChange(field=field, before=_show(before), after=_show(after))


def _show(value: Any) -> str:
    """A value in one short line. If anything is left out, a digest tells values apart."""
    if value is None:
        return ""
    if isinstance(value, Message):
        content = value.SerializeToString(deterministic=True)
        if len(content) > _MAX_VALUE_CHARACTERS:
            return f"{len(content):,} bytes #{_digest(content)}"
        text = text_format.MessageToString(value, as_one_line=True, print_unknown_fields=True)
    else:
        text = ", ".join(map(_show, value)) if isinstance(value, list) else str(value)
    if len(text) > _MAX_VALUE_CHARACTERS:
        return f"{text[:_MAX_VALUE_CHARACTERS]}... #{_digest(text.encode())}"
    return text


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
