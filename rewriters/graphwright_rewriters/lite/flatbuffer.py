"""A TFLite flatbuffer as Python objects and back, and small edits of one."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from graphwright_rewriters.support import buffers

_WEIGHT_ALIGNMENT = 16


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """LiteRT maps a weight only if it is aligned. It copies any other, with a warning."""

    def Pack(self, builder: Any) -> Any:  # noqa: N802
        if self.data is not None:
            builder.Prep(_WEIGHT_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def unpacked(content: bytes) -> Any:
    return flatbuffer_utils.convert_bytearray_to_object(content)


def packed(model: Any) -> bytes:
    for buffer in model.buffers:
        buffer.__class__ = _AlignedBuffer
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def spooled(content: bytes) -> buffers.Content:
    with buffers.Spool() as spool:
        return spool.add([content])


def builtin_of(model: Any, op: Any) -> int:
    code = model.operatorCodes[op.opcodeIndex]
    return int(max(code.builtinCode, code.deprecatedBuiltinCode))


def add_tensor(graph: Any, tensor: Any) -> int:
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def new_operator(model: Any, builtin: int, version: int, inputs: list[int], output: int) -> Any:
    op, known = schema.OperatorT(), [(c.builtinCode, c.version) for c in model.operatorCodes]
    if (builtin, version) not in known:
        model.operatorCodes.append(code := schema.OperatorCodeT())
        code.builtinCode, code.deprecatedBuiltinCode, code.version = builtin, builtin, version
        known.append((builtin, version))
    op.opcodeIndex, op.inputs, op.outputs = known.index((builtin, version)), inputs, [output]
    return op


def with_unique_names(content: buffers.Content) -> Any:
    """The model. An op goes by its result's name, and the converter gives some the same one."""
    model = unpacked(bytes(content))
    tensors, seen = list[Any](), Counter[bytes]()
    for graph in model.subgraphs:
        ports = {int(i) for part in (graph.inputs, graph.outputs) if part is not None for i in part}
        seen.update(graph.tensors[index].name for index in ports)
        tensors += (t for index, t in enumerate(graph.tensors or ()) if index not in ports)
    for tensor in tensors:
        seen[name := tensor.name] += 1
        if name and seen[name] > 1:
            tensor.name += b"#%d" % seen[name]
    return model


def with_aliases(content: bytes, aliases: Mapping[str, str]) -> bytes:
    """Each alias is one more key for the subgraph of a signature."""
    if not aliases:
        return content
    model = unpacked(content)
    signatures = {signature.signatureKey.decode(): signature for signature in model.signatureDefs}
    for key, owner in aliases.items():
        model.signatureDefs.append(alias := copy.copy(signatures[owner]))
        alias.signatureKey = key.encode()
    return packed(model)


def starting_at(content: bytes, shapes: Mapping[str, Sequence[int | None]]) -> bytes:
    """An open size is 1 until its caller resizes the input. These inputs start at other sizes."""
    if not shapes:
        return content
    edited = bytearray(content)
    model = schema.Model.GetRootAs(edited, 0)
    for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
        graph = model.Subgraphs(signature.SubgraphIndex())
        for port in map(signature.Inputs, range(signature.InputsLength())):
            tensor = graph.Tensors(port.TensorIndex())
            names = port.Name().decode(), tensor.Name().decode().removesuffix(":0")
            sizes = next((shapes[name] for name in names if name in shapes), ())
            for axis, size in enumerate(
                sizes if len(sizes) == tensor.ShapeSignatureLength() else ()
            ):
                if tensor.ShapeSignature(axis) < 0 < (size or 0) < 2**31:
                    tensor.ShapeAsNumpy()[axis] = size
    return bytes(edited)
