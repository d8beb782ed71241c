"""The regions between a file's layers: connected ops with no weights, such as a norm."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from tensorflow.lite.python import schema_py_generated as schema

from graphwright_rewriters.lite.flatbuffer import builtin_of
from graphwright_rewriters.lite.weights import label_of


def regions_of(model: Any, layers: Collection[str]) -> Iterator[list[str]]:
    """The labels of each one's ops, in the order in which they run. `layers` has the others'."""
    for graph in model.subgraphs:
        regions: dict[int, list[int]] = {}
        """By tensor, the places of the ops in the region that writes it."""
        found: list[list[int]] = []
        for place, op in enumerate(graph.operators or ()):
            read, written = _floats(graph, op.inputs), _floats(graph, op.outputs)
            is_shape = builtin_of(model, op) == schema.BuiltinOperator.SHAPE
            has_label = op.outputs is not None and len(op.outputs)
            if is_shape or not (has_label and (read or written)) or label_of(graph, op) in layers:
                continue
            found.append(region := [place])
            for other in (regions[index] for index in read if index in regions):
                if other is not region:
                    region += other
                    for member in other:
                        outputs = _floats(graph, graph.operators[member].outputs)
                        regions |= dict.fromkeys(outputs, region)
                    other.clear()
            regions |= dict.fromkeys(written, region)
        for region in filter(None, found):
            yield [label_of(graph, graph.operators[place]) for place in sorted(region)]


def _floats(graph: Any, indices: Any) -> list[int]:
    given = (int(index) for index in (() if indices is None else indices) if index >= 0)
    return [index for index in given if graph.tensors[index].type == schema.TensorType.FLOAT32]
