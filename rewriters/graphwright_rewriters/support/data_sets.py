"""Batches as Keras's `fit` takes them. They are known by their protocols, with no TensorFlow."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.support.sample_messages import (
    MAX_TIMED,
    invalid_sample,
    pack,
)

GIVEN = (Mapping, str, os.PathLike, Sample)
"""The types of a sample that is no batch."""
_MAX_BATCHES = 500
_MAX_BYTES = 256 << 20
_MAX_PARTS = 3
"""Inputs, labels and weights."""


def with_data_sets_read(samples: Any) -> Any:
    """What Python's `samples=` holds, in a form that can be gone through more than once."""
    if is_data_set(samples):
        batches = BatchReader()
        return tuple(i if _names_files(i) else batches.read(i) for i in batches.of(samples))
    if not isinstance(samples, list | tuple):
        return samples
    parts = (with_data_sets_read(i) if is_data_set(i) else [i] for i in samples)
    return tuple(itertools.chain.from_iterable(parts))


def is_batch(value: Any) -> bool:
    """Whether it is one array, which would give its rows if it were iterated."""
    return isinstance(value, bytes) or hasattr(value, "__array__")


def is_data_set(value: Any) -> bool:
    if is_batch(value) or isinstance(value, Mapping | str | os.PathLike | list | tuple):
        return False
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


class BatchReader:
    """Reads the batches of one data set, which may have no end."""

    def __init__(self) -> None:
        self._count = self._bytes = 0
        self._timed: set[tuple[tuple[int, ...], ...]] = set()

    def of(self, data_set: Any) -> Iterator[Any]:
        """Its items, until enough have been read. None is drawn that is not given."""
        if not isinstance(data_set, Iterable):  # An older `PyDataset` takes any index.
            data_set = map(data_set.__getitem__, range(len(data_set)))
        is_empty = True
        for item in itertools.islice(data_set, _MAX_BATCHES):
            is_empty = False
            yield item
            if self._bytes >= _MAX_BYTES:
                return
        if is_empty:
            raise invalid_sample(
                "The samples hold no batch. An iterator gives its batches only once."
            )

    def read(self, batch: Any) -> Sample:
        self._count += 1
        name = f"batch {self._count}"
        try:
            arrays = {key: _array(value) for key, value in _inputs_of(batch).items()}
            sample = pack(arrays)
        except (TypeError, ValueError) as error:
            raise invalid_sample(
                f"The sample {name} cannot be read ({error}). Give each input as a dense array of "
                "numbers or strings, alone or in a dict, or as the first item of a tuple."
            ) from None
        shapes = tuple(array.shape for array in arrays.values())
        sample.name, sample.is_batch = name, True
        sample.is_spare = shapes in self._timed or len(self._timed) >= MAX_TIMED
        self._timed.add(shapes)
        self._bytes += sample.ByteSize()
        return sample


def _names_files(item: Any) -> bool:
    if isinstance(item, Mapping):
        return any(isinstance(value, os.PathLike) for value in item.values())
    return isinstance(item, GIVEN)


def _inputs_of(batch: Any) -> Mapping[str, Any]:
    # Some loaders give a list where `fit` has a tuple. The rows of a batch would be of one shape.
    is_list = isinstance(batch, list) and len({_form(part) for part in batch}) > 1
    if isinstance(batch, tuple) or (is_list and len(batch) <= _MAX_PARTS):
        if not 0 < len(batch) <= _MAX_PARTS:
            raise ValueError(f"it has {len(batch)} parts, and not inputs, labels and weights")
        batch = batch[0]
        if isinstance(batch, list | tuple) and all(getattr(x, "ndim", 0) for x in batch):
            if len(batch) == 1:
                return {"": batch[0]}
            return {f"arr_{number}": value for number, value in enumerate(batch)}
    return batch if isinstance(batch, Mapping) else {"": batch}


def _form(part: Any) -> object:
    return tuple(part.shape) if hasattr(part, "shape") else type(part)


def _array(value: Any) -> Any:
    if not (is_batch(value) or isinstance(value, list | tuple | str | int | float)):
        raise TypeError(f"it holds a {type(value).__name__}")
    value = value.numpy() if hasattr(value, "numpy") else value
    # NumPy's own string types drop trailing zero bytes.
    array = np.asarray(value)
    return np.asarray(value, object) if array.dtype.kind == "S" else array
