"""Assembles a `Diff` whose totals are exact and whose lists are bounded."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf import message_factory, text_format
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from graphwright_protos.v1.report_pb2 import (
    Count,
    Diff,
    ScopeDiff,
    Totals,
)
from graphwright_rewriters.graph.weights import Weights, digest
from graphwright_rewriters.support.limits import MAX_LISTED

_MAX_NODES_OF_A_KIND = 2_000
_MAX_FIELDS = 50
_MAX_INPUTS = 16
_MAX_VALUE_CHARACTERS = 120
_DIGEST_CHARACTERS = 8

_Node = TypeVar("_Node")

Change = tuple[str, Any, Any]
"""A field's name, and its two values. They are only turned into text if they are listed."""


class DiffBuilder:
    def __init__(self, before: Totals, after: Totals, weights: Weights) -> None:
        self._weights = weights
        self.diff = Diff(before=before, after=after, identical=True)

    def compare_scope(
        self,
        name: str,
        before: Mapping[str, _Node] | None,
        after: Mapping[str, _Node] | None,
        fields: Iterable[Change],
        outline: Callable[[_Node], tuple[str, Sequence[str]]],
        changes: Callable[[_Node, _Node], list[Change]],
        differ: Callable[[_Node, _Node], object],
    ) -> None:
        """Compare two sets of nodes by name. None stands for a scope that a model lacks.

        Nodes that are known to be equal may be left out of both.
        `outline` gives a node's op and inputs, and `changes` what differs between two nodes.
        Once the list of changed nodes is full, `differ` only has to tell whether anything does.
        """
        diff = self.diff
        status = ScopeDiff.STATUS_CHANGED
        if before is None or after is None:
            status = ScopeDiff.STATUS_ADDED if before is None else ScopeDiff.STATUS_REMOVED
        before, after = before or {}, after or {}
        scope = ScopeDiff(name=name, status=status)
        self._list_fields(scope.fields, fields)

        new = [key for key in after if key not in before]
        added, removed = len(new), len(before) - len(after) + len(new)
        gone = itertools.filterfalse(after.__contains__, before)
        for listed, keys, nodes in (
            (scope.added, new[: _room(diff.added_count)], after),
            (
                scope.removed,
                itertools.islice(gone, min(removed, _room(diff.removed_count))),
                before,
            ),
        ):
            for key in keys:
                op, inputs = outline(nodes[key])
                listed.add(name=key, op=op, inputs=inputs[:_MAX_INPUTS])
        changed = 0
        room = _room(diff.changed_count)
        for key in filter(before.__contains__, after):
            if changed >= room:
                changed += bool(differ(before[key], after[key]))
            elif found := changes(before[key], after[key]):
                changed += 1
                entry = scope.changed.add(
                    name=key, op=outline(after[key])[0], field_count=len(found)
                )
                self._list_fields(entry.fields, found[:_MAX_FIELDS])
        if not (added or removed or changed or scope.fields) and status == ScopeDiff.STATUS_CHANGED:
            return
        scope.added_count, scope.removed_count = added, removed
        scope.changed_count = changed
        diff.identical = False
        diff.added_count += added
        diff.removed_count += removed
        diff.changed_count += changed
        diff.scope_count += 1
        if len(diff.scopes) < MAX_LISTED:
            diff.scopes.append(scope)

    def _list_fields(self, listed: Any, changes: Iterable[Change]) -> None:
        for field, before, after in changes:
            listed.add(field=field, before=self._show(before), after=self._show(after))

    def _show(self, value: Any) -> str:
        """A value in one short line. If anything is left out, a digest tells values apart."""
        if value is None:
            return ""
        if isinstance(value, Message):
            pieces = self._weights.pieces(value)
            if (size := sum(map(len, pieces))) > _MAX_VALUE_CHARACTERS:
                return f"{size:,} bytes #{digest(pieces)[:_DIGEST_CHARACTERS]}"
            text = _as_text(value.DESCRIPTOR, pieces[0])
        else:
            text = ", ".join(map(self._show, value)) if isinstance(value, list) else str(value)
        if len(text) > _MAX_VALUE_CHARACTERS:
            return (
                f"{text[:_MAX_VALUE_CHARACTERS]}... #{digest([text.encode()])[:_DIGEST_CHARACTERS]}"
            )
        return text


def ranked(counts: Counter[str]) -> list[Count]:
    """Counts, the largest first and then by name."""
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return [Count(name=name, count=count) for name, count in ordered]


def other_fields(before: Any, after: Any, skip: Iterable[str]) -> Iterator[Change]:
    """What differs between two messages of one type, outside the fields that are skipped."""
    # Listing the fields that are set is quicker than asking for each.
    fields = {field.number: field for field, _ in (*before.ListFields(), *after.ListFields())}
    for _, field in sorted(fields.items()):
        if (name := field.name) in skip:
            continue
        old, new = getattr(before, name), getattr(after, name)
        if not field.is_repeated:
            if old != new:
                yield name, old, new
        elif isinstance(old, Mapping):
            yield from map_entries(name, old, new)
        elif old[:] != new[:]:
            yield name, old[:], new[:]
    old, new = _unpacked(UnknownFieldSet(before)), _unpacked(UnknownFieldSet(after))
    if old != new:
        yield "unknown fields", old, new


def map_entries(name: str, before: Mapping[Any, Any], after: Mapping[Any, Any]) -> Iterator[Change]:
    for key in sorted({*before, *after}):
        # Messages compare by their bits, so NaN equals itself and -0.0 differs from 0.0.
        if (old := before.get(key)) != (new := after.get(key)):
            yield f"{name} {key}", old, new


def _unpacked(fields: Any) -> list[tuple[int, Any]]:
    if not len(fields):
        return []
    return [
        (f.field_number, f.data if isinstance(f.data, bytes | int) else _unpacked(f.data))
        for f in fields
    ]


def _room(already_counted: int) -> int:
    return max(0, _MAX_NODES_OF_A_KIND - already_counted)


@functools.lru_cache(maxsize=1024)
def _as_text(descriptor: Any, content: bytes) -> str:
    """Printing a message is slow, and the same few attributes change in node after node."""
    message = message_factory.GetMessageClass(descriptor).FromString(content)
    return text_format.MessageToString(message, as_one_line=True, print_unknown_fields=True)
