"""Replacing all of a small graph that is not known to be structure, for a public bug report."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.random import Generator
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.framework import op_def_registry

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.tensors import element_count, shape_from_proto
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.pipeline import format_pipeline, map_passes, parse_pipeline
from graphwright_rewriters.pipeline.options import options_of
from graphwright_rewriters.reduce import public_data
from graphwright_rewriters.reduce.interestingness import InterestingnessTest, Reproducer
from graphwright_rewriters.reduce.rename import RenamedGraph, held, numbering, renamed
from graphwright_rewriters.rewriting import Pass
from graphwright_rewriters.support.sample_messages import (
    errors_about,
    read_npz,
    write_npz,
)

_MAX_REPEATED = 1 << 24
# A range to draw from has to have a finite width.
_LARGEST_EXPONENT = 1000
_DRAWS = 3
_DTYPES = {"s": object, "i": np.int64, "f": np.float32}
_PUBLIC_WORDS = frozenset({"float", *(tf.as_dtype(n).name for n in range(1, 24))})


class _Site(NamedTuple):
    """Where a graph holds values: a tensor, or else an attribute's strings or numbers."""

    label: str
    proto: Any
    kind: str

    def write(self, value: Array) -> None:
        if self.kind == "tensor":
            self.proto.CopyFrom(tf.make_tensor_proto(value, self.proto.dtype, value.shape))
        elif self.proto.HasField(self.kind):
            setattr(self.proto, self.kind, value.item())
        else:
            getattr(self.proto.list, self.kind)[:] = value.tolist()


class _Secret(NamedTuple):
    """Equal values stay equal, since they may name one resource or be a pass's duplicates."""

    value: Array
    sites: list[_Site]

    def write(self, value: Array) -> None:
        for site in self.sites:
            site.write(value)


def anonymized(reproducer: Reproducer, test: InterestingnessTest) -> Reproducer:
    """A graph that shows the problem still, or else an error. The test's pipeline changes too."""
    copy = RenamedGraph(reproducer.model.graph_def)
    model = dataclasses.replace(reproducer.model, graph_def=copy.graph_def, name="model")
    if pipeline := test.options.pipeline:  # Only the test knows the plug-ins.
        pipeline = test.call(_anonymous_pipeline, pipeline, copy.names)
        test.options = dataclasses.replace(test.options, pipeline=pipeline)
    sample = _arrays(reproducer.failure.sample)
    arrays = {renamed(key, copy.names): value for key, value in sample.items()}
    anonymizer = _Anonymizer(model, write_npz(arrays), test)
    if anonymizer.reproduce() is None:
        raise _refusal("its names, private attributes and the text in its pipeline are replaced")
    anonymizer.replace(_secrets(model))
    return anonymizer.with_made_up_input()


class _Anonymizer:
    """It edits its model in place, and undoes each edit after which the problem is gone."""

    def __init__(self, model: GraphModel, sample: bytes, test: InterestingnessTest) -> None:
        self._model, self._sample, self._test = model, sample, test
        self._rng, self._word = np.random.default_rng(0), numbering("word")

    def reproduce(self) -> Reproducer | None:
        """The input may no longer fit, as a `tf.Example` does not once its keys are replaced."""
        for sample in dict.fromkeys([self._sample, b""]):
            if found := self._test.reproduce(self._model, sample):
                self._sample = found.failure.sample
                return found
        return None

    def replace(self, secrets: list[_Secret]) -> None:
        """All at once, or else half by half."""
        for _ in range(_DRAWS if len(secrets) == 1 else 1):
            for secret in secrets:
                secret.write(self._drawn(secret.value))
            if not secrets or self.reproduce():
                return
        for secret in secrets:
            secret.write(secret.value)
        if middle := len(secrets) // 2:
            self.replace(secrets[:middle])
            self.replace(secrets[middle:])
        elif not public_data.is_common(secrets[0].value):
            raise _refusal(f"{secrets[0].sites[0].label} is replaced")

    def with_made_up_input(self) -> Reproducer:
        """Even a made-up input has been through the user's weights by now."""
        arrays = _arrays(self._sample)
        drawn = (
            {name: self._drawn(value) for name, value in arrays.items()} for _ in range(_DRAWS)
        )
        for sample in (b"", *map(write_npz, drawn)):
            if found := self._test.reproduce(self._model, sample):
                return found
        raise _refusal("its input is replaced")

    def _drawn(self, value: Array) -> Array:
        if value.dtype.kind == "O":
            words = [text and self._word(text).encode() for text in value.flat]
            return np.array(words, object).reshape(value.shape)
        numbers = public_data.numbers_of(value)
        drawn = _drawn_numbers(numbers, self._rng)
        # Some ops demand that their boundaries be in order.
        is_sorted = value.ndim == 1 and bool((numbers[:-1] <= numbers[1:]).all())
        return (np.sort(drawn) if is_sorted else drawn).view(value.dtype)


def _drawn_numbers(numbers: Array, rng: Generator) -> Array:
    """Random values that keep only the range, to within a power of two."""
    finite = numbers.real[np.isfinite(numbers.real)]
    if not finite.size:
        return numbers.real.astype(numbers.dtype)
    if not is_float(numbers.dtype):
        # The range shrinks, so that an index stays within what it indexes.
        first, last = -_power_up_to(-int(finite.min())), _power_up_to(int(finite.max()))
        drawn = rng.integers(first, last, numbers.shape, np.int64 if first else np.uint64, True)
        return np.asarray(drawn).astype(numbers.dtype)
    low, high = float(finite.min()), float(finite.max())
    size = 2.0 ** min(np.frexp(max(-low, high))[1], _LARGEST_EXPONENT)
    least, most = -size if low < 0 else size / 8, size if high >= 0 else -size / 8
    return np.asarray(rng.uniform(least, most, numbers.shape)).astype(numbers.dtype)


def _power_up_to(number: int) -> int:
    """The largest power of two that is no greater, or 0 if there is none."""
    return 1 << (number.bit_length() - 1) if number > 0 else 0


def _secrets(model: GraphModel) -> list[_Secret]:
    with model.open() as graph:
        sizes = public_data.size_constants(graph)
    found: dict[object, _Secret] = {}
    for site in _sites(model.graph_def, sizes):
        if not public_data.is_trivial(value := _read(site, model)):
            content = tuple(value.flat) if value.dtype.kind == "O" else value.tobytes()
            key = value.dtype, value.shape, content
            found.setdefault(key, _Secret(value, [])).sites.append(site)
    return list(found.values())


def _sites(graph_def: GraphDef, sizes: set[tuple[str, str]]) -> Iterator[_Site]:
    bodies = graph_def.library.function
    for scope, nodes in [("", graph_def.node), *((f.signature.name, f.node_def) for f in bodies)]:
        for node in nodes:
            if (scope, node.name) not in sizes:
                yield from _sites_in(node.op, node.attr)
    for body in bodies:
        defaults = {attr.name: attr.default_value for attr in body.signature.attr}
        for attrs in (defaults, body.attr, *(body.arg_attr[n].attr for n in sorted(body.arg_attr))):
            yield from _sites_in(body.signature.name, attrs)


def _sites_in(op: str, attrs: Mapping[str, Any]) -> Iterator[_Site]:
    for key in sorted(attrs):
        value, label = attrs[key], f"the attribute {key!r} of a {op}"
        for function in held(value, "func"):
            yield from _sites_in(function.name, function.attr)
        if not public_data.is_structural_attr(op, key, value):
            yield from (_Site(label, tensor, "tensor") for tensor in held(value, "tensor"))
            yield from (_Site(label, value, kind) for kind in _DTYPES if held(value, kind))


def _read(site: _Site, model: GraphModel) -> Array:
    if site.kind != "tensor":
        return np.array(held(site.proto, site.kind), _DTYPES[site.kind])
    proto = model.weights.resolved(site.proto)
    elements = element_count(shape_from_proto(proto.tensor_shape))
    try:
        if elements is not None and elements <= max(_MAX_REPEATED, proto.ByteSize()):
            value: Array = tf.make_ndarray(proto)
            return value
    except (TypeError, ValueError, KeyError):
        pass
    message = f"Cannot anonymize {site.label}, which is huge, damaged or not made of numbers."
    raise InvalidInputError(ErrorReason.INVALID_OPTION, message)


def _anonymous_pipeline(text: str, names: Mapping[str, str]) -> str:
    """An option's text may be a node's name or an input's value. Ops and dtypes are anybody's."""

    def public(words: tuple[str, ...]) -> tuple[str, ...]:
        known = (w for w in words if w in names or w in _PUBLIC_WORDS or op_def_registry.get(w))
        return tuple(w if op_def_registry.get(w) else names.get(w, w) for w in known)

    def anonymous(step: Pass) -> Pass:
        changes: dict[str, Any] = {}
        for option in options_of(type(step)).values():
            value = getattr(step, option.field)
            if option.type == "strings" and value != option.default:
                changes[option.field] = public(value)
            elif option.type == "string" and value != option.default:
                changes[option.field] = (*public((value,)), option.default)[0]
        return dataclasses.replace(step, **changes)

    steps = parse_pipeline(text)
    try:
        replaced = map_passes(steps, anonymous)
    except ValueError:
        raise _refusal("the text in its pipeline is replaced") from None
    return text if replaced == steps else format_pipeline(replaced)


def _arrays(sample: bytes) -> dict[str, Array]:
    with errors_about("The input"):
        arrays = read_npz(sample)
    return {key: v.astype(object) if v.dtype.kind == "S" else v for key, v in arrays.items()}


def _refusal(condition: str) -> InvalidInputError:
    return InvalidInputError(
        ErrorReason.INVALID_OPTION,
        f"The problem no longer shows once {condition}, so nothing was written. Reduce it and do "
        "not anonymize it, and share that file only if you may.",
    )
