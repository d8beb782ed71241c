"""What a `StridedSlice` with constant bounds takes."""

from __future__ import annotations

from typing import NamedTuple

from graphwright_rewriters.graph import Node
from graphwright_rewriters.rewriting import Builder, Facts, New, Value

_MASKS = ("begin_mask", "end_mask", "shrink_axis_mask", "ellipsis_mask", "new_axis_mask")


class AxisSlice(NamedTuple):
    """`x[..., start:stop, ...]`, or `x[..., start, ...]` if it shrinks."""

    axis: int
    start: int | None
    stop: int | None
    shrinks: bool = False


def axis_slice(node: Node, facts: Facts) -> AxisSlice | None:
    """None unless it takes all of every other axis."""
    if node.op != "StridedSlice" or not facts.is_plain(node):
        return None
    bounds = [value for t in node.inputs[1:] if (value := facts.constant(t)) is not None]
    if (
        len(bounds) != 3
        or {b.shape for b in bounds} != {(bounds[0].size,)}
        or (bounds[2] != 1).any()
    ):
        return None
    (from_start, to_end, shrunk, ellipsis, new), count = map(node.attr, _MASKS), bounds[0].size
    parts = [p for p in range(count) if not (ellipsis | from_start & to_end & ~shrunk) >> p & 1]
    if new or len(parts) != 1 or ellipsis & (ellipsis - 1):
        return None
    [place], shape = parts, facts.shape(node.inputs[0])
    is_late = 0 < ellipsis < 1 << place
    if is_late and shape is None:
        return None
    axis = place + (len(shape or ()) - count if is_late else 0)
    start, stop = (int(bound[place]) for bound in bounds[:2])
    if shrunk >> place & 1:
        return None if from_start >> place & 1 else AxisSlice(axis, start, None, shrinks=True)
    return AxisSlice(
        axis, None if from_start >> place & 1 else start, None if to_end >> place & 1 else stop
    )


def picked_index(node: Node, facts: Facts) -> tuple[int, int] | None:
    """The axis and the index, if the node is `x[:, i]` or the like."""
    found = axis_slice(node, facts)
    return (found.axis, found.start or 0) if found and found.shrinks else None


def sliced(build: Builder, data: Value, part: AxisSlice) -> New:
    axis, start, stop, shrinks = part
    whole, own = (1 << axis) - 1, 1 << axis
    bounds = (start or 0, 0), ((start or 0) + 1 if shrinks else stop or 0, 0), (1, 1)
    return build.op(
        "StridedSlice",
        data,
        *(build.integers([*[other] * axis, last], "bounds") for last, other in bounds),
        role="slice",
        begin_mask=whole | own * (start is None),
        end_mask=whole | own * (stop is None and not shrinks),
        shrink_axis_mask=own * shrinks,
    )
