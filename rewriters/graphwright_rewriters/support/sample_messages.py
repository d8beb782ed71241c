"""The `Sample` message and its `.npz` archive, as both the client and the engine see them.

It imports no TensorFlow.
"""

from __future__ import annotations

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Dimensions, ErrorReason, Sample, Strings

UNNAMED = "arr_0"
"""What `np.savez(file, array)` calls its array. It stands for the model's only input."""
LENGTHS_SUFFIX = "#lengths"
"""Marks the array that gives the lengths of strings, whose trailing zero bytes NumPy drops."""
MAX_TIMED = 8
"""Of the many samples in one file or data set, those past this many are spares."""

_T = TypeVar("_T")


class SampleError(Exception):
    """Why a sample cannot be read or used, and what to do. The message lacks its subject."""


@contextlib.contextmanager
def errors_about(subject: str) -> Iterator[None]:
    """Turns a `SampleError` into the error that a user sees."""
    try:
        yield
    except SampleError as error:
        raise invalid_sample(f"{subject} {error}") from None


def invalid_sample(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_SAMPLE, message)


def evenly_spread(items: Sequence[_T], most: int) -> list[_T]:
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


def pack(values: Mapping[str, Any]) -> Sample:
    """An empty name stands for the model's only input."""
    strings, arrays = {}, {}
    for name, value in values.items():
        array = np.asarray(value)
        if array.dtype.kind in "SUO":
            # NumPy's own string types drop trailing zero bytes, which a WAV file may have.
            items = np.asarray(value, object).flat
            encoded = [item.encode() if isinstance(item, str) else item for item in items]
            shape = Dimensions(sizes=array.shape) if array.ndim else None
            strings[name] = Strings(values=encoded, shape=shape)
        else:
            arrays[name] = _to_npy(array)
    return Sample(npz=pack_npz(arrays), strings=strings)


def merged(parts: Sequence[Sample]) -> Sample:
    """One sample with the inputs of them all."""
    if len(parts) == 1:
        return parts[0]
    whole, arrays = Sample(), dict[str, bytes]()
    for part in parts:
        whole.MergeFrom(part)
        with errors_about(f"The sample {part.name}"):
            arrays |= unpack_npz(part.npz)
    whole.name, whole.npz = (
        " with ".join(part.name for part in parts if part.name),
        pack_npz(arrays),
    )
    return whole


def pack_npz(arrays: Mapping[str, bytes]) -> bytes:
    """The archive of these `.npy` files."""
    if not arrays:
        return b""
    # Unlike `np.savez`, this takes any name and records no time, so equal samples are equal bytes.
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name or UNNAMED}.npy"), array)
    return content.getvalue()


def unpack_npz(content: bytes) -> dict[str, bytes]:
    with _open_npz(content) as archive:
        return {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}


def npz_members(content: bytes) -> list[str]:
    with _open_npz(content) as archive:
        return archive.namelist()


def write_npz(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """An archive from which `read_npz` gives these values back exactly."""
    stored = {}
    for name, value in arrays.items():
        if value.dtype.kind == "O":
            stored[name] = value.astype(bytes)
            if any(item.endswith(b"\0") for item in value.flat):
                stored[name + LENGTHS_SUFFIX] = np.vectorize(len, [np.int64])(value)
        else:  # A quantized type is a record of one integer.
            stored[name] = value.view(value.dtype[0]) if value.dtype.names else value
    return pack_npz({name: _to_npy(array) for name, array in stored.items()})


def read_npz(content: bytes) -> dict[str, NDArray[Any]]:
    with _open_npz(content) as archive:
        arrays = {
            name.removesuffix(".npy"): np.lib.format.read_array(
                archive.open(name), allow_pickle=False
            )
            for name in archive.namelist()
        }
        for key in [key for key in arrays if key.endswith(LENGTHS_SUFFIX)]:
            name = key.removesuffix(LENGTHS_SUFFIX)
            arrays[name] = _padded(arrays.get(name), arrays.pop(key))
    return arrays


@contextlib.contextmanager
def _open_npz(content: bytes) -> Iterator[zipfile.ZipFile]:
    """No content stands for an empty archive."""
    try:
        yield zipfile.ZipFile(io.BytesIO(content), "r" if content else "w")
    except (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise SampleError(
            f"is not a readable .npz file ({error}). Save it with `numpy.savez`, with no arrays "
            "of Python objects."
        ) from None


def _to_npy(array: NDArray[Any]) -> bytes:
    """NumPy's format cannot name such a type as bfloat16, float8 or int4."""
    is_foreign = array.dtype.kind == "V" or array.dtype.isbuiltin == 2
    np.save(content := io.BytesIO(), array.astype(np.float32) if is_foreign else array)
    return content.getvalue()


def _padded(strings: NDArray[Any] | None, lengths: NDArray[Any]) -> NDArray[Any]:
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
