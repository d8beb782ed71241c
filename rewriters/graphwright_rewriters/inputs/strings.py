"""Made-up strings that the op which parses them will accept."""

from __future__ import annotations

import io
import math
import struct
import wave
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from tensorflow.core.example.example_pb2 import Example
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_STRING

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.values import small_constant

_EXAMPLE_OPS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")
_WORDS = (b"", b"a", b" b\t", b"The quick fox", b"one,two three", "café".encode(), b"0", b"-1.5")
_IMAGE_OPS = ("DecodeImage", "DecodeJpeg", "DecodePng", "DecodeGif", "DecodeBmp")
_SAMPLE_RATE = 16_000

Features = dict[str, tuple[int, int]]
"""The dtype and the number of values of each feature."""


def make_strings(
    count: int, parser: Node | None, vocabulary: Sequence[bytes], rng: Generator
) -> list[bytes]:
    """`vocabulary` holds the model's own strings, which its tables and tests will know."""
    if parser and parser.op in _EXAMPLE_OPS:
        features = features_of(parser)
        return [_example(features, vocabulary, rng) for _ in range(count)]
    return [_string(parser, vocabulary, rng) for _ in range(count)]


def _string(parser: Node | None, vocabulary: Sequence[bytes], rng: Generator) -> bytes:
    op = parser.op if parser else ""
    if op == "DecodeWav":
        return _wav(rng)
    if op in _IMAGE_OPS:
        return _png(rng)
    if op == "StringToNumber":
        return b"%d" % rng.integers(-20, 100)
    if op == "DecodeRaw":
        return rng.integers(0, 64, 64, dtype=np.uint8).tobytes()
    if parser and op == "DecodeCSV":
        cells = (b"%d" % rng.integers(10) for _ in parser.attr("OUT_TYPE"))
        return bytes(parser.attr("field_delim")).join(cells)
    return _word(vocabulary, rng)


def _word(vocabulary: Sequence[bytes], rng: Generator) -> bytes:
    words = vocabulary if vocabulary and rng.random() < 0.7 else _WORDS
    return words[int(rng.integers(len(words)))]


def _wav(rng: Generator) -> bytes:
    """A second of a noisy tone."""
    tone = np.sin(np.arange(_SAMPLE_RATE) * rng.uniform(0.02, 1))
    signal = (tone + rng.uniform(-1, 1, _SAMPLE_RATE) * rng.random()) * rng.uniform(100, 16_000)
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(signal.astype("<i2").tobytes())
    return content.getvalue()


def _png(rng: Generator) -> bytes:
    """A noisy RGB image. TensorFlow's JPEG decoder reads PNG as well."""
    height, width = rng.integers(32, 65, 2)
    rows = rng.integers(0, 256, (height, 1 + 3 * width), dtype=np.uint8)
    rows[:, 0] = 0  # Each row starts with its filter, which is none.
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    )
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _example(features: Features, vocabulary: Sequence[bytes], rng: Generator) -> bytes:
    example = Example()
    for key, (dtype, count) in features.items():
        values = feature_values(example, key, dtype)
        if dtype == DT_STRING:
            values.extend(_word(vocabulary, rng) for _ in range(count))
        elif dtype == DT_FLOAT:
            values.extend(rng.normal(size=count).tolist())
        else:
            values.extend(rng.integers(0, 2, count).tolist())
    return bytes(example.SerializeToString(deterministic=True))


def feature_values(example: Example, key: str, dtype: int) -> Any:
    """The list in which an example keeps a feature of this dtype."""
    kind = {DT_STRING: "bytes_list", DT_FLOAT: "float_list"}.get(dtype, "int64_list")
    return getattr(example.features.feature[key], kind).value


def features_of(parser: Node | None) -> Features:
    """Empty, unless this parses `tf.Example`s."""
    if not parser or parser.op not in _EXAMPLE_OPS:
        return {}
    sparse, dense = parser.attr("sparse_types", []), parser.attr("Tdense", [])
    dtypes = [*sparse, *dense, *parser.attr("ragged_value_types", [])]
    if parser.op == "ParseSingleExample":
        keys = [*parser.attr("sparse_keys"), *parser.attr("dense_keys")]
    else:
        key_inputs = 3 if parser.op == "ParseExampleV2" else len(dtypes)
        keys = [key for tensor in parser.inputs[2 : 2 + key_inputs] for key in _strings(tensor)]
    sizes = [math.prod(abs(dim.size) for dim in s.dim) for s in parser.attr("dense_shapes", [])]
    counts = [1] * len(sparse) + sizes + [1] * len(dtypes)
    features = zip(keys, dtypes, counts, strict=False)
    return {key.decode(errors="replace"): (dtype, count) for key, dtype, count in features}


def _strings(tensor: Tensor) -> list[bytes]:
    value = small_constant(tensor)
    return [] if value is None else list(value.ravel())
