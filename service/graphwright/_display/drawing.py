"""Small before-and-after drawings of the parts of a graph that changed, laid out for SVG."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphwright_protos.v1.report_pb2 import Diff, ScopeDiff

BOX_WIDTH, BOX_HEIGHT = 132, 34

_MAX_PARTS = 6
_MAX_NODES, _MAX_SOURCES = 9, 3
_COLUMN, _ROW = BOX_WIDTH + 12, BOX_HEIGHT + 22


class Box(NamedTuple):
    name: str
    op: str
    kind: str
    """added, removed, changed, or kept for a neighbour that did not change."""
    x: int
    y: int


class Drawing(NamedTuple):
    boxes: list[Box]
    edges: list[tuple[Box, Box]]
    width: int
    height: int


class Part(NamedTuple):
    title: str
    before: Drawing
    after: Drawing


class _Node(NamedTuple):
    op: str
    kind: str
    sources: list[str]


def changed_parts(diff: Diff) -> list[Part]:
    """The surroundings of one change of each kind. Mere removals and additions show little."""
    scopes = (scope for scope in diff.scopes if scope.status == ScopeDiff.STATUS_CHANGED)
    kinds: dict[tuple[frozenset[str], ...], Part] = {}
    for part in (part for scope in scopes for part in _parts(scope)):
        ops = (frozenset(box.op for box in side.boxes) for side in (part.before, part.after))
        kinds.setdefault(tuple(ops), part)
    two_sided = [part for ops, part in kinds.items() if all(ops)]
    return (two_sided or list(kinds.values()))[:_MAX_PARTS]


def _parts(scope: ScopeDiff) -> Iterator[Part]:
    before = {n.name: _Node(n.op, "removed", list(map(_source, n.inputs))) for n in scope.removed}
    after = {n.name: _Node(n.op, "added", list(map(_source, n.inputs))) for n in scope.added}
    for node in scope.changed:
        old_op = next((c.before for c in node.fields if c.field in ("op", "opcode")), node.op)
        edges = [c for c in node.fields if c.field.startswith("input ") or c.field == "operands"]
        old, new = (
            [_source(n) for c in edges for n in getattr(c, side).split(", ") if n]
            for side in ("before", "after")
        )
        before[node.name], after[node.name] = (
            _Node(old_op, "changed", old),
            _Node(node.op, "changed", new),
        )
    drawn: set[str] = set()
    # A node whose op or inputs changed is where a rewrite shows best.
    starts = sorted(
        before | after,
        key=lambda n: not (n in before and n in after and before[n].sources and after[n].sources),
    )
    for start in starts:
        if start not in drawn:
            sides = [_upstream(start, nodes) for nodes in (before, after)]
            drawn.update(*sides)
            title = f"{start} in {scope.name}" if scope.name else start
            yield Part(title, _lay_out(sides[0], before), _lay_out(sides[1], after))


def _source(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _upstream(start: str, nodes: dict[str, _Node]) -> dict[str, int]:
    """The nearest nodes that lead to one, each with its distance."""
    depths = {start: 0} if start in nodes else {}
    order = list(depths)
    for name in order:
        for source in nodes[name].sources[:_MAX_SOURCES] if name in nodes else ():
            if source not in depths and len(depths) < _MAX_NODES:
                depths[source] = depths[name] + 1
                order.append(source)
    return depths


def _lay_out(depths: dict[str, int], nodes: dict[str, _Node]) -> Drawing:
    rows: defaultdict[int, list[str]] = defaultdict(list)
    for name, depth in depths.items():
        rows[depth].append(name)
    width = max(map(len, rows.values()), default=1) * _COLUMN
    boxes = {}
    for depth, names in rows.items():
        for column, name in enumerate(names):
            node = nodes.get(name, _Node("", "kept", []))
            x = (width - len(names) * _COLUMN) // 2 + column * _COLUMN + 6
            boxes[name] = Box(name, node.op, node.kind, x, (len(rows) - 1 - depth) * _ROW + 4)
    edges = [
        (boxes[s], box)
        for name, box in boxes.items()
        if name in nodes
        for s in nodes[name].sources
        if s in boxes
    ]
    return Drawing(list(boxes.values()), edges, width, max(len(rows), 1) * _ROW - 14)
