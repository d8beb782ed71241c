"""Storing the weights of a float32 TFLite file in fewer bits, as its converter would.

The converter itself takes all of them or none, and a budget has to leave some in float.
"""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.lite.flatbuffer import add_tensor, builtin_of, new_operator

_OPS, _TYPES = schema.BuiltinOperator, schema.TensorType
_HYBRID = {_OPS.FULLY_CONNECTED: (0, 12), _OPS.CONV_2D: (0, 5), _OPS.DEPTHWISE_CONV_2D: (3, 6)}
"""The ops that take int8 weights as they are, with the channels' axis and the version for that."""
_LOOKUPS = (_OPS.GATHER, _OPS.EMBEDDING_LOOKUP)
_PRODUCTS = (_OPS.BATCH_MATMUL, _OPS.TRANSPOSE_CONV, _OPS.CONV_3D)
_DEQUANTIZE_VERSIONS = {"float16": 3, "int8": 5}
_ONE_SCALE_VERSIONS = {_OPS.FULLY_CONNECTED: 9, _OPS.GATHER: 2, _OPS.DEQUANTIZE: 2}
"""For int8 with one scale, which runtimes have known for longer."""
_FIRST_RUNTIMES = {
    (_OPS.FULLY_CONNECTED, 9): "2.3.0",
    (_OPS.FULLY_CONNECTED, 12): "2.17.0",
    (_OPS.CONV_2D, 5): "2.4.0",
    (_OPS.DEPTHWISE_CONV_2D, 6): "2.3.0",
    (_OPS.GATHER, 2): "1.14.0",
    (_OPS.DEQUANTIZE, 2): "1.14.0",
    (_OPS.DEQUANTIZE, 3): "1.15.0",
    (_OPS.DEQUANTIZE, 5): "2.7.0",
}
"""As in TensorFlow's `runtime_version.cc`, for the versions that are written here."""
_RUNTIME_KEY, _RUNTIME_BYTES = b"min_runtime_version", 16
# Each row of a table has a scale, so a shorter one would save little or grow.
_LEAST_A_ROW = 4
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)


class LiteWeight(NamedTuple):
    label: str
    """The converter numbers its constants, so one goes by the name of its first reader."""
    elements: int
    graph: Any
    tensor: int
    readers: list[tuple[Any, int]]


def weights_of(model: Any, least_elements: int) -> Iterator[LiteWeight]:
    for graph in model.subgraphs:
        readers = defaultdict(list)
        for op in graph.operators or ():
            for slot, index in enumerate(op.inputs if op.inputs is not None else ()):
                readers[int(index)].append((op, slot))
        for index, found in readers.items():
            value = _value(model, graph.tensors[index]) if index >= 0 else None
            if value is None or value.size < max(least_elements, 2) or index in graph.outputs:
                continue
            if max(-value.min(), value.max()) <= _LARGEST_WEIGHT and len(found[0][0].outputs):
                yield LiteWeight(label_of(graph, found[0][0]), value.size, graph, index, found)


def label_of(graph: Any, op: Any) -> str:
    return str(graph.tensors[op.outputs[0]].name.decode(errors="replace"))


def is_storable(model: Any, weight: LiteWeight, dtype: str) -> bool:
    """In 8 bits, only the matrices, filters and tables are."""
    kinds = ((builtin_of(model, op), slot) for op, slot in weight.readers)
    rows = weight.graph.tensors[weight.tensor].shape[0]
    lookups = _LOOKUPS if weight.elements >= _LEAST_A_ROW * rows else ()
    return dtype == "float16" or all(
        (code in (*_HYBRID, *_PRODUCTS) and slot == 1) or code in lookups for code, slot in kinds
    )


def store(model: Any, weights: Collection[LiteWeight], dtype: str) -> None:
    narrowed: dict[tuple[int, int | None], tuple[int, Any]] = {}
    for weight in weights:
        tensor = weight.graph.tensors[weight.tensor]
        codes = {builtin_of(model, op) for op, _ in weight.readers}
        is_hybrid = dtype == "int8" and len(codes) == 1 and codes <= _HYBRID.keys()
        axis = _HYBRID[min(codes)][0] if is_hybrid else _axis(codes, len(tensor.shape))
        key = tensor.buffer, axis if dtype == "int8" else None
        if key not in narrowed:
            narrowed[key] = _add_buffer(model, _value(model, tensor), key[1])
        is_table = dtype == "int8" and all(_gathers_rows(model, *use) for use in weight.readers)
        narrow = tensor if is_hybrid or is_table else copy.copy(tensor)
        narrow.buffer, narrow.quantization = narrowed[key]
        narrow.type = _TYPES.INT8 if dtype == "int8" else _TYPES.FLOAT16
        if is_hybrid:
            _make_hybrid(model, weight)
        elif is_table:
            _look_up_first(model, weight)
        else:
            _widen(
                model,
                weight,
                narrow,
                _version(_OPS.DEQUANTIZE, narrow, _DEQUANTIZE_VERSIONS[dtype]),
            )
    used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors or ()}
    for number in {number for number, _ in narrowed} - used:
        model.buffers[number].data = None
    _state_runtime(model)


def _state_runtime(model: Any) -> None:
    """The converter has stated the oldest that runs the float32 file."""
    [buffer] = (model.buffers[item.buffer] for item in model.metadata if item.name == _RUNTIME_KEY)
    stated = bytes(buffer.data).rstrip(b"\0").decode()
    needed = (_FIRST_RUNTIMES.get((c.builtinCode, c.version), "") for c in model.operatorCodes)
    newest = max(stated, *needed, key=lambda text: list(map(int, re.findall(r"\d+", text))))
    buffer.data = np.frombuffer(newest.encode().ljust(_RUNTIME_BYTES, b"\0"), np.uint8)


def _value(model: Any, tensor: Any) -> Any:
    data = model.buffers[tensor.buffer].data
    if tensor.type != _TYPES.FLOAT32 or data is None or not len(data) or tensor.sparsity:
        return None
    return np.frombuffer(data, np.float32).reshape(() if tensor.shape is None else tensor.shape)


def _axis(codes: set[int], rank: int) -> int:
    """Each row of a table and each output of a product gets a scale."""
    return rank - 1 if codes <= {_OPS.BATCH_MATMUL, _OPS.CONV_3D} else 0


def _add_buffer(model: Any, value: Array, axis: int | None) -> tuple[int, Any]:
    """Its number, and for int8 along an axis the tensor's scales."""
    buffer, ranges = schema.BufferT(), None
    if axis is None:
        narrow = value.astype(np.float16)
    else:
        others = tuple(other for other in range(value.ndim) if other != axis)
        largest = np.abs(value).max(others, keepdims=True)
        scales = np.where(largest > 2**-100, largest / 127, np.float32(2**-100))
        narrow = np.rint(value / scales).astype(np.int8)
        ranges = schema.QuantizationParametersT()
        ranges.scale, ranges.quantizedDimension = scales.ravel(), axis
        ranges.zeroPoint = np.zeros(scales.size, np.int64)
    buffer.data = narrow.reshape(-1).view(np.uint8)
    model.buffers.append(buffer)
    return len(model.buffers) - 1, ranges


def _version(builtin: int, tensor: Any, usual: int) -> int:
    has_one_scale = tensor.quantization is not None and len(tensor.quantization.scale) == 1
    return _ONE_SCALE_VERSIONS.get(builtin, usual) if has_one_scale else usual


def _make_hybrid(model: Any, weight: LiteWeight) -> None:
    for op, _ in weight.readers:
        code, builtin = model.operatorCodes[op.opcodeIndex], builtin_of(model, op)
        version = _version(builtin, weight.graph.tensors[weight.tensor], _HYBRID[builtin][1])
        code.version = max(code.version, version)
        if isinstance(op.builtinOptions, schema.FullyConnectedOptionsT):
            op.builtinOptions.asymmetricQuantizeInputs = True


def _widen(model: Any, weight: LiteWeight, narrow: Any, version: int) -> None:
    """The tensor becomes the result of a DEQUANTIZE, which LiteRT runs once."""
    graph = weight.graph
    graph.tensors[weight.tensor].buffer = 0
    narrow.name += b"/stored"
    widening = new_operator(
        model, _OPS.DEQUANTIZE, version, [add_tensor(graph, narrow)], weight.tensor
    )
    graph.operators.insert(0, widening)


def _gathers_rows(model: Any, op: Any, slot: int) -> bool:
    options = op.builtinOptions
    return builtin_of(model, op) == _OPS.GATHER and not (slot or options.axis or options.batchDims)


def _look_up_first(model: Any, weight: LiteWeight) -> None:
    """Only the rows that are gathered are widened, so the table takes no memory of its own."""
    graph, table = weight.graph, weight.graph.tensors[weight.tensor]
    ones, unit = [1] * (len(table.shape) - 1), schema.QuantizationParametersT()
    # GATHER takes one scale for a whole tensor, so those of the rows are a table of their own.
    model.buffers.append(buffer := schema.BufferT())
    buffer.data = table.quantization.scale.view(np.uint8)
    table.quantization, unit.scale, unit.zeroPoint = unit, [1.0], [0]
    scales = _like(table, "scales", _TYPES.FLOAT32, ones)
    scales.buffer = len(model.buffers) - 1
    all_scales = add_tensor(graph, scales)
    for op, _ in weight.readers:
        place, result = graph.operators.index(op), int(op.outputs[0])
        rows = _like(graph.tensors[result], "rows", _TYPES.INT8)
        rows.quantization = unit
        narrow, wide, factors = (
            add_tensor(graph, tensor)
            for tensor in (
                rows,
                _like(rows, "wide", _TYPES.FLOAT32),
                _like(rows, "scales", _TYPES.FLOAT32, ones),
            )
        )
        scaling = copy.copy(op)
        scaling.inputs, scaling.outputs, op.outputs = (
            [all_scales, op.inputs[1]],
            [factors],
            [narrow],
        )
        code = model.operatorCodes[op.opcodeIndex]
        code.version = max(code.version, _ONE_SCALE_VERSIONS[_OPS.GATHER])
        product = new_operator(model, _OPS.MUL, 1, [wide, factors], result)
        product.builtinOptionsType = schema.BuiltinOptions.MulOptions
        product.builtinOptions = schema.MulOptionsT()
        version = _ONE_SCALE_VERSIONS[_OPS.DEQUANTIZE]
        widening = new_operator(model, _OPS.DEQUANTIZE, version, [narrow], wide)
        graph.operators[place + 1 : place + 1] = [scaling, widening, product]


def _like(tensor: Any, role: str, kind: int, last_sizes: Sequence[int] = ()) -> Any:
    new = copy.copy(tensor)
    new.name, new.type, new.quantization = tensor.name + f"/{role}".encode(), kind, None
    for field in ("shape", "shapeSignature"):
        if (sizes := getattr(tensor, field)) is not None:
            setattr(new, field, [*sizes[: len(sizes) - len(last_sizes)], *last_sizes])
    return new
