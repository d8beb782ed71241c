"""Keras models, which the client turns into SavedModels, since a server must never open one.

A file is opened by `exporter`, in a process of its own, once `archive` and `config_scan` have
looked at it, and under the `guard`. A caller's own model stays in the caller's process. For both,
`saved_model` writes the export for the inputs in `specs`, and `comparison` holds that against
`predict`.
"""

from __future__ import annotations

import functools
import importlib
import io
import math
import os
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from graphwright._files.disk import entries_under, open_files_under
from graphwright._files.drafts import draft_in, remove_abandoned
from graphwright._files.keras.refusals import KerasModelError
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.isolation.supervisor import (
    Environment,
    MemoryLimitError,
    Process,
    Role,
    StartError,
    StoppedError,
    TimeLimitError,
)
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.buffers import Content
from graphwright_rewriters.support.disk_space import temporary_space
from graphwright_rewriters.support.plugins import Plugin

SUFFIXES = (".keras", ".h5", ".hdf5")
FOLDER_FILES = ("config.json", "metadata.json", "model.weights.h5")
"""What a `.keras` file holds, which Keras can also save unzipped."""
UNNAMED = "The model"

_HDF5_MAGIC = b"\x89HDF"
_ZIP_MAGIC = b"PK\x03\x04"
_MAX_LISTING_BYTES = 1 << 20
_CHECK_SECONDS = 120
# Without oneDNN, `predict` has no kernels for channels-first layers.
_ROLE = Role(
    "gw-keras", f"{__name__}:_set_up", environment=Environment(has_onednn=True), keeps_stderr=True
)
_EXPORTER = f"{__name__}.exporter:EXPORTER"

Pending = Callable[[], Verification]
"""Waits for the verdict on an export."""


class KerasModel(Protocol):
    """A `keras.Model`, of Keras 3 or Keras 2."""

    def predict_step(self, data: Any) -> Any: ...


class Export(dict[str, Content]):
    """The files of a Keras model's SavedModel. The model stays open for as long as they do."""

    def __init__(
        self, folder: Path, title: str, check: Callable[[Check], Pending], held: ExitStack
    ) -> None:
        # The fingerprint has a random part, and the same file must give the same request.
        paths = (path for path in entries_under(folder) if path.name != "fingerprint.pb")
        super().__init__(open_files_under(folder, paths))
        self.title = title
        self.start_check = check
        """Compares the export with `predict`. For a file, that goes on in the background."""
        weakref.finalize(self, held.pop_all().close).atexit = False


def is_keras(files: Files) -> bool:
    if len(files) != 1:
        return all(name in files for name in FOLDER_FILES)
    [content] = files.values()
    magic = bytes(content[:4])
    return magic == _HDF5_MAGIC or (magic == _ZIP_MAGIC and _may_be_keras(content))


def package_of(model: object) -> Any:
    """The Keras that this is a model of, or None."""
    packages = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return next((p for p in packages if p and isinstance(model, p.Model)), None)


def export_file(
    files: Files, title: str, plugins: Sequence[Plugin] = (), seconds: float = math.inf
) -> Export:
    """Each export has a new process, since the names in a trace count all the traces before it."""
    is_hdf5 = len(files) == 1 and bytes(next(iter(files.values()))[:4]) == _HDF5_MAGIC
    with ExitStack() as held:
        exporter = held.enter_context(Process(_ROLE))
        try:
            folder: Path = exporter.call(
                f"{_EXPORTER}.export", dict(files), is_hdf5, title, plugins, seconds=seconds
            )
        except StartError as error:
            raise error.as_internal() from None
        except TimeLimitError:
            message = f"Exporting {title} took more than the limit of {seconds:g} s."
            raise LimitError(ErrorReason.LIMIT_EXCEEDED, message) from None
        except StoppedError:
            problem = "crashed Keras. It is damaged, or too large for this machine's memory."
            raise KerasModelError(problem).about(title) from None
        return Export(folder, title, functools.partial(_start_check, exporter), held)


def export_model(model: KerasModel) -> Export:
    """Its layers and Lambdas are the caller's own code, which only this process has."""
    keras = package_of(model)
    if (backend := keras.backend.backend()) != "tensorflow":
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"The model runs on Keras's {backend} backend. Save it with `model.save('NAME.keras')` "
            "and pass that path, which is opened with TensorFlow.",
        )
    from graphwright._files.keras import comparison, saved_model

    with temporary_space(), ExitStack() as held:
        remove_abandoned(temporary := Path(tempfile.gettempdir()))
        folder = held.enter_context(draft_in(temporary)) / "export"
        try:
            traced = saved_model.export(model, keras, folder)
        except KerasModelError as refused:
            raise refused.about(UNNAMED) from None

        def check(options: Check) -> Pending:
            verdict = comparison.compare(traced, options)
            return lambda: verdict

        return Export(folder, UNNAMED, check, held)


def _start_check(exporter: Process, options: Check) -> Pending:
    seconds, memory = options.max_seconds or _CHECK_SECONDS, options.max_memory_bytes or None
    exporter.submit(f"{_EXPORTER}.compare", options, seconds=seconds, memory_bytes=memory)

    def wait() -> Verification:
        try:
            verdict: Verification = exporter.result()
            return verdict
        except (TimeLimitError, MemoryLimitError):
            reason = (
                "that ran out of time or memory. Raise `check.max_seconds` or "
                "`check.max_memory_bytes`."
            )
        except StoppedError:
            reason = "Keras crashed. Supply a real sample with `check.samples`."
        finally:
            exporter.stop()
        verdict = Verification(verdict=Verification.VERDICT_NOT_VERIFIED, reason=reason)
        verdict.interrupted = True
        return verdict

    return wait


def _set_up() -> None:
    os.environ.update(KERAS_BACKEND="tensorflow", KERAS_HOME=tempfile.gettempdir())
    importlib.import_module(f"{__name__}.exporter")


def _may_be_keras(archive: Content) -> bool:
    """A zip's listing is at its end, so the rest is not read."""
    try:
        end = io.BytesIO(bytes(archive[-_MAX_LISTING_BYTES:]))
        return FOLDER_FILES[0] in zipfile.ZipFile(end).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        # It is cut short, and will be told so.
        return FOLDER_FILES[1].encode() in bytes(archive[:100])
