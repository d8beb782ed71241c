"""The contents of a `Sample` message, before they are matched to any model's inputs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.framework.tensor_util import MakeNdarray

from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.limits import MAX_PROTO_BYTES
from graphwright_rewriters.support.sample_messages import (
    LENGTHS_SUFFIX,
    UNNAMED,
    SampleError,
    errors_about,
    npz_members,
    pack_npz,
    read_npz,
    unpack_npz,
)


def named(check: Check) -> Iterator[Sample]:
    """The samples, each under a name that no other has."""
    counts = Counter(sample.name for sample in check.samples)
    for number, given in enumerate(check.samples, start=1):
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
    with errors_about(label_of(sample)):
        keys = [name.removesuffix(".npy") for name in npz_members(sample.npz)]
    arrays = [key for key in keys if not key.endswith(LENGTHS_SUFFIX)]
    names = [*arrays, *sorted(sample.strings), *sorted(sample.tensors)]
    return [""] if names == [UNNAMED] else names


def are_positions(names: Collection[str]) -> bool:
    return len(names) > 1 and set(names) == {f"arr_{number}" for number in range(len(names))}


def part_of(sample: Sample, names: Collection[str]) -> Sample:
    """The sample with only these of its inputs."""
    if set(input_names(sample)).issubset(names):
        return sample
    with errors_about(label_of(sample)):
        arrays = unpack_npz(sample.npz)
    kept = {key: npy for key, npy in arrays.items() if key.removesuffix(LENGTHS_SUFFIX) in names}
    return Sample(
        name=f"{sample.name} ({', '.join(sorted(names))})",
        npz=pack_npz(kept),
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
    arrays |= read_npz(sample.npz)
    return (
        {"": arrays[UNNAMED]}
        if list(arrays) == [UNNAMED] and "arr_1" not in sample.strings
        else arrays
    )


def _decoded(sample: Sample, name: str) -> Array:
    try:
        tensor = TensorProto.FromString(sample.tensors[name])
        # One value may stand for any number of elements.
        if math.prod(dim.size for dim in tensor.tensor_shape.dim) > MAX_PROTO_BYTES // 8:
            raise ValueError("it is too large")
        array: Array = MakeNdarray(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise SampleError(
            f"has no readable tensor for {name!r} ({error}). Make it with `tf.make_tensor_proto`."
        ) from None
    if array.dtype.names:  # A quantized type is a record of one integer.
        return array.view(array.dtype[0])
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # Such as bfloat16.
