"""Storing the weights of a float32 TFLite file in fewer bits, as its converter would.

The converter itself takes all of them or none, and a budget has to leave some in float.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from graphwright_rewriters.graph.values import Array

_OPS, _TYPES = schema.BuiltinOperator, schema.TensorType
_HYBRID = {_OPS.FULLY_CONNECTED: (0, 12), _OPS.CONV_2D: (0, 5), _OPS.DEPTHWISE_CONV_2D: (3, 6)}
"""The ops that take int8 weights as they are, with the channels' axis and the version for that."""
_LOOKUPS = (_OPS.GATHER, _OPS.EMBEDDING_LOOKUP)
_PRODUCTS = (_OPS.BATCH_MATMUL, _OPS.TRANSPOSE_CONV, _OPS.CONV_3D)
_DEQUANTIZE_VERSIONS = {"float16": 3, "int8": 5}
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)


class Weight(NamedTuple):
    label: str
    """The converter numbers its constants, so one goes by the name of its first reader."""
    elements: int
    graph: Any
    tensor: int
    readers: list[tuple[Any, int]]


def weights_of(model: Any, least_elements: int) -> Iterator[Weight]:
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
                yield Weight(label_of(graph, found[0][0]), value.size, graph, index, found)


def label_of(graph: Any, op: Any) -> str:
    return str(graph.tensors[op.outputs[0]].name.decode(errors="replace"))


def is_storable(model: Any, weight: Weight, dtype: str) -> bool:
    """In 8 bits, only the matrices, filters and tables are."""
    kinds = ((_code(model, op), slot) for op, slot in weight.readers)
    return dtype == "float16" or all(
        (code in (*_HYBRID, *_PRODUCTS) and slot == 1) or code in _LOOKUPS for code, slot in kinds
    )


def store(model: Any, weights: Collection[Weight], dtype: str) -> None:
    narrowed: dict[tuple[int, int | None], tuple[int, Any]] = {}
    for weight in weights:
        tensor = weight.graph.tensors[weight.tensor]
        codes = {_code(model, op) for op, _ in weight.readers}
        is_hybrid = dtype == "int8" and len(codes) == 1 and codes <= _HYBRID.keys()
        axis = _HYBRID[min(codes)][0] if is_hybrid else _axis(codes, len(tensor.shape))
        key = tensor.buffer, axis if dtype == "int8" else None
        if key not in narrowed:
            narrowed[key] = _add_buffer(model, _value(model, tensor), key[1])
        narrow = tensor if is_hybrid else copy.copy(tensor)
        narrow.buffer, narrow.quantization = narrowed[key]
        narrow.type = _TYPES.INT8 if dtype == "int8" else _TYPES.FLOAT16
        if is_hybrid:
            _make_hybrid(model, weight)
        else:
            _widen(model, weight, narrow, _DEQUANTIZE_VERSIONS[dtype])
    used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors or ()}
    for number in {number for number, _ in narrowed} - used:
        model.buffers[number].data = None


def _value(model: Any, tensor: Any) -> Any:
    data = model.buffers[tensor.buffer].data
    if tensor.type != _TYPES.FLOAT32 or data is None or not len(data) or tensor.sparsity:
        return None
    return np.frombuffer(data, np.float32).reshape(() if tensor.shape is None else tensor.shape)


def _code(model: Any, op: Any) -> int:
    code = model.operatorCodes[op.opcodeIndex]
    return int(max(code.builtinCode, code.deprecatedBuiltinCode))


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


def _make_hybrid(model: Any, weight: Weight) -> None:
    for op, _ in weight.readers:
        code = model.operatorCodes[op.opcodeIndex]
        code.version = max(code.version, _HYBRID[_code(model, op)][1])
        if isinstance(op.builtinOptions, schema.FullyConnectedOptionsT):
            op.builtinOptions.asymmetricQuantizeInputs = True


def _widen(model: Any, weight: Weight, narrow: Any, version: int) -> None:
    """The tensor becomes the result of a DEQUANTIZE, which LiteRT runs once."""
    graph, codes = weight.graph, model.operatorCodes
    if not (codes[-1].builtinCode == _OPS.DEQUANTIZE and codes[-1].version == version):
        codes.append(schema.OperatorCodeT())
        codes[-1].builtinCode = codes[-1].deprecatedBuiltinCode = _OPS.DEQUANTIZE
        codes[-1].version = version
    graph.tensors[weight.tensor].buffer = 0
    narrow.name += b"/stored"
    graph.tensors.append(narrow)
    op = schema.OperatorT()
    op.opcodeIndex, op.inputs, op.outputs = (
        len(codes) - 1,
        [len(graph.tensors) - 1],
        [weight.tensor],
    )
    graph.operators.insert(0, op)
