"""What both the client and the engine need to know of TensorFlow Serving's requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from graphwright_protos._messages.prediction_log_pb2 import (
    Example,
    Input,
    ModelSpec,
    PredictionLog,
)

DEFAULT_SIGNATURE = "serving_default"
EXAMPLES_KEY = "inputs"
"""The input to which Classify and Regress give their examples."""
PREDICT = "tensorflow/serving/predict"
CLASSIFY = "tensorflow/serving/classify"
REGRESS = "tensorflow/serving/regress"


class ExampleTask(NamedTuple):
    """A Classify or Regress request, or one task of a multi-inference."""

    model_spec: ModelSpec
    method: str
    examples: list[bytes]


def signature_key(spec: ModelSpec) -> str:
    return spec.signature_name or DEFAULT_SIGNATURE


def example_tasks(log: PredictionLog) -> list[ExampleTask]:
    if log.HasField("classify_log"):
        request, method = log.classify_log.request, CLASSIFY
    elif log.HasField("regress_log"):
        request, method = log.regress_log.request, REGRESS
    else:
        multi = log.multi_inference_log.request
        examples = _examples(multi.input)
        return [ExampleTask(task.model_spec, task.method_name, examples) for task in multi.tasks]
    return [ExampleTask(request.model_spec, method, _examples(request.input))]


def are_examples(values: Sequence[bytes]) -> bool:
    """Whether each is a serialized `tf.Example`, and any has a feature."""
    try:
        sizes = [len(Example.FromString(value).features.feature) for value in values]
    except DecodeError:
        return False
    return any(sizes)


def _examples(given: Input) -> list[bytes]:
    """Serialized messages merge when they are joined, and an example's own features win."""
    shared = given.example_list_with_context
    return [*given.example_list.examples, *(shared.context + own for own in shared.examples)]
