"""The requests that TensorFlow Serving runs as it loads a model. If one fails, so does the load.

They are `PredictionLog` messages in a TFRecord file. TensorFlow lacks those types, so their few
fields are read and written by number.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo
from tensorflow.python.lib.io._pywrap_record_io import RecordIterator

from graphwright_rewriters.graph.protowire import DamagedError, fields, varint
from graphwright_rewriters.graph.tensors import (
    Shape,
    dtype_name,
    format_shape,
    merge_shapes,
    shape_from_proto,
)
from graphwright_rewriters.models.interface.keys import DEFAULT_SIGNATURE
from graphwright_rewriters.support.buffers import Content, chunks
from graphwright_rewriters.support.wording import quoted

FILE_NAME = "assets.extra/tf_serving_warmup_requests"
MAX_REQUESTS = 1000
"""The server refuses a file with more."""

_CLASSIFY, _REGRESS, _MULTI_INFERENCE, _PREDICT = 2, 3, 4, 6
_REQUEST = 1
_MODEL_SPEC, _INPUTS, _OUTPUT_FILTER = 1, 2, 3
_SIGNATURE_NAME = 3
_KEY, _VALUE = 1, 2
_EXAMPLE_LISTS, _EXAMPLES = (1, 2), 1

Signatures = Mapping[str, SignatureDef]


class _MisfitError(Exception):
    """What a request has that the model does not take."""


def write(requests: Iterable[tuple[str, Mapping[str, TensorProto]]]) -> bytes:
    """The file with these Predict requests: each a signature's key, and its inputs."""
    with tempfile.TemporaryDirectory() as folder:
        with tf.io.TFRecordWriter(str(path := Path(folder, "requests"))) as writer:
            for key, inputs in requests:
                request = _field(_MODEL_SPEC, _field(_SIGNATURE_NAME, key.encode()))
                for name, tensor in sorted(inputs.items()):
                    entry = _field(_KEY, name.encode()) + _field(_VALUE, tensor.SerializeToString())
                    request += _field(_INPUTS, entry)
                writer.write(_field(_PREDICT, _field(_REQUEST, request)))
        return path.read_bytes()


def misfit(content: Content, signatures: Signatures) -> str | None:
    """Why the server would refuse this file beside these signatures, if it would."""
    number = 0
    try:
        for number, record in enumerate(_records(content), start=1):
            if number > MAX_REQUESTS:
                return f"it has more than {MAX_REQUESTS:,} requests"
            _check_log(record, signatures)
    except _MisfitError as error:
        return f"its request {number} {error}"
    except (tf.errors.OpError, DamagedError, DecodeError, UnicodeDecodeError):
        return "it is not an uncompressed TFRecord file of `PredictionLog` messages"
    return None


def _records(content: Content) -> Iterator[bytes]:
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(chunks(content))
        file.flush()
        yield from RecordIterator(file.name, "")


def _check_log(log: bytes, signatures: Signatures) -> None:
    kinds = [kind for kind in (_PREDICT, _CLASSIFY, _REGRESS, _MULTI_INFERENCE) if _all(log, kind)]
    if not kinds:
        raise _MisfitError("is of a kind that the server does not run")
    request = _one(_one(log, kinds[0]), _REQUEST)
    if kinds[0] == _PREDICT:
        _check_predict(request, _signature_of(request, signatures))
        return
    lists = (_one(_one(request, _INPUTS), number) for number in _EXAMPLE_LISTS)
    count = sum(len(_all(examples, _EXAMPLES)) for examples in lists)
    # Each task of a multi-inference has a model spec, as each of the other requests does.
    for task in _all(request, _MODEL_SPEC) if kinds[0] == _MULTI_INFERENCE else [request]:
        signature = _signature_of(task, signatures)
        _check_inputs({"inputs": (tf.string.as_datatype_enum, (count,))}, signature)
        if not signature.outputs.keys() & {"outputs", "classes", "scores"}:
            raise _MisfitError("is for a signature that no longer classifies or regresses")


def _check_predict(request: bytes, signature: SignatureDef) -> None:
    given = {}
    for entry in _all(request, _INPUTS):
        tensor = TensorProto.FromString(_one(entry, _VALUE))
        given[_one(entry, _KEY).decode()] = tensor.dtype, shape_from_proto(tensor.tensor_shape)
    _check_inputs(given, signature)
    wanted = [name.decode() for name in _all(request, _OUTPUT_FILTER)]
    if lost := [name for name in wanted if name not in signature.outputs]:
        raise _MisfitError(f"asks for the output {quoted(lost)}, which the signature lacks")


def _check_inputs(given: Mapping[str, tuple[int, Shape | None]], signature: SignatureDef) -> None:
    if extra := sorted(given.keys() - signature.inputs.keys()):
        raise _MisfitError(f"gives the input {quoted(extra)}, which the signature lacks")
    if missing := sorted(signature.inputs.keys() - given.keys() - signature.defaults.keys()):
        raise _MisfitError(f"lacks the input {quoted(missing)}")
    for key, (dtype, shape) in given.items():
        info = signature.inputs[key]
        declared = declared_shape(info)
        if dtype != info.dtype or merge_shapes(declared, shape or ()) is None:
            raise _MisfitError(
                f"gives {dtype_name(dtype)}{format_shape(shape)} for {key!r}, which is "
                f"{dtype_name(info.dtype)}{format_shape(declared)}"
            )


def declared_shape(info: TensorInfo) -> Shape | None:
    return shape_from_proto(info.tensor_shape) if info.HasField("tensor_shape") else None


def _signature_of(request: bytes, signatures: Signatures) -> SignatureDef:
    key = _one(_one(request, _MODEL_SPEC), _SIGNATURE_NAME).decode() or DEFAULT_SIGNATURE
    if key not in signatures:
        raise _MisfitError(f"is for the signature {key!r}, which the model lacks")
    return signatures[key]


def _all(message: bytes, number: int) -> list[bytes]:
    found = fields(message, 0, len(message))
    return [message[start:end] for field, _, start, end in found if field == number]


def _one(message: bytes, number: int) -> bytes:
    return b"".join(_all(message, number)[-1:])


def _field(number: int, payload: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(payload)) + payload
