"""Arrays and strings as a `Sample`."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphwright_protos.v1.rewriter_pb2 import Dimensions, Sample, Strings

_UNNAMED = "arr_0"
"""What `np.savez(file, array)` calls its array. It stands for the model's only input."""
MAX_TIMED = 8
"""Of the many samples in one file or data set, those past this many are spares."""


class UnreadableError(Exception):
    """Why a file is no sample, and what to do. The message follows the file's name."""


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
            # An .npy file cannot name a type such as bfloat16.
            storable = array.astype(np.float32) if array.dtype.kind == "V" else array
            np.save(content := io.BytesIO(), storable)
            arrays[name] = content.getvalue()
    return Sample(npz=to_npz(arrays), strings=strings)


def merged(parts: Sequence[Sample]) -> Sample:
    """One sample with the inputs of them all."""
    if len(parts) == 1:
        return parts[0]
    whole, arrays = Sample(), dict[str, bytes]()
    for part in parts:
        whole.MergeFrom(part)
        arrays |= from_npz(part.npz) if part.npz else {}
    whole.name, whole.npz = " with ".join(part.name for part in parts if part.name), to_npz(arrays)
    return whole


def to_npz(arrays: Mapping[str, bytes]) -> bytes:
    """The archive of these `.npy` files."""
    if not arrays:
        return b""
    # Unlike `np.savez`, this takes any name and records no time, so equal samples are equal bytes.
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name or _UNNAMED}.npy"), array)
    return content.getvalue()


def from_npz(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
