"""TFRecord files: records for a string input, or TensorFlow Serving's logs of requests."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import google_crc32c
from google.protobuf.message import DecodeError

from graphwright_protos._messages.prediction_log_pb2 import ModelSpec, PredictionLog
from graphwright_protos._messages.serving_requests import EXAMPLES_KEY, example_tasks, signature_key
from graphwright_protos.v1.rewriter_pb2 import Dimensions, Sample, Strings
from graphwright_rewriters.support.sample_messages import MAX_TIMED, UnreadableError

# A record is its length, that length's checksum, its content, and that content's checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
HEADER_BYTES = _LENGTH.size + _CHECKSUM.size


def has_header(content: bytes) -> bool:
    return content[_LENGTH.size : HEADER_BYTES] == _checksum(content[: _LENGTH.size])


def samples_of(content: bytes, input_name: str) -> list[Sample]:
    """One for each distinct request of a log, or else one with all the records."""
    records = list(_records(content))
    numbers = {record: number for number, record in reversed(list(enumerate(records, start=1)))}
    if not _requests(records[0]):
        return [Sample(strings={input_name: Strings(values=records)})]
    if input_name:
        raise UnreadableError(f"holds whole requests. Give it without `{input_name}=`.")
    samples = []
    for record in dict.fromkeys(records):
        if not (requests := _requests(record)):
            raise UnreadableError(
                f"has no Predict, Classify or Regress request with inputs in its record "
                f"{numbers[record]}. Leave that record out."
            )
        for request in requests:
            request.name = f", request {numbers[record]}"
        samples += requests
    for sample in samples[MAX_TIMED:]:
        sample.is_spare = True
    return samples


def _records(content: bytes) -> Iterator[bytes]:
    at = number = 0
    while at < len(content):
        number, start = number + 1, at + HEADER_BYTES
        end = start + _LENGTH.unpack_from(content, at)[0] if has_header(content[at:start]) else at
        record, at = content[start:end], end + _CHECKSUM.size
        if end < start or content[end:at] != _checksum(record):
            raise UnreadableError(
                f"is a TFRecord file that is damaged or cut short at its record {number}. Write it "
                "again, and close the writer."
            )
        yield record


def _checksum(content: bytes) -> bytes:
    """CRC-32C, masked as TensorFlow does it."""
    crc = google_crc32c.value(content)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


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
