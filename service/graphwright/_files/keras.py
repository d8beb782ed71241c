"""Keras files, which the client turns into SavedModels, since a server must never open one."""

from __future__ import annotations

import io
import math
import os
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from graphwright._files.disk import entries_under, file_errors, open_files_under, write_file
from graphwright._files.drafts import draft_in, remove_abandoned
from graphwright._transport.wire import Files
from graphwright._workers.worker import start_error
from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content
from graphwright_rewriters.support.disk_space import temporary_space
from graphwright_rewriters.support.supervisor.child import UnexpectedError
from graphwright_rewriters.support.supervisor.fork_server import Role
from graphwright_rewriters.support.supervisor.process import DiedError, Process

SUFFIXES = (".keras", ".h5", ".hdf5")
FOLDER_FILES = ("config.json", "metadata.json", "model.weights.h5")
"""What a `.keras` file holds, which Keras can also save unzipped."""

_HDF5_MAGIC = b"\x89HDF"
_ZIP_MAGIC = b"PK\x03\x04"
_EXPORTER = Role("gw-keras", f"{__name__}:_set_up")


def is_keras(files: Files) -> bool:
    if len(files) != 1:
        return all(name in files for name in FOLDER_FILES)
    [content] = files.values()
    magic = bytes(content[:4])
    return magic == _HDF5_MAGIC or (magic == _ZIP_MAGIC and _may_be_keras(content))


def exported(files: Files, title: str, seconds: float = math.inf) -> Files:
    """The SavedModel that Keras exports. Its large files outlast their folder, being open."""
    with temporary_space(), _scratch_folder() as folder:
        source, target = _write(files, folder), folder / "exported"
        try:
            problem = _export(source, target, seconds)
        except TimeoutError:
            message = f"Exporting {title} took more than the limit of {seconds:g} s."
            raise LimitError(ErrorReason.LIMIT_EXCEEDED, message) from None
        except (DiedError, UnexpectedError, MemoryError):
            problem = "crashed Keras. It is damaged, or too large for this machine's memory."
        if problem:
            message = f"{title} {problem.replace(str(source), title)}"
            raise InvalidInputError(ErrorReason.MALFORMED_MODEL, message)
        # The fingerprint has a random part, and the same file must give the same request.
        paths = (path for path in entries_under(target) if path.name != "fingerprint.pb")
        return open_files_under(target, paths)


def _scratch_folder() -> AbstractContextManager[Path]:
    remove_abandoned(temporary := Path(tempfile.gettempdir()))
    return draft_in(temporary)


def _export(source: Path, target: Path, seconds: float) -> str:
    """Each export has a new process, since the names in a trace count all the traces before it."""
    exporter = Process(_EXPORTER)
    try:
        try:
            exporter.wait_until_ready()
        except DiedError as death:
            raise start_error(death) from None
        exporter.submit(source, target, seconds=seconds)
        return str(exporter.receive().value)
    finally:
        exporter.stop()


def _set_up() -> Callable[[Path, Path], str]:
    os.environ.update(KERAS_BACKEND="tensorflow", KERAS_HOME=tempfile.gettempdir())
    from graphwright._files.keras_export import export

    return export


class _Reader(io.RawIOBase):
    """A content as a file, so that an archive's listing is read without the rest."""

    def __init__(self, content: Content) -> None:
        self._content, self._place = content, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        place = offset + (0, self._place, len(self._content))[whence]
        if place < 0:
            raise OSError("A seek went past the start.")
        self._place = place
        return place

    def readinto(self, target: Any) -> int:
        data = bytes(self._content[self._place : self._place + len(target)])
        target[: len(data)] = data
        self._place += len(data)
        return len(data)


def _may_be_keras(archive: Content) -> bool:
    try:
        return FOLDER_FILES[0] in zipfile.ZipFile(_Reader(archive)).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        # It is cut short, and will be told so.
        return FOLDER_FILES[1].encode() in bytes(archive[:100])


def _write(files: Files, folder: Path) -> Path:
    """Keras tells a format by its suffix."""
    content = next(iter(files.values()))
    is_hdf5 = len(files) == 1 and bytes(content[:4]) == _HDF5_MAGIC
    path = folder / ("model.h5" if is_hdf5 else "model.keras")
    with file_errors("write", path):
        if len(files) == 1:
            write_file(path, content)
        else:
            with zipfile.ZipFile(path, "w") as archive:
                for name, part in files.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        member.writelines(buffers.chunks(part))
    return path
