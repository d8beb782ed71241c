"""TFRecord files: records for a string input, or TensorFlow Serving's logs of requests."""

from __future__ import annotations

from google.protobuf.message import DecodeError

from graphwright_protos._messages.prediction_log_pb2 import ModelSpec, PredictionLog
from graphwright_protos._messages.serving_requests import EXAMPLES_KEY, example_tasks, signature_key
from graphwright_protos.v1.rewriter_pb2 import Dimensions, Sample, Strings
from graphwright_rewriters.support import tfrecord
from graphwright_rewriters.support.sample_messages import MAX_TIMED, SampleError


def samples_of(content: bytes, input_name: str) -> list[Sample]:
    """One for each distinct request of a log, or else one with all the records."""
    try:
        records = list(tfrecord.read(content))
    except tfrecord.DamagedRecordError as number:
        raise SampleError(
            f"is a TFRecord file that is damaged or cut short at its record {number}. Write it "
            "again, and close the writer."
        ) from None
    numbers = {record: number for number, record in reversed(list(enumerate(records, start=1)))}
    if not _requests(records[0]):
        return [Sample(strings={input_name: Strings(values=records)})]
    if input_name:
        raise SampleError(f"holds whole requests. Give it without `{input_name}=`.")
    samples = []
    for record in dict.fromkeys(records):
        if not (requests := _requests(record)):
            raise SampleError(
                f"has no Predict, Classify or Regress request with inputs in its record "
                f"{numbers[record]}. Leave that record out."
            )
        for request in requests:
            request.name = f", request {numbers[record]}"
        samples += requests
    for sample in samples[MAX_TIMED:]:
        sample.is_spare = True
    return samples


def _requests(record: bytes) -> list[Sample]:
    """None unless the record is a `PredictionLog`."""
    try:
        log = PredictionLog.FromString(record)
    except DecodeError:
        return []
    predict = log.predict_log.request
    if predict.inputs and _is_spec(predict.model_spec):
        return [Sample(signature=signature_key(predict.model_spec), tensors=predict.inputs)]
    return [
        Sample(
            signature=signature_key(spec),
            strings={EXAMPLES_KEY: Strings(values=values, shape=Dimensions(sizes=[len(values)]))},
        )
        for spec, _, values in example_tasks(log)
        if values and _is_spec(spec)
    ]


def _is_spec(spec: ModelSpec) -> bool:
    """A `SequenceExample` can parse as a log, and then has a feature's name in this place."""
    size = spec.ByteSize()
    spec.DiscardUnknownFields()
    return spec.ByteSize() == size
