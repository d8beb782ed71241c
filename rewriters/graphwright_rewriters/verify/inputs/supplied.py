"""What the user says about the inputs: samples, shapes and held values."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import CheckOptions, ErrorReason, Sample, Strings
from graphwright_rewriters.graph.literals import ADVICE, parse_literal
from graphwright_rewriters.graph.tensors import Shape, format_shape, merge_shapes
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.support.wording import did_you_mean, quoted
from graphwright_rewriters.verify.inputs import samples
from graphwright_rewriters.verify.inputs.values import Input
from graphwright_rewriters.verify.policy import is_float

Inputs = Mapping[str, Input]


class Feed(NamedTuple):
    """The values that a sample gives for one run."""

    label: str
    values: dict[str, Array]
    sample: Sample

    def refusal(self, error: str, inputs: Inputs) -> str:
        """What to say when the first model fails on it."""
        advice = "Correct it, or leave it out."
        if lacked := [n for n, i in inputs.items() if n not in self.values and not i.has_default]:
            advice = f"It lacks {quoted(lacked)}, for which values were made up. Give those too."
        return f"{self.label} cannot be used, since the first model fails on it: {error}. {advice}"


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


def read_samples(inputs: Inputs, options: CheckOptions) -> list[Feed]:
    return [feed for sample in samples.named(options) for feed in read_sample(inputs, sample)]


def read_sample(inputs: Inputs, sample: Sample) -> list[Feed]:
    """One feed, or several if the sample has more records than its input holds."""
    label, values = samples.label_of(sample), dict[str, Array]()
    pieces: dict[str, list[Array]] = {}
    for name, array in samples.arrays_of(sample).items():
        target = _find(inputs, name, label) if name else _only_input(inputs, array, label)
        _check_new(target, values, label)
        _check_fits(target, array.shape, label)
        values[target.name] = _convert(array, target, label)
    for name, strings in sorted(sample.strings.items()):
        target = _find(inputs, name, label) if name else _only_string_input(inputs, label)
        _check_new(target, [*values, *pieces], label)
        pieces[target.name] = _string_arrays(strings, target, label)
    if not (values or pieces):
        raise _invalid(f"{label} holds no inputs. Save each array under its input's name.")
    count = max(map(len, pieces.values()), default=1)
    if short := [name for name, arrays in pieces.items() if len(arrays) not in (1, count)]:
        raise _invalid(
            f"{label} has records for {count} runs, but not for {quoted(short)}. Give each input "
            "records for as many."
        )
    return [
        Feed(
            label + f", run {number + 1}" * (count > 1),
            values | {name: arrays[number % len(arrays)] for name, arrays in pieces.items()},
            sample,
        )
        for number in range(count)
    ]


def _string_arrays(strings: Strings, target: Input, label: str) -> list[Array]:
    array = np.array(list(strings.values), object)
    if target.dtype.kind != "O":
        raise _invalid(
            f"{label} gives string values for {target.name!r}, which do not fit its "
            f"{target.dtype}. Save its numbers with `numpy.save`."
        )
    parser, count = target.role.parser, 1
    if strings.HasField("shape"):
        shape = list(strings.shape.sizes)
    else:
        is_batch = parser.op.startswith("ParseExample") if parser else array.size != 1
        sizes = ((None,) if is_batch else ()) if target.shape is None else target.shape
        shape = [size or (1 if axis else -1) for axis, size in enumerate(sizes)]
        count = 1 if -1 in shape else max(array.size // math.prod(shape), 1)
    try:
        arrays = [piece.reshape(shape) for piece in np.split(array, count)]
    except ValueError:
        raise _invalid(
            f"{label} has {array.size} strings for {target.name!r}, which do not fill {shape}."
        ) from None
    _check_fits(target, arrays[0].shape, label)
    return arrays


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


def _check_new(target: Input, given: Collection[str], label: str) -> None:
    if target.name in given:
        raise _invalid(f"{label} gives {target.name!r} under two names. Use one of them.")


def _only_input(inputs: Inputs, array: Array, label: str) -> Input:
    is_text = array.dtype.kind in "SUO"
    alike = [target for target in inputs.values() if (target.dtype.kind == "O") == is_text]
    found = [target for target in alike if not target.has_default] or alike or [*inputs.values()]
    if len(found) != 1:
        keys = [target.alias or target.name for target in inputs.values()]
        raise _invalid(
            f"{label} does not say which input it is for. Give it as NAME=FILE, or name the inputs "
            f"in the file. They are: {quoted(keys) or 'none'}."
        )
    return found[0]


def _only_string_input(inputs: Inputs, label: str) -> Input:
    found = [target for target in inputs.values() if target.dtype.kind == "O"]
    found = [target for target in found if not target.has_default] or found
    if len(found) != 1:
        raise _invalid(
            f"{label} is strings or raw bytes, and the model has {len(found)} string inputs. "
            "Give it as NAME=FILE, or give arrays in an .npz file."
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
