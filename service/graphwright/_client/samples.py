"""Real inputs, from arrays or files to the message that carries them."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphwright._files.disk import display_name, read_file
from graphwright._files.urls import Place, place_of
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import Dimensions, Sample, Strings

_ZIP_MAGIC = b"PK"
_NPY_MAGIC = b"\x93NUMPY"


def to_sample(sample: Mapping[str, Any] | str | os.PathLike[str]) -> Sample:
    if not isinstance(sample, Mapping):
        return sample_from_file(place_of(sample))
    strings, arrays = {}, {}
    for name, value in sample.items():
        array = np.asarray(value)
        if array.dtype.kind in "SUO":
            # NumPy's own string types drop trailing zero bytes, which a WAV file may have.
            items = np.asarray(value, object).flat
            values = [item.encode() if isinstance(item, str) else item for item in items]
            shape = Dimensions(sizes=array.shape) if array.ndim else None
            strings[name] = Strings(values=values, shape=shape)
        else:
            # An .npy file cannot name a type such as bfloat16.
            storable = array.astype(np.float32) if array.dtype.kind == "V" else array
            np.save(content := io.BytesIO(), storable)
            arrays[name] = content.getvalue()
    return Sample(npz=_zip(arrays) if arrays else b"", strings=strings)


def sample_from_file(path: Place, input_name: str = "") -> Sample:
    """A sample from an `.npz` file, or from an `.npy` file or raw bytes for one input."""
    name, content = display_name(path.name), read_file(path)
    if content.startswith(_NPY_MAGIC):
        return Sample(name=name, npz=_zip({input_name or "arr_0": content}))
    if not input_name and (content.startswith(_ZIP_MAGIC) or path.suffix == ".npz"):
        return Sample(name=name, npz=content)
    return Sample(name=name, strings={input_name: Strings(values=[content])})


def difference_file(verification: Verification, path: Place | None) -> dict[Place, bytes]:
    """Take the failing input out of a verdict, as the file to write, so that no report holds it."""
    sample = verification.difference.sample
    if not (path and sample):
        return {}
    verification.difference.ClearField("sample")
    return {path: sample}


def _zip(arrays: Mapping[str, bytes]) -> bytes:
    # Unlike `np.savez`, this takes any name and records no time, so equal samples are equal bytes.
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), array)
    return content.getvalue()
