"""What the user supplies (samples, shapes and held values), matched to a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from graphwright_protos.v1.rewriter_pb2 import Sample, Strings
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.literals import ADVICE, parse_literal
from graphwright_rewriters.graph.tensors import Shape, format_shape, merge_shapes
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs import batches, samples, texts
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.phrases import did_you_mean, quoted
from graphwright_rewriters.support.sample_messages import (
    SampleError,
    errors_about,
)

Inputs = Mapping[str, InputSpec]

_ADD_AXIS = " Put each value in a list of its own. TensorFlow Serving adds no axis either."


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
    by_key = (name for name, spec in inputs.items() if given and spec.alias == given)
    return tensor_named(inputs, given) or next(by_key, None)


def with_shapes(inputs: Inputs, check: Check) -> dict[str, InputSpec]:
    """The inputs, narrowed to the shapes that the user gave."""
    narrowed = dict(inputs)
    for name, sizes in check.shapes.items():
        shape, known = tuple(sizes), [size for size in sizes if size]
        with errors_about("A given shape"):
            spec = _find(inputs, name)
            if min(known, default=0) < 0 or math.prod(known) > 2**40:
                raise SampleError(f"is {format_shape(shape)} for {name!r}, which no tensor has.")
            _check_fits(spec, shape)
        narrowed[spec.name] = replace(spec, shape=merge_shapes(spec.shape, shape))
    return narrowed


def held_values(inputs: Inputs, check: Check) -> dict[str, Array]:
    """The value of each held input. A scalar is left to be broadcast."""
    held = {}
    for name, text in check.hold.items():
        with errors_about("A held value"):
            spec = _find(inputs, name)
            value = held[spec.name] = _convert(_parse(text, spec), spec)
            if value.ndim:
                _check_fits(spec, value.shape)
    return held


def read_samples(inputs: Inputs, check: Check) -> list[Feed]:
    return [feed for sample in samples.named(check) for feed in read_sample(inputs, sample)]


def read_sample(inputs: Inputs, sample: Sample) -> list[Feed]:
    """One feed, or several if the sample has more rows than one run takes."""
    label = samples.label_of(sample)
    with errors_about(label):
        given = _SampleValues(dict(inputs))
        given.add(sample)
        runs = list(given.runs())
        for name, value in runs[0][1].items():
            _check_fits(inputs[name], value.shape)
    later = Sample(
        name=sample.name, signature=sample.signature, made_up=sample.made_up, is_spare=True
    )
    return [
        Feed(label + place * (len(runs) > 1), values, later if number else sample)
        for number, (place, values) in enumerate(runs)
    ]


@dataclass
class _SampleValues:
    """What one sample has for each input."""

    inputs: dict[str, InputSpec]
    whole: dict[str, Array] = field(default_factory=dict)
    rows: dict[str, Array] = field(default_factory=dict)
    """The values whose rows may be regrouped."""
    rows_a_run: int = batches.ROWS_A_RUN
    file_names: Sequence[str] = ()

    def add(self, sample: Sample) -> None:
        arrays, loose = samples.arrays_of(sample), dict[str, Strings]()
        for name, strings in sorted(sample.strings.items()):
            if strings.HasField("shape"):
                arrays[name] = _filled(strings, list(strings.shape.sizes), name)
            else:
                loose[name] = strings
        if sample.is_batch:
            arrays, loose = self._taken(arrays, loose)
        for name, array in arrays.items():
            is_text = array.dtype.kind in "SUO"
            spec = _find(self.inputs, name) if name else _only_input(self.inputs, is_text=is_text)
            array = batches.as_rows(array, spec) if sample.is_batch else array
            if sample.is_batch and array.ndim and len(array):
                self.rows_a_run = max(self.rows_a_run, len(array))
                self._put(self.rows, spec, array)
            else:
                _check_fits(spec, array.shape)
                self._put(self.whole, spec, array)
        for name, strings in loose.items():
            self._add_strings(name, strings)
        if not (self.whole or self.rows):
            raise SampleError("holds no inputs. Save each array under its input's name.")

    def runs(self) -> Iterator[tuple[str, dict[str, Array]]]:
        """The values of each run, with the words that tell it from the others."""
        if not self.rows:
            yield "", self.whole
            return
        # An array with a row for each of a file's goes with that file.
        lengths = {len(array) for array in self.rows.values()} - {1}
        alike = {n: array for n, array in self.whole.items() if lengths & {*array.shape[:1]}}
        for taken, values in batches.runs_of(self.rows | alike, self.inputs, self.rows_a_run):
            ends = dict.fromkeys([taken[0], taken[-1]])
            if taken[-1] < len(self.file_names):
                place = " to ".join(self.file_names[number] for number in ends)
            else:
                place = f"row{'s' * (len(ends) > 1)} " + " to ".join(str(n + 1) for n in ends)
            yield f", {place}", self.whole | values

    def _taken(
        self, arrays: dict[str, Array], loose: dict[str, Strings]
    ) -> tuple[dict[str, Array], dict[str, Strings]]:
        """A batch's values by name, without such as its labels if it has all that is needed."""
        if samples.are_positions(arrays):
            listed = [arrays[f"arr_{number}"] for number in range(len(arrays))]
            specs = batches.by_position(listed, self.inputs.values())
            return {t.name: array for t, array in zip(specs, listed, strict=True)}, loose
        known = {n: label for n in (*arrays, *loose) if (label := label_for(self.inputs, n))}
        needed = {n for n, i in self.inputs.items() if not i.has_default and i.shape != ()}
        if not known or not needed <= {*known.values()}:
            return arrays, loose
        arrays = {name: array for name, array in arrays.items() if name in known}
        return arrays, {name: strings for name, strings in loose.items() if name in known}

    def _add_strings(self, name: str, strings: Strings) -> None:
        meant = [_find(self.inputs, name)] if name else list(self.inputs.values())
        if rows := texts.rows_for(strings, meant) if texts.is_text(strings) else {}:
            for label, array in rows.items():
                spec = self.inputs[label]
                self._put(self.rows, spec, self._shaped(array, spec))
            return
        if not (name or any(spec.is_string for spec in meant)):
            raise SampleError(
                "is strings or raw bytes, and the model has 0 string inputs. Decode it as the "
                "model's callers do, and give the arrays in an .npz file."
            )
        spec = meant[0] if name else _only_input(self.inputs, is_text=True)
        if not spec.is_string:
            raise SampleError(
                f"gives string values for {spec.name!r}, which do not fit its {spec.dtype}. "
                "Save its numbers with `numpy.save`."
            )
        if strings.file_names:
            # Images of different sizes make no batch, unless the model resizes each.
            self.file_names, self.rows_a_run = strings.file_names, 1
        array = np.array(list(strings.values), object)
        self._put(self.rows, spec, self._shaped(array, spec))

    def _shaped(self, array: Array, spec: InputSpec) -> Array:
        """Strings in the rows of their input. Its parser tells a rank that is not declared."""
        if array.dtype.kind != "O":
            return array
        shape, parser = spec.shape, spec.usage.parser
        if shape is None:
            takes_lines = not parser or parser.op in ("DecodeCSV", "StringToNumber")
            is_batch = parser is not None and parser.op.startswith("ParseExample")
            shape = (None,) if is_batch or (takes_lines and array.size != 1) else ()
            self.inputs[spec.name] = replace(spec, shape=shape)
        sizes = [size or 1 for size in shape[1:]]
        if not array.size or array.size % math.prod(sizes):
            raise SampleError(
                f"has {array.size} strings for {spec.name!r}, which do not fill "
                f"{format_shape(shape)}."
            )
        return array.reshape(-1, *sizes)

    def _put(self, values: dict[str, Array], spec: InputSpec, array: Array) -> None:
        if spec.name in self.whole or spec.name in self.rows:
            raise SampleError(f"gives {spec.name!r} under two names. Use one of them.")
        values[spec.name] = _convert(array, spec)


def _filled(strings: Strings, shape: list[int], name: str) -> Array:
    try:
        return np.array(list(strings.values), object).reshape(shape)
    except ValueError:
        count = len(strings.values)
        raise SampleError(f"has {count} strings for {name!r}, which do not fill {shape}.") from None


def _parse(text: str, spec: InputSpec) -> Array:
    try:
        return parse_literal(text, is_text=spec.is_string, is_float=is_float(spec.dtype))
    except ValueError:
        raise SampleError(
            f"gives {text!r} for {spec.name!r}, which does not parse. {ADVICE}"
        ) from None


def _convert(array: Array, spec: InputSpec) -> Array:
    """An array in the input's dtype. Only floats may lose precision on the way."""
    dtype: np.dtype[Any] = spec.dtype[0] if spec.dtype.names else spec.dtype
    is_text = array.dtype.kind in "SUO"
    if dtype.kind == "O" and is_text:
        encoded = np.char.encode(array) if array.dtype.kind == "U" else array
        return np.asarray(encoded).astype(object)
    if dtype.kind != "O" and array.dtype.kind in ("biufc" if dtype.kind == "c" else "biuf"):
        converted = array.astype(dtype)
        if is_float(dtype) or np.array_equal(converted, array):
            return converted.view(spec.dtype)
    given, wanted = "string" if is_text else array.dtype, "string" if dtype.kind == "O" else dtype
    raise SampleError(f"gives {given} values for {spec.name!r}, which do not fit its {wanted}.")


def _find(inputs: Inputs, name: str) -> InputSpec:
    spec = inputs.get(label_for(inputs, name) or "")
    if spec is None:
        raise SampleError(
            f"names {name!r}, which is not an input that the outputs need."
            f"{did_you_mean(name, inputs)} The inputs are: {quoted(list(inputs)) or 'none'}. "
            "Name others with `inputs`."
        )
    return spec


def _only_input(inputs: Inputs, *, is_text: bool) -> InputSpec:
    """The one input that a value with no name can be for."""
    alike = [spec for spec in inputs.values() if spec.is_string == is_text]
    found = [spec for spec in alike if not spec.has_default] or alike or [*inputs.values()]
    if len(found) != 1:
        keys = [spec.key for spec in inputs.values()]
        raise SampleError(
            f"does not say which input it is for. Give it as NAME=FILE, or name the inputs "
            f"in the file. They are: {quoted(keys) or 'none'}."
        )
    return found[0]


def _check_fits(spec: InputSpec, shape: Shape) -> None:
    if merge_shapes(spec.shape, shape) is None:
        # TensorFlow Serving would feed it as it is, so an axis that is added would hide the fault.
        lacks_axis = merge_shapes(spec.shape, (*shape, 1)) and spec.shape and spec.shape[-1] == 1
        raise SampleError(
            f"has {format_shape(shape)} for {spec.name!r}, whose shape is "
            f"{format_shape(spec.shape)}.{_ADD_AXIS if lacks_axis else ''}"
        )
