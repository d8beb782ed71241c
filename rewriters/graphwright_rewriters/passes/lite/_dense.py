"""A list as one tensor, with a row for each element.

A size of the elements that is open when the list is made starts at 0, and the first write pads it.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.rewriting import Builder, New, Value


class DenseList(NamedTuple):
    dtype: int
    length: int | None
    element: Shape
    grows: bool = False
    """Whether a write past the end makes it longer."""

    @property
    def shape(self) -> Shape:
        return self.length, *self.element

    def zeros(self, build: Builder, length: Value) -> New:
        return build.zeros([length, *self.element], self.dtype)

    def length_of(self, build: Builder, rows: Value) -> New:
        return build.gather(self._sizes(build, rows), build.integers(0, "first"), Tparams=DT_INT32)

    def with_element(self, build: Builder, rows: Value, index: Value, element: Value) -> New:
        row = build.op("ExpandDims", element, build.integers(0, "axis"), role="row")
        return row if self.length == 1 else self.with_rows(build, rows, index, row)

    def with_rows(self, build: Builder, rows: Value, start: Value, written: Value) -> New:
        zeros = [build.integers(0, "origin")] * len(self.element)
        place = build.op("Pack", start, *zeros, role="place")
        if self.grows or None in self.element:
            ends = build.op("AddV2", place, self._sizes(build, written), role="ends")
            rows = self.padded(build, rows, ends)
        return build.op("XlaDynamicUpdateSlice", rows, written, place, T=self.dtype)

    def padded(self, build: Builder, rows: Value, sizes: Value) -> New:
        """No shorter than it is. Elements are never cut, so an odd one out fails, as in a stack."""
        rank = len(self.shape)
        lacking = build.op("Sub", sizes, self._sizes(build, rows), role="lacking")
        least = build.integers([0, *[-1] * (rank - 1)], "least")
        after = build.op("Maximum", lacking, least, role="after")
        paddings = build.op("Pack", build.integers([0] * rank, "before"), after, axis=1)
        return build.op("Pad", rows, paddings, T=self.dtype)

    def _sizes(self, build: Builder, rows: Value) -> New:
        return build.op("Shape", rows, T=self.dtype, out_type=DT_INT32)
