"""The header of a Keras file (its version and config), read before any Keras is imported."""

from __future__ import annotations

import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from graphwright._files.keras.refusals import KerasModelError, refusing


class Header(NamedTuple):
    version: str
    """That of the Keras that wrote the file."""
    config: Any
    backend: str = ""

    @property
    def is_keras2(self) -> bool:
        return self.version.startswith(("0.", "1.", "2."))


def read_header(path: Path) -> Header:
    """Refuses a file whose weights would come from another file, or from a pickle."""
    with refusing("is cut short or damaged", "Copy the file again."):
        return _of_zip(path) if path.suffix == ".keras" else _of_hdf5(path)


def _of_zip(path: Path) -> Header:
    with zipfile.ZipFile(path) as archive:
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        config = json.loads(archive.read("config.json"))
        if "model.weights.npz" in archive.namelist():
            raise KerasModelError(
                "has pickled weights, which can hold code. Save it with HDF5 ones."
            )
        for name in archive.namelist():
            if name.endswith(".h5"):
                with (
                    tempfile.TemporaryDirectory() as folder,
                    h5py.File(archive.extract(name, folder)) as file,
                ):
                    _refuse_links(file)
    # The model is not compiled, so its loss may be anything.
    return Header(str(version), config | {"compile_config": None})


def _of_hdf5(path: Path) -> Header:
    with h5py.File(path) as file:
        _refuse_links(file)
        if "model_config" not in file.attrs:
            raise KerasModelError(
                "holds no model, and may be weights alone. Build the model, load the weights into "
                "it, and save it with `model.save`."
            )
        version, backend = (_text(file.attrs.get(key, "")) for key in ("keras_version", "backend"))
        return Header(version or "1.0", json.loads(_text(file.attrs["model_config"])), backend)


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _refuse_links(file: h5py.File) -> None:
    """HDF5 has three ways to take an array from any path on the machine."""

    def leads_out(name: bytes, link: Any) -> bytes | None:
        if link.type != h5py.h5l.TYPE_HARD:
            return None if link.type == h5py.h5l.TYPE_SOFT else name
        item = file[name]
        is_elsewhere = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if is_elsewhere else None

    if name := file.id.links.visit(leads_out, info=True):
        raise KerasModelError(
            f"takes {name.decode(errors='replace')!r:.100} from another file, which is never read. "
            "Save the model again with `model.save`."
        )
