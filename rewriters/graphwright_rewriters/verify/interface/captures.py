"""Stand-ins for the tables and iterators that a step captures, which never leave its job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from copy import copy

from tensorflow.core.framework.types_pb2 import DT_INT32, DT_VARIANT

from graphwright_rewriters.analysis.effects import ANONYMOUS_NAME, SCRATCH_ATTR
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.handles import Origins
from graphwright_rewriters.graph.tensors import shape_from_proto
from graphwright_rewriters.rewriting import Builder, New, Rewriter

_OPTIONAL = "IteratorGetNextAsOptional"
_READING_OPS = ("IteratorGetNext", "IteratorGetNextSync", _OPTIONAL)
# A loop that reads to the end must have one.
_BATCHES = 8


def stand_in_for_tables(graph: Graph) -> None:
    """Each becomes an empty table, so that every key gets the default."""
    for table, [lookup, *_] in _handed_to(graph, "LookupTableFindV2").items():
        dtypes = {"key_dtype": lookup.attr("Tin"), "value_dtype": lookup.attr("Tout")}
        empty = Builder(table).op("MutableHashTableV2", shared_name=table.name, **dtypes)
        Rewriter(graph).reset(table, empty)


def stand_in_for_iterators(graph: Graph) -> list[Node]:
    """Nothing can be fed in a branch, a loop or a call. So an iterator that is read there becomes
    a variable that holds a batch, which is fed.

    Gives another variable for each, which counts its reads and so is compared like any other.
    """
    rewriter, counters = Rewriter(graph), []
    for iterator, nodes in _handed_to(graph, *_READING_OPS).items():
        if any(node.scope is not graph.main or node.op == _OPTIONAL for node in nodes):
            counters.append(rewriter.add(graph.main, _new_counter(iterator)))
            _hold_batch(iterator, nodes[0], counters[-1], rewriter)
            for node in nodes:
                _read_batch(node, counters[-1], rewriter)
    return counters


def _handed_to(graph: Graph, *ops: str) -> dict[Node, list[Node]]:
    """Each input of the graph whose handle reaches one of these ops, with those nodes."""
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    if found := [node for node in graph.with_op(*ops) if node.is_well_formed]:
        origins = Origins(graph)
        for node in found:
            source = origins.of(node.inputs[0])
            if source and source.op == "Placeholder" and source.scope is graph.main:
                readers[source].append(node)
    return readers


def _hold_batch(iterator: Node, reader: Node, counter: Node, rewriter: Rewriter) -> None:
    build, main = Builder(iterator), iterator.scope
    shapes = map(shape_from_proto, reader.attr("output_shapes", ()))
    parts = [
        build.op("Placeholder", role=f"batch_{index}", dtype=dtype, shape=shape)
        for index, (dtype, shape) in enumerate(
            zip(reader.attr("output_types"), shapes, strict=False)
        )
    ]
    attrs = {"dtype": DT_VARIANT, "shape": (), "shared_name": ANONYMOUS_NAME, SCRATCH_ATTR: True}
    holder = build.op("VarHandleOp", role="holder", **attrs)
    batch = build.op("OptionalFromValue", *parts)
    filled = rewriter.add(main, build.op("AssignVariableOp", holder, batch))
    rewriter.reset(iterator, build.op("Identity", holder).after([filled, counter]))


def _read_batch(reader: Node, top_counter: Node, rewriter: Rewriter) -> None:
    build, scope = Builder(reader), reader.scope

    def add(new: New, waits: Sequence[Node]) -> Node:
        return rewriter.add(scope, new.after(waits))

    # Handles of one shared name are one variable, in any function.
    counter = Tensor(top_counter) if scope is top_counter.scope else build.like(top_counter)
    count = add(build.op("ReadVariableOp", counter, dtype=DT_INT32), list(reader.controls))
    counted = add(build.op("AssignAddVariableOp", counter, build.integers(1, "one")), [count])
    batch = build.op("ReadVariableOp", reader.inputs[0], dtype=DT_VARIANT).after([counted])
    if reader.op != _OPTIONAL:
        stated = {key: copy(reader.proto.attr[key]) for key in ("output_types", "output_shapes")}
        rewriter.reset(reader, build.op("OptionalGetValue", batch, **stated))
        return
    sides = build.op(
        "Switch", batch, build.op("Less", Tensor(count), build.integers(_BATCHES, "n"))
    )
    nothing = build.op("OptionalNone").after([add(build.op("Identity", sides), [])])
    rewriter.reset(reader, build.op("Identity", build.op("Merge", sides.output(1), nothing)))


def _new_counter(iterator: Node) -> New:
    attrs = {"dtype": DT_INT32, "shape": (), "shared_name": f"{iterator.name}/reads"}
    return Builder(iterator).op("VarHandleOp", role="reads", **attrs)
