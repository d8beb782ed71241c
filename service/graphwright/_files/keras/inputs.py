"""The batches on which an export is held against `predict`: real samples, and made-up ones."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graphwright._files.keras.saved_model import Traced
from graphwright_protos.errors import InvalidInputError
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs import samples, supplied
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.options import Check

_MAX_SPARE_SAMPLES = 4
_OPEN_SIZES = (32, 224, 1024)
_IDS = 10
_WORDS = 1000
_MAX_SENTENCE = 6


class BatchStyle(NamedTuple):
    """How to make up a batch."""

    size: int
    """That of each open dimension but the first."""
    ids: int | None
    """Numbers are whole and below this. With None, floats are normal."""


class BatchMaker:
    def __init__(self, traced: Traced, keys: list[str], options: Check) -> None:
        """`keys` names the flattened inputs, as the signature does."""
        self._options, self._random = options, np.random.default_rng(options.seed)
        self._inputs = {
            f"serving_default_{key}": InputSpec(
                f"serving_default_{key}",
                np.dtype(spec.dtype.as_numpy_dtype),
                None if spec.shape.rank is None else tuple(spec.shape),
                alias=key,
            )
            for key, spec in zip(keys, tf.nest.flatten(traced.specs), strict=True)
        }
        self._layers = list(traced.model._flatten_layers())
        self._mask_value = next(iter(self._settings("mask_value")), 0)
        self._is_text = any(hasattr(layer, "_standardize") for layer in self._layers)
        lookups = [layer for layer in self._layers if hasattr(layer, "get_vocabulary")]
        self._tokens = [token for layer in lookups for token in layer.get_vocabulary()[:_WORDS]]

    def samples(self) -> Iterator[Trial]:
        """Those that give every input. The check of the rewrite says what is wrong with others."""
        spares = itertools.count(1)
        for sample in samples.named(self._options):
            with contextlib.suppress(InvalidInputError):
                for label, values, part in supplied.read_sample(self._inputs, sample):
                    is_wanted = not part.is_spare or next(spares) <= _MAX_SPARE_SAMPLES
                    if is_wanted and values.keys() == self._inputs.keys():
                        yield Trial(label, {name: values[name] for name in self._inputs})

    def styles(self) -> list[BatchStyle]:
        """The boldest first. Floats may be indices too, as they are by default in Keras."""
        bounds = [*self._settings("input_dim", "embeddings"), *self._settings("num_tokens")]
        ids = min(bounds, default=None)
        is_open = any(None in (spec.shape or ())[1:] for spec in self._inputs.values())
        sizes = _OPEN_SIZES if is_open else _OPEN_SIZES[:1]
        return [BatchStyle(size, bound) for size in sizes for bound in dict.fromkeys((ids, 2, 1))]

    def made_up(self, style: BatchStyle, rows: int) -> Trial:
        inputs = self._inputs
        with contextlib.suppress(InvalidInputError):
            inputs = supplied.with_shapes(inputs, self._options)
        values = {}
        for name, spec in inputs.items():
            sizes = (None,) if spec.shape is None else spec.shape
            shape = [size or (style.size if axis else rows) for axis, size in enumerate(sizes)]
            values[name] = self._padded(self._values(shape, spec.dtype, style.ids))
        return Trial("made-up inputs", values)

    def _settings(self, name: str, *marks: str) -> list[Any]:
        layers = (layer for layer in self._layers if all(hasattr(layer, mark) for mark in marks))
        return [value for layer in layers if (value := getattr(layer, name, None)) is not None]

    def _values(self, shape: list[int], dtype: np.dtype[Any], ids: int | None) -> Array:
        random = self._random
        if dtype.kind == "O":
            words = [token for token in self._tokens if isinstance(token, str)] + ["unheard", "7"]
            lengths = random.integers(1, _MAX_SENTENCE if self._is_text else 2, shape)
            texts = [" ".join(random.choice(words, length)).encode() for length in lengths.flat]
            return np.array(texts, object).reshape(shape)
        if is_float(dtype) and ids is None:
            return random.standard_normal(shape, np.float32).astype(dtype)
        numbers = [token for token in self._tokens if not isinstance(token, str)]
        if numbers and (ids is None or ids > 2):
            return np.asarray(random.choice(numbers, shape)).astype(dtype)
        return random.integers(2 if dtype.kind == "b" else ids or _IDS, size=shape).astype(dtype)

    def _padded(self, values: Array) -> Array:
        """The last row is padded at its end, and of three, the second at its start."""
        if values.ndim > 1 and (steps := values.shape[1] // 2):
            number = np.asarray(self._mask_value if values.ndim > 2 else 0)
            padding = b"" if values.dtype.kind == "O" else number
            values[-1, -steps:] = values[1:-1, :steps] = padding
        return values
