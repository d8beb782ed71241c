"""Calibration: the range of each activation of a float32 file, on real inputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python.optimize import calibrator

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.lite.flatbuffer import add_tensor, new_operator, packed, unpacked

# Other inputs go past the ranges of the samples, and clipping costs far more than a coarser step.
_HEADROOM = 1.25


def calibrated(model: Any, feeds: Iterable[tuple[str, dict[str, Array]]]) -> bytes:
    """The file, with the ranges that it has on these feeds, each with its signature's key."""
    content = calibrator.add_intermediate_tensors(packed(model))
    watched, model = unpacked(content), unpacked(content)
    for graph in watched.subgraphs:
        _keep_apart(watched, graph)
    watched = unpacked(calibrator.Calibrator(packed(watched)).calibrate(lambda: iter(feeds)))
    for graph, twin in zip(model.subgraphs, watched.subgraphs, strict=True):
        for tensor, measured in zip(graph.tensors or (), twin.tensors or (), strict=False):
            if (ranges := measured.quantization) and ranges.min is not None:
                ranges.min, ranges.max = _HEADROOM * ranges.min, _HEADROOM * ranges.max
                tensor.quantization = ranges
    return packed(model)


def _keep_apart(model: Any, graph: Any) -> None:
    """Give each activation one more reader, so that no op writes its result over it.

    TFLite's calibrator looks at an op's inputs after it has run, and would add the result's range.
    """
    operators = []
    for op in graph.operators or ():
        operators.append(op)
        for index in op.inputs if op.inputs is not None else ():
            if index >= 0 and graph.tensors[index].type == schema.TensorType.FLOAT32:
                sizes = schema.TensorT()
                sizes.type, sizes.name = schema.TensorType.INT32, b"sizes"
                shape = schema.BuiltinOperator.SHAPE
                reader = new_operator(model, shape, 1, [index], add_tensor(graph, sizes))
                reader.builtinOptionsType = schema.BuiltinOptions.ShapeOptions
                reader.builtinOptions = schema.ShapeOptionsT()
                reader.builtinOptions.outType = sizes.type
                operators.append(reader)
    graph.operators = operators
