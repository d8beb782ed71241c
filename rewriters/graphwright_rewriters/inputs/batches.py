"""Rebatching: the rows of a sample, regrouped into the batches that a model's inputs take."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from graphwright_rewriters.graph.tensors import merge_shapes
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.support.sample_messages import (
    SampleError,
    evenly_spread,
)

ROWS_A_RUN = 256
"""Where the model leaves that open."""
_MAX_RUNS = 1000


def runs_of(
    rows: Mapping[str, Array], inputs: Mapping[str, InputSpec], most: int
) -> Iterator[tuple[range, dict[str, Array]]]:
    """The numbers of each run's rows, and its values. Of too many runs, an even spread.

    A batch of a fixed size is filled up with the first rows.
    """
    own = {name: _fixed_size(inputs[name], array) for name, array in rows.items()}
    by_length = {len(rows[name]): size for name, size in own.items() if size}
    fixed = {name: own[name] or by_length.get(len(array)) for name, array in rows.items()}
    counts = {name: math.ceil(len(rows[name]) / (size or most)) for name, size in fixed.items()}
    longest = max(counts, key=counts.__getitem__)
    count = counts[longest]
    if short := [name for name in rows if counts[name] not in (1, count)]:
        raise SampleError(
            f"has rows for {count} runs, but not for {quoted(short)}. Give each input as many rows."
        )

    def numbers(name: str, run: int) -> range:
        size = fixed[name] or most
        return range(len(rows[name]))[run % counts[name] * size :][:size]

    def values(name: str, run: int) -> Array:
        array, taken = rows[name], numbers(name, run)
        if _lacks_batch(inputs[name], array):
            return array[taken.start, ...]
        return array.take(np.arange(fixed[name] or len(taken)) + taken.start, axis=0, mode="wrap")

    for run in evenly_spread(range(count), _MAX_RUNS):
        yield numbers(longest, run), {name: values(name, run) for name in rows}


def as_rows(array: Array, spec: InputSpec) -> Array:
    """A data set's value, with the axis for a batch or a single feature that Keras would add."""
    shape = spec.shape
    if shape is None or array.ndim == len(shape):
        return array
    if array.ndim > len(shape):
        is_column = shape and array.shape[-1] == 1 and _fits_rows(array[..., 0], spec)
        return array[..., 0] if is_column else array
    wider = (array[..., None], array[None], array[None, ..., None])
    return next((other for other in wider if _fits_rows(other, spec)), array)


def by_position(arrays: Sequence[Array], inputs: Collection[InputSpec]) -> list[InputSpec]:
    """The input of each array. A signature keeps no order, so their kinds or numbers must tell."""
    needed = [spec for spec in inputs if not spec.has_default]
    found = [_takers(array, needed) for array in arrays]
    if all(len(takers) == 1 for takers in found) and len({t.name for [t] in found}) == len(found):
        return [spec for [spec] in found]
    keys = {spec.key: spec for spec in needed}
    if len(keys) == len(arrays) and len({re.sub(r"_?\d+", "", key) for key in keys}) == 1:
        return [keys[k] for k in sorted(keys, key=lambda k: [*map(int, re.findall(r"\d+", k))])]
    raise SampleError(
        f"has {len(arrays)} inputs in a list, and nothing says which is which. Give them in a "
        f"dict, under {quoted(list(keys))}."
    )


def _takers(array: Array, inputs: Collection[InputSpec]) -> list[InputSpec]:
    fit = [spec for spec in inputs if _fits_rows(as_rows(array, spec), spec)]
    return [spec for spec in fit if spec.dtype.kind == array.dtype.kind] or fit


def _fits_rows(array: Array, spec: InputSpec) -> bool:
    shape = spec.shape and (None, *spec.shape[1:])
    return merge_shapes(shape, array.shape) is not None


def _lacks_batch(spec: InputSpec, rows: Array) -> bool:
    return spec.shape is not None and len(spec.shape) == rows.ndim - 1


def _fixed_size(spec: InputSpec, rows: Array) -> int | None:
    return 1 if _lacks_batch(spec, rows) else spec.shape[0] if spec.shape else None
