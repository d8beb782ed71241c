"""The requests that TensorFlow Serving runs as it loads a model. If one fails, so does the load.

They are `PredictionLog` messages in a TFRecord file. A signature's method name plays no part, since
the server checks it only if a flag asks for that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from graphwright_protos._messages import serving_requests
from graphwright_protos._messages.prediction_log_pb2 import ModelSpec, PredictionLog, PredictRequest
from graphwright_rewriters.graph.tensors import (
    Shape,
    dtype_name,
    format_shape,
    merge_shapes,
    shape_from_proto,
)
from graphwright_rewriters.support import tfrecord
from graphwright_rewriters.support.buffers import Content
from graphwright_rewriters.support.phrases import quoted

FILE_NAME = "assets.extra/tf_serving_warmup_requests"
MAX_REQUESTS = 1000
"""The server refuses a file with more."""

# For each method, the outputs that it fetches. A signature may have no more outputs than that.
_OUTPUTS = {
    serving_requests.CLASSIFY: ("classes", "scores"),
    serving_requests.REGRESS: ("outputs",),
}

Signatures = Mapping[str, SignatureDef]
Inputs = Mapping[str, TensorProto]


class MisfitError(Exception):
    """Why the server would refuse a file or a request."""


class SessionRun(NamedTuple):
    """The run of a session that a request stands for, by the names of its tensors."""

    feeds: dict[str, TensorProto]
    fetches: list[str]
    inputs: Inputs
    """The same values, by the signature's keys."""
    number: int = 0
    """That of its record in a file."""


def write(requests: Iterable[tuple[str, Inputs]]) -> bytes:
    """The file with these Predict requests: each a signature's key, and its inputs."""
    records = []
    for key, inputs in requests:
        request = (log := PredictionLog()).predict_log.request
        request.model_spec.signature_name = key
        request.inputs.update({k: value.SerializeToString() for k, value in inputs.items()})
        records.append(log.SerializeToString(deterministic=True))
    return tfrecord.write(records)


def calls(content: Content, signatures: Signatures) -> list[SessionRun]:
    """What the server runs for this file, or a `MisfitError` if it would not get that far."""
    found: list[SessionRun] = []
    try:
        for number, record in enumerate(tfrecord.read(bytes(content)), start=1):
            if number > MAX_REQUESTS:
                raise MisfitError(f"it has more than {MAX_REQUESTS:,} requests")
            try:
                own = _calls_of(PredictionLog.FromString(record), signatures)
                found += (call._replace(number=number) for call in own)
            except MisfitError as error:
                raise MisfitError(f"its request {number} {error}") from None
    except (tfrecord.DamagedRecordError, DecodeError):
        message = "it is not an uncompressed TFRecord file of `PredictionLog` messages"
        raise MisfitError(message) from None
    return found


def misfit(content: Content, signatures: Signatures) -> str | None:
    """Why the server would refuse this file beside these signatures, if it would."""
    try:
        calls(content, signatures)
    except MisfitError as error:
        return str(error)
    return None


def call_for(signature: SignatureDef, inputs: Inputs, outputs: Collection[str] = ()) -> SessionRun:
    """As a Predict request. With no outputs named, it fetches them all."""
    if extra := sorted(inputs.keys() - signature.inputs.keys()):
        raise MisfitError(f"gives the input {quoted(extra)}, which the signature lacks")
    if lost := [key for key in outputs if key not in signature.outputs]:
        raise MisfitError(f"asks for the output {quoted(lost)}, which the signature lacks")
    if len(set(outputs)) < len(outputs):
        raise MisfitError("asks for an output twice")
    fetched = {key: signature.outputs[key] for key in outputs or sorted(signature.outputs)}
    _check_tensors(signature.inputs, fetched)
    given = {**signature.defaults, **inputs}
    if missing := sorted(signature.inputs.keys() - given.keys()):
        raise MisfitError(f"lacks the input {quoted(missing)}")
    for key, value in inputs.items():
        _check_value(key, value, signature.inputs[key])
    feeds = {info.name: given[key] for key, info in signature.inputs.items()}
    return SessionRun(feeds, [info.name for info in fetched.values()], given)


def declared_shape(info: TensorInfo) -> Shape | None:
    return shape_from_proto(info.tensor_shape) if info.HasField("tensor_shape") else None


def _calls_of(log: PredictionLog, signatures: Signatures) -> list[SessionRun]:
    if log.HasField("session_run_log") or log.HasField("predict_streamed_log"):
        raise MisfitError("is of a kind that the server does not run")
    if log.HasField("predict_log"):
        return [_predict(log.predict_log.request, signatures)]
    # The server passes over a record of no kind, which has no tasks.
    return [_classify_or_regress(task, signatures) for task in serving_requests.example_tasks(log)]


def _predict(request: PredictRequest, signatures: Signatures) -> SessionRun:
    inputs = {key: TensorProto.FromString(value) for key, value in request.inputs.items()}
    return call_for(_signature_of(request.model_spec, signatures), inputs, request.output_filter)


def _classify_or_regress(task: serving_requests.ExampleTask, signatures: Signatures) -> SessionRun:
    signature, known = _signature_of(task.model_spec, signatures), _OUTPUTS.get(task.method)
    if not known:
        raise MisfitError(f"has the method {task.method!r}, which the server does not run")
    if not task.examples:
        raise MisfitError("has no examples")
    outputs = [key for key in known if key in signature.outputs]
    if not outputs or len(signature.outputs) > len(known) or len(signature.inputs) != 1:
        raise MisfitError("is for a signature that no longer classifies or regresses")
    examples = tf.make_tensor_proto(task.examples, tf.string)
    return call_for(signature, {serving_requests.EXAMPLES_KEY: examples}, outputs)


def _check_tensors(inputs: Mapping[str, TensorInfo], outputs: Mapping[str, TensorInfo]) -> None:
    """The server feeds and fetches by one name a key, which a sparse or ragged value lacks."""
    if not outputs:
        raise MisfitError("is for a signature with no outputs")
    for role, infos in (("input", inputs), ("output", outputs)):
        if odd := sorted(key for key, info in infos.items() if not (info.name and info.dtype)):
            raise MisfitError(f"needs the {role} {quoted(odd)}, which is not one dense tensor")
    fed = {info.name.removesuffix(":0") for info in inputs.values()}
    if len(fed) < len(inputs):
        raise MisfitError("feeds one tensor under two keys")
    if both := sorted(key for key, info in outputs.items() if info.name.removesuffix(":0") in fed):
        raise MisfitError(f"fetches {quoted(both)}, which it also feeds")


def _check_value(key: str, value: TensorProto, info: TensorInfo) -> None:
    shape, declared = shape_from_proto(value.tensor_shape), declared_shape(info)
    if value.dtype != info.dtype or merge_shapes(declared, shape or ()) is None:
        raise MisfitError(
            f"gives {dtype_name(value.dtype)}{format_shape(shape)} for {key!r}, which is "
            f"{dtype_name(info.dtype)}{format_shape(declared)}"
        )


def _signature_of(spec: ModelSpec, signatures: Signatures) -> SignatureDef:
    if (key := serving_requests.signature_key(spec)) not in signatures:
        raise MisfitError(f"is for the signature {key!r}, which the model lacks")
    return signatures[key]
