"""The body of a request to TensorFlow Serving's REST API: predict, classify or regress."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphwright_protos._messages.prediction_log_pb2 import Example
from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.support.sample_messages import SampleError, pack

ADVICE = 'Put the rows into one request, as for TensorFlow Serving: {"instances": [ROW, ...]}.'

_FORMS = ("instances", "inputs", "examples")


def is_request(document: Any) -> bool:
    return isinstance(document, dict) and not document.keys().isdisjoint(_FORMS)


def sample_of(request: Mapping[str, Any], input_name: str) -> Sample:
    form, *others = (form for form in _FORMS if form in request)
    if others:
        raise SampleError(f'has both "{form}" and "{others[0]}". Keep one of them.')
    if not isinstance(signature := request.get("signature_name", ""), str):
        raise SampleError('has a "signature_name" that is no string. Give a signature\'s key.')
    body = request[form]
    if form != "inputs" and not (isinstance(body, list) and body):
        raise SampleError(f'has no list of rows under "{form}". Give at least one row.')
    try:
        if form == "examples":
            context = request.get("context", {})
            values = {input_name: np.array([_example(context, row) for row in body], object)}
        else:
            columns = _columns(body) if form == "instances" else body
            named = columns if _is_named(columns) else {input_name: columns}
            values = {name: _tensor(value, name or form) for name, value in named.items()}
        sample = pack(values)
    except (ValueError, OverflowError, RecursionError) as error:
        raise SampleError(f"has a value that no tensor holds ({error}). Correct it.") from None
    if input_name and list(values) != [input_name]:
        raise SampleError(f"names its own inputs. Give it without `{input_name}=`.")
    sample.signature = signature
    return sample


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"] and isinstance(value["b64"], str)


def _columns(rows: list[Any]) -> Any:
    if not _is_named(rows[0]):
        return rows
    for number, row in enumerate(rows, start=1):
        if not _is_named(row) or row.keys() != rows[0].keys():
            raise SampleError(
                f"has other inputs in its instance {number} than in its first. Give each instance "
                f"these: {', '.join(rows[0])}."
            )
    return {name: [row[name] for row in rows] for name in rows[0]}


def _tensor(value: Any, name: str) -> Any:
    cells = np.array(value, object)
    items = [_bytes(item["b64"]) if _is_base64(item) else item for item in cells.flat]
    kinds = set(map(type, items))
    if kinds <= {bool, int, float}:
        numbers = np.array(items).reshape(cells.shape)
        if numbers.dtype.kind == "O":
            raise OverflowError(f"an integer of {name!r} has over 64 bits")
        return numbers
    if kinds <= {str, bytes}:
        return np.array(items, object).reshape(cells.shape)
    if list in kinds:
        raise SampleError(f"has rows of unequal lengths for {name!r}. Pad them to one length.")
    if type(None) in kinds:
        raise SampleError(f"has a null for {name!r}. Give a value, or NaN for a number.")
    raise SampleError(
        f'mixes kinds of values for {name!r}. Give only numbers, or strings and {{"b64": "..."}}.'
    )


def _bytes(text: str) -> bytes:
    """As in the server, the padding may be left out, and lines may be broken."""
    plain = "".join(text.split())
    return base64.b64decode(plain + "=" * (-len(plain) % 4), validate=True)


def _example(context: Any, features: Any) -> bytes:
    """As in the server, the way in which a value is written gives its feature's type."""
    if not (isinstance(context, dict) and isinstance(features, dict)):
        raise SampleError("has an example that is no object. Give its features by name.")
    example = Example()
    for name, value in (context | features).items():
        feature, values = example.features.feature[name], _tensor(value, name)
        items = values.ravel().tolist()
        if values.dtype.kind == "O":
            feature.bytes_list.value.extend(i.encode() if isinstance(i, str) else i for i in items)
        elif values.dtype.kind != "f":
            feature.int64_list.value.extend(map(int, items))
        elif items:
            feature.float_list.value.extend(items)
    return example.SerializeToString(deterministic=True)
