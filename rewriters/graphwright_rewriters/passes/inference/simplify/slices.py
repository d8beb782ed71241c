"""Slices and tiles that a plainer op does, which every runtime has."""

from __future__ import annotations

from graphwright_rewriters.rewriting import Builder, Match, New, Outcome, Rule, Value
from graphwright_rewriters.rewriting.patterns import constant, op

_MASKS = ("new_axis_mask", "ellipsis_mask", "begin_mask", "end_mask")
_UNIT_STRIDES = constant("strides", lambda strides: (strides == 1).all())


class ExpandSlice(Rule):
    """x[:, None] = expand_dims(x, 1), for any number of new axes."""

    pattern = op("StridedSlice", "x", "begin", "end", _UNIT_STRIDES, shrink_axis_mask=0)
    counts_as = "slices turned into ExpandDims"

    def check_match(self, match: Match) -> bool:
        new, ellipsis, from_start, to_end = map(match.root.attr, _MASKS)
        is_whole = (new | ellipsis | from_start & to_end) == (1 << match.strides.size) - 1
        return bool(new and is_whole) and not ellipsis & (new | ellipsis - 1)

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        (new, ellipsis), count = map(match.root.attr, _MASKS[:2]), match.strides.size
        axes = [axis for axis in range(count) if new >> axis & 1]
        # What follows an ellipsis has a known place only from the end.
        late = [axis - count for axis in reversed(axes) if 0 < ellipsis < 1 << axis]
        value: Value = match.x
        for axis in (*axes[: len(axes) - len(late)], *late):
            value = build.op("ExpandDims", value, build.integers(axis, "axis"))
        return value


class PlainSlice(Rule):
    """XLA's dynamic slice is a `Slice` whose start is kept within bounds."""

    pattern = op("XlaDynamicSlice", "x", "start", "sizes")
    counts_as = "dynamic slices made plain"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        shape = build.op("Shape", match.x, out_type=match.start.dtype)
        start = clamped(build, match.start, build.op("Sub", shape, match.sizes, role="room"))
        return build.op("Slice", match.x, start, match.sizes)


class RemoveTile(Rule):
    """tile(x, [1, 1]) = x."""

    pattern = op("Tile", "x", constant("times", lambda times: (times == 1).all()))
    counts_as = "tiles removed"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        shape = match.facts.shape(match.x)
        return match.x if shape is not None and match.times.shape == (len(shape),) else None


def clamped(build: Builder, start: Value, room: Value) -> New:
    """Where XLA begins a window, given how far in it may begin."""
    return build.op("Maximum", build.op("Minimum", start, room), build.op("ZerosLike", room))


RULES = ExpandSlice(), PlainSlice(), RemoveTile()
