"""What a sample's message holds, before any model is looked at."""

from __future__ import annotations

import contextlib
import io
import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.framework.tensor_util import MakeNdarray

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Sample
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.trials import LENGTHS_SUFFIX
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.limits import MAX_PROTO_BYTES

_UNNAMED = "arr_0"
"""What `np.savez(file, array)` calls its array."""


class UnfitError(Exception):
    """Why a sample does not suit a model, and what to do. The message follows its label."""


def named(options: Check) -> Iterator[Sample]:
    """The samples, each under a name that no other has."""
    counts = Counter(sample.name for sample in options.samples)
    for number, given in enumerate(options.samples, start=1):
        if given.name and counts[given.name] == 1:
            yield given
        else:
            (sample := Sample()).CopyFrom(given)
            sample.name = f"{number} ({given.name})" if given.name else str(number)
            yield sample


def label_of(sample: Sample) -> str:
    return f"The sample {sample.name}"


def input_names(sample: Sample) -> list[str]:
    """An empty name stands for the model's only input."""
    with _archive(sample) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    arrays = [key for key in keys if not key.endswith(LENGTHS_SUFFIX)]
    names = [*arrays, *sorted(sample.strings), *sorted(sample.tensors)]
    return [""] if names == [_UNNAMED] else names


def are_positions(names: Collection[str]) -> bool:
    return len(names) > 1 and set(names) == {f"arr_{number}" for number in range(len(names))}


def part_of(sample: Sample, names: Collection[str]) -> Sample:
    """The sample with only these of its inputs."""
    if set(input_names(sample)).issubset(names):
        return sample
    content = io.BytesIO()
    with _archive(sample) as archive, zipfile.ZipFile(content, "w") as part:
        for member in archive.namelist():
            if member.removesuffix(".npy").removesuffix(LENGTHS_SUFFIX) in names:
                part.writestr(member, archive.read(member))
    return Sample(
        name=f"{sample.name} ({', '.join(sorted(names))})",
        npz=content.getvalue(),
        strings={name: value for name, value in sample.strings.items() if name in names},
        tensors={name: value for name, value in sample.tensors.items() if name in names},
        signature=sample.signature,
        made_up=sample.made_up,
        is_batch=sample.is_batch,
        is_spare=sample.is_spare,
    )


def arrays_of(sample: Sample) -> dict[str, Array]:
    """All but its `strings`, whose shapes may be left to the model."""
    arrays = {name: _decoded(sample, name) for name in sorted(sample.tensors)}
    arrays |= read_npz(sample.npz, label_of(sample)) if sample.npz else {}
    return (
        {"": arrays[_UNNAMED]}
        if list(arrays) == [_UNNAMED] and "arr_1" not in sample.strings
        else arrays
    )


def read_npz(content: bytes, label: str) -> dict[str, Array]:
    with _reading_npz(label):
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = {name: np.asarray(array) for name, array in archive.items()}
        for key in [key for key in arrays if key.endswith(LENGTHS_SUFFIX)]:
            name = key.removesuffix(LENGTHS_SUFFIX)
            arrays[name] = _padded(arrays.get(name), arrays.pop(key))
    return arrays


@contextlib.contextmanager
def _archive(sample: Sample) -> Iterator[zipfile.ZipFile]:
    with _reading_npz(label_of(sample)):
        yield zipfile.ZipFile(io.BytesIO(sample.npz), "r" if sample.npz else "w")


@contextlib.contextmanager
def _reading_npz(label: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInputError(
            ErrorReason.INVALID_SAMPLE,
            f"{label} is not a readable .npz file ({error}). Save it with "
            "`numpy.savez`, with no arrays of Python objects.",
        ) from None


def _decoded(sample: Sample, name: str) -> Array:
    try:
        tensor = TensorProto.FromString(sample.tensors[name])
        # One value may stand for any number of elements.
        if math.prod(dim.size for dim in tensor.tensor_shape.dim) > MAX_PROTO_BYTES // 8:
            raise ValueError("it is too large")
        array: Array = MakeNdarray(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InvalidInputError(
            ErrorReason.INVALID_SAMPLE,
            f"{label_of(sample)} has no readable tensor for {name!r} ({error}). Make it with "
            "`tf.make_tensor_proto`.",
        ) from None
    if array.dtype.names:  # A quantized type is a record of one integer.
        return array.view(array.dtype[0])
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # Such as bfloat16.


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
