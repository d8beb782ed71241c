"""Keras files, which the client turns into SavedModels, since a server must never open one."""

from __future__ import annotations

import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from graphwright._files.disk import display_name, entries_under, file_errors, read_file
from graphwright._transport.wire import Files
from graphwright._workers.worker import child_environment
from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

SUFFIXES = (".keras", ".h5", ".hdf5")
FOLDER_FILES = ("config.json", "metadata.json", "model.weights.h5")
"""What a `.keras` file holds, which Keras can also save unzipped."""

_HDF5_MAGIC = b"\x89HDF"
_ZIP_MAGIC = b"PK\x03\x04"


def is_keras(files: Files) -> bool:
    if len(files) != 1:
        return all(name in files for name in FOLDER_FILES)
    [content] = files.values()
    return content[:4] == _HDF5_MAGIC or (content[:4] == _ZIP_MAGIC and _may_be_keras(content))


def exported(files: Files, title: str, seconds: float | None = None) -> Files:
    """The SavedModel that Keras exports.

    Each export has a new process, since the names in a trace count all the traces before it.
    """
    with tempfile.TemporaryDirectory(prefix="graphwright-") as name:
        folder = Path(name)
        source, target, refusal = _write(files, folder), folder / "exported", folder / "refusal"
        command = [sys.executable, "-P", "-m", "graphwright._files.keras_export"]
        try:
            status = subprocess.call(
                [*command, source, target, refusal],
                env=child_environment() | {"KERAS_BACKEND": "tensorflow", "KERAS_HOME": name},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            message = f"Exporting {title} took more than the limit of {seconds:g} s."
            raise LimitError(ErrorReason.LIMIT_EXCEEDED, message) from None
        if status:
            problem = "crashed Keras. It is damaged, or too large for this machine's memory."
            if refusal.exists():
                problem = refusal.read_text("utf-8").replace(str(source), title)
            raise InvalidInputError(ErrorReason.MALFORMED_MODEL, f"{title} {problem}")
        # The fingerprint has a random part, and the same file must give the same request.
        paths = (path for path in entries_under(target) if path.name != "fingerprint.pb")
        return {display_name(path.relative_to(target)): read_file(path) for path in paths}


def _may_be_keras(archive: bytes) -> bool:
    try:
        return FOLDER_FILES[0] in zipfile.ZipFile(io.BytesIO(archive)).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return FOLDER_FILES[1].encode() in archive[:100]  # It is cut short, and will be told so.


def _write(files: Files, folder: Path) -> Path:
    """Keras tells a format by its suffix."""
    content = next(iter(files.values()))
    path = folder / (
        "model.h5" if len(files) == 1 and content[:4] == _HDF5_MAGIC else "model.keras"
    )
    with file_errors("write", path):
        if len(files) == 1:
            path.write_bytes(content)
        else:
            with zipfile.ZipFile(path, "w") as archive:
                for name, part in files.items():
                    archive.writestr(name, part)
    return path
