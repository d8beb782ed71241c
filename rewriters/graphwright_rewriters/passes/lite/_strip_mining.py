"""Strip mining: a loop that writes a row in each iteration becomes a loop over chunks of rows.

LiteRT copies every variable of a loop in every iteration, so filling `n` rows would move `n * n`.
An inner loop fills `sqrt(n)` rows at a time, and the outer one puts those in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_BOOL, DT_FLOAT, DT_INT32

from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.graph import Function, Node, Tensor
from graphwright_rewriters.graph.walk import behind_identities, reach
from graphwright_rewriters.passes.lite._dense import DenseList
from graphwright_rewriters.rewriting import Builder, New, Rewriter, Value
from graphwright_rewriters.rewriting.functions import (
    Shapes,
    declare_arguments,
    naming,
    new_function,
    returned_dtypes,
)
from graphwright_rewriters.rewriting.loops import declared_shapes

SHORT_LENGTH = 32
"""Up to here the copies cost less than a second loop."""


class RowWrite(NamedTuple):
    """A loop variable that the body only writes, in the row that a counter gives."""

    slot: int
    counter: int
    element: Tensor


def row_write_by(write: Node, loop: Loop) -> RowWrite | None:
    answers = [tensor.dtype for tensor in loop.cond.results.inputs]
    if not write.is_well_formed or answers != [DT_BOOL]:
        return None
    rows, index, element = write.inputs
    slot, counter = loop.slot_of(rows), loop.slot_of(index)
    if slot is None or counter is None or loop.step_of(counter) != 1:
        return None
    readers = reach(
        [loop.body.arguments[slot], loop.cond.arguments[slot]],
        lambda node: [user for user, _ in node.uses if user is write or user.op == "Identity"],
    )
    others = [use for node in readers for use in node.uses if use.node not in readers]
    is_returned = behind_identities(loop.body.results.inputs[slot]).node is write
    is_alone = others == [(loop.body.results, slot)] and not write.control_users
    return RowWrite(slot, counter, element) if is_returned and is_alone else None


def strip_mine(loop: Loop, fillings: Mapping[RowWrite, DenseList], rewriter: Rewriter) -> None:
    """The loop has no effects, since its condition is asked again after each chunk."""
    results = list(loop.body.results.inputs)
    for filling in fillings:
        results[filling.slot] = filling.element
    rewriter.set_inputs(loop.body.results, results)
    nest, attrs = _Nest(loop, fillings, rewriter), loop.node.edit_attrs()
    attrs["cond"].func.name, attrs["body"].func.name = (
        nest.outer_cond().name,
        nest.outer_body().name,
    )


class _Nest:
    """The inner loop has two more variables: how many rows it has filled, and how many fit."""

    def __init__(
        self, loop: Loop, fillings: Mapping[RowWrite, DenseList], rewriter: Rewriter
    ) -> None:
        self._loop, self._fillings, self._rewriter = loop, fillings, rewriter
        self._chunks = {f.slot: d._replace(length=None, grows=False) for f, d in fillings.items()}
        self._dtypes = list(loop.node.attr("T"))
        self._shapes = declared_shapes(loop, rewriter.facts)
        self._inner_dtypes = [*self._dtypes, DT_INT32, DT_INT32]
        self._inner_shapes = [*self._shapes, (), ()]
        for slot, chunk in self._chunks.items():
            self._inner_shapes[slot] = chunk.shape
        for function in (loop.cond, loop.body):
            # They are given the whole tensor or a chunk, and read neither.
            shapes = enumerate(self._shapes)
            declare_arguments(function, [None if n in self._chunks else s for n, s in shapes])

    def outer_cond(self) -> Function:
        """The converter wants a loop's functions to be its own."""
        function, build, given = self._function("more", self._dtypes, self._shapes, [DT_BOOL])
        return self._returning(function, [_call(build, self._loop.cond, given)])

    def outer_body(self) -> Function:
        function, build, given = self._function("chunks", self._dtypes, self._shapes, self._dtypes)
        first, dense = next(iter(self._fillings.items()))
        length = build.op("Cast", dense.length_of(build, given[first.slot]), DstT=DT_FLOAT)
        root = build.op("Cast", build.op("Sqrt", length), DstT=DT_INT32)
        size = build.op("AddV2", root, build.integers(1, "one"), role="chunk_length")
        starts = [*given, build.integers(0, "filled"), size]
        for slot, chunk in self._chunks.items():
            starts[slot] = chunk.zeros(build, size)
        inner = build.op(
            self._loop.node.op,
            *starts,
            cond=naming(self._inner_cond()),
            body=naming(self._inner_body()),
            output_shapes=self._inner_shapes,
        )
        results: list[Value] = [inner.output(slot) for slot in range(len(given))]
        for (slot, counter, _), dense in self._fillings.items():
            rest = [build.integers(-1, "all")] * len(dense.element)
            sizes = build.op("Pack", inner.output(len(given)), *rest, role="filled")
            origin = build.integers([0] * len(dense.shape), "origin")
            filled = build.op("Slice", inner.output(slot), origin, sizes)
            results[slot] = dense.with_rows(build, given[slot], given[counter], filled)
        return self._returning(function, results)

    def _inner_cond(self) -> Function:
        dtypes, shapes = self._inner_dtypes, self._inner_shapes
        function, build, (*given, filled, size) = self._function("room", dtypes, shapes, [DT_BOOL])
        goes_on = _call(build, self._loop.cond, given)
        has_room = build.op("Less", filled, size)
        return self._returning(function, [build.op("LogicalAnd", goes_on, has_room)])

    def _inner_body(self) -> Function:
        dtypes, shapes = self._inner_dtypes, self._inner_shapes
        function, build, (*given, filled, size) = self._function("rows", dtypes, shapes, dtypes)
        step = _call(build, self._loop.body, given)
        results: list[Value] = [step.output(slot) for slot in range(len(given))]
        for slot, chunk in self._chunks.items():
            results[slot] = chunk.with_element(build, given[slot], filled, results[slot])
        more = build.op("AddV2", filled, build.integers(1, "one"))
        return self._returning(function, [*results, more, size])

    def _function(
        self, role: str, dtypes: Sequence[int], shapes: Shapes, returned: Sequence[int]
    ) -> tuple[Function, Builder, list[Value]]:
        name = f"{self._loop.body.name}_{role}"
        function = new_function(name, dtypes, shapes, returned, self._rewriter)
        return function, Builder(function.arguments[0]), list(map(Tensor, function.arguments))

    def _returning(self, function: Function, results: Sequence[Value]) -> Function:
        tensors = [self._rewriter.tensor(function, value) for value in results]
        self._rewriter.set_inputs(function.results, tensors)
        return function


def _call(build: Builder, function: Function, arguments: Sequence[Value]) -> New:
    returned = returned_dtypes(function)
    return build.op("StatefulPartitionedCall", *arguments, f=naming(function), Tout=returned)
