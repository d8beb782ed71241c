"""What the user says about the inputs: samples, shapes and held values."""

from __future__ import annotations

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import CheckOptions, ErrorReason, Sample, Strings
from graphwright_rewriters.graph.literals import ADVICE, parse_literal
from graphwright_rewriters.graph.tensors import Shape, format_shape, merge_shapes
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.support.wording import did_you_mean, quoted
from graphwright_rewriters.verify.inputs.trials import LENGTHS_SUFFIX
from graphwright_rewriters.verify.inputs.values import Input
from graphwright_rewriters.verify.policy import is_float

Inputs = Mapping[str, Input]


def narrowed_to(options: CheckOptions, is_meant: Callable[[str], bool]) -> CheckOptions:
    """The options, without what they say about the inputs of other signatures."""
    narrowed = CheckOptions()
    narrowed.CopyFrom(options)
    for entries in (narrowed.shapes, narrowed.hold):
        for key in [key for key in entries if not is_meant(key)]:
            del entries[key]
    for index, sample in reversed(list(enumerate(options.samples))):
        arrays = read_npz(sample.npz, f"The sample {sample.name}") if sample.npz else {}
        if not all(map(is_meant, [*arrays, *sample.strings] or [""])):
            del narrowed.samples[index]
    return narrowed


def tensor_named(names: Collection[str], given: str) -> str | None:
    """A SavedModel's input `x` is usually the tensor `serving_default_x`."""
    name = given.removesuffix(":0")
    return next((n for n in (name, f"serving_default_{name}") if n in names), None)


def label_for(inputs: Inputs, given: str) -> str | None:
    """The input that a user means, by its tensor's name or else by its key in the signature."""
    by_key = (name for name, target in inputs.items() if given and target.alias == given)
    return tensor_named(inputs, given) or next(by_key, None)


def with_shapes(inputs: Inputs, options: CheckOptions) -> dict[str, Input]:
    """The inputs, narrowed to the shapes that the user gave."""
    narrowed = dict(inputs)
    for name, dimensions in options.shapes.items():
        target = _find(inputs, name, "The shapes")
        shape = tuple(size if size >= 0 else None for size in dimensions.sizes)
        _check_fits(target, shape, "The given shape")
        if min(dimensions.sizes, default=0) < -1 or math.prod(size or 1 for size in shape) > 2**40:
            raise _invalid(f"No tensor has the shape {list(dimensions.sizes)}, given for {name!r}.")
        narrowed[target.name] = replace(target, shape=merge_shapes(target.shape, shape))
    return narrowed


def held_values(inputs: Inputs, options: CheckOptions) -> dict[str, Array]:
    """The value of each held input. A scalar is left to be broadcast."""
    held = {}
    for name, text in options.hold.items():
        target = _find(inputs, name, "The held values")
        value = held[target.name] = _convert(_parse(text, target), target, "The held value")
        if value.ndim:
            _check_fits(target, value.shape, "The held value")
    return held


def read_samples(inputs: Inputs, options: CheckOptions) -> list[tuple[str, dict[str, Array]]]:
    """Each sample's label and values."""
    return [
        (label, read_sample(inputs, sample, label))
        for label, sample in zip(sample_labels(options), options.samples, strict=True)
    ]


def sample_labels(options: CheckOptions) -> list[str]:
    return [f"The sample {s.name or number}" for number, s in enumerate(options.samples, start=1)]


def read_sample(inputs: Inputs, sample: Sample, label: str) -> dict[str, Array]:
    arrays = read_npz(sample.npz, label) if sample.npz else {}
    if list(arrays) == ["arr_0"] and len(inputs) == 1:  # `np.savez(file, array)` names it so.
        arrays = {next(iter(inputs)): arrays["arr_0"]}
    for name, strings in sample.strings.items():
        target = _find(inputs, name, label) if name else _only_string_input(inputs, label)
        arrays[target.name] = _string_array(strings, target, label)
    values = {}
    for name, array in arrays.items():
        target = _find(inputs, name, label)
        _check_fits(target, array.shape, label)
        values[target.name] = _convert(array, target, label)
    if not values:
        raise _invalid(f"{label} holds no inputs. Save each array under its input's name.")
    return values


def read_npz(content: bytes, label: str) -> dict[str, Array]:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = {name: np.asarray(array) for name, array in archive.items()}
        for key in [key for key in arrays if key.endswith(LENGTHS_SUFFIX)]:
            name = key.removesuffix(LENGTHS_SUFFIX)
            arrays[name] = _padded(arrays.get(name), arrays.pop(key))
        return arrays
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise _invalid(
            f"{label} is not a readable .npz file ({error}). Save it with `numpy.savez`, with "
            "no arrays of Python objects."
        ) from None


def _padded(strings: Array | None, lengths: Array) -> Array:
    """Strings with the trailing zero bytes that NumPy has dropped."""
    if (
        strings is None
        or (strings.dtype.kind, lengths.dtype.kind, strings.shape) != ("S", "i", lengths.shape)
        or lengths.max(initial=0) > strings.itemsize
    ):
        raise ValueError(f"its {LENGTHS_SUFFIX!r} array does not fit any array of bytes")
    pairs = zip(strings.flat, lengths.flat, strict=True)
    padded = [bytes(text).ljust(length, b"\0") for text, length in pairs]
    return np.array(padded, object).reshape(strings.shape)


def _string_array(strings: Strings, target: Input, label: str) -> Array:
    array = np.array(list(strings.values), object)
    if strings.HasField("shape"):
        shape = list(strings.shape.sizes)
    elif target.shape is None:
        takes_batch = target.role.parser and target.role.parser.op.startswith("ParseExample")
        shape = [-1] if takes_batch or array.size != 1 else []
    else:
        shape = [size or (1 if axis else -1) for axis, size in enumerate(target.shape)]
    try:
        return array.reshape(shape)
    except ValueError:
        raise _invalid(
            f"{label} has {array.size} strings for {target.name!r}, which do not fill {shape}."
        ) from None


def _parse(text: str, target: Input) -> Array:
    try:
        return parse_literal(
            text, is_text=target.dtype.kind == "O", is_float=is_float(target.dtype)
        )
    except ValueError:
        raise _invalid(
            f"The held value {text!r} of {target.name!r} does not parse. {ADVICE}"
        ) from None


def _convert(array: Array, target: Input, label: str) -> Array:
    """An array in the input's dtype. Only floats may lose precision on the way."""
    dtype: np.dtype[Any] = target.dtype[0] if target.dtype.names else target.dtype
    is_text = array.dtype.kind in "SUO"
    if dtype.kind == "O" and is_text:
        encoded = np.strings.encode(array) if array.dtype.kind == "U" else array
        return np.asarray(encoded).astype(object)
    if dtype.kind != "O" and array.dtype.kind in ("biufc" if dtype.kind == "c" else "biuf"):
        converted = array.astype(dtype)
        if is_float(dtype) or np.array_equal(converted, array):
            return converted.view(target.dtype)
    given, wanted = "string" if is_text else array.dtype, "string" if dtype.kind == "O" else dtype
    raise _invalid(
        f"{label} gives {given} values for {target.name!r}, which do not fit its {wanted}."
    )


def _find(inputs: Inputs, name: str, label: str) -> Input:
    target = inputs.get(label_for(inputs, name) or "")
    if target is None:
        raise _invalid(
            f"{label}: {name!r} is not an input that the outputs need.{did_you_mean(name, inputs)} "
            f"The inputs are: {quoted(list(inputs)) or 'none'}. Name others with --inputs."
        )
    return target


def _only_string_input(inputs: Inputs, label: str) -> Input:
    found = [target for target in inputs.values() if target.dtype.kind == "O"]
    found = [target for target in found if not target.has_default] or found
    if len(found) != 1:
        raise _invalid(
            f"{label} is raw bytes, and the model has {len(found)} string inputs. Give it as "
            "NAME=FILE, or give arrays in an .npz file."
        )
    return found[0]


def _check_fits(target: Input, shape: Shape, label: str) -> None:
    if merge_shapes(target.shape, shape) is None:
        raise _invalid(
            f"{label} has {format_shape(shape)} for {target.name!r}, whose shape is "
            f"{format_shape(target.shape)}."
        )


def _invalid(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_SAMPLE, message)
