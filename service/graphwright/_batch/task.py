"""One model of a batch, from the store to the store. This runs wherever the batch does."""

from __future__ import annotations

import copy
import hashlib
import posixpath
import re
from typing import NamedTuple

from graphwright._batch import manifest
from graphwright._batch.config import Order
from graphwright._batch.store import Store, StoredModel
from graphwright._client.backend import Backend
from graphwright._files import keras
from graphwright._transport.wire import Files
from graphwright_protos._messages.reports import new_report
from graphwright_protos.errors import (
    GraphwrightError,
    InvalidInputError,
    LimitError,
    VerificationError,
)
from graphwright_protos.v1.batch_pb2 import BatchEntry
from graphwright_protos.v1.report_pb2 import Gain, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, RewriteOptions, TuneOptions
from graphwright_rewriters.support import buffers

# These are faults of the whole job, and every other model would fail in the same way.
_FATAL_REASONS = ("UNKNOWN_PASS", "UNKNOWN_OPTION", "UNAUTHENTICATED")
_OTHER_KINDS = ("program.mlir", "model.tflite")
_STATUSES = {
    BatchEntry.STATUS_DONE: "done",
    BatchEntry.STATUS_UNVERIFIED: "unverified",
    BatchEntry.STATUS_FAILED: "failed",
}


class Earlier(NamedTuple):
    """What a past run wrote for a model."""

    digest: str
    outputs: list[str]


class Task(NamedTuple):
    source: str
    target: str
    model: StoredModel
    order: Order
    earlier: Earlier | None


class Outcome(NamedTuple):
    """All that the driver learns of a model, so that its memory stays flat."""

    model: str
    status: str
    """done, unverified, skipped or failed."""
    nodes_saved: int = 0
    bytes_saved: int = 0
    detail: str = ""
    choice: str = ""
    """What tuning chose, and why."""
    speed: Gain | None = None
    """The result's beside the model's, if they were timed."""

    @classmethod
    def of(cls, entry: BatchEntry) -> Outcome:
        before, after = entry.report.diff.before, entry.report.diff.after
        detail = (entry.error or entry.report.verification.reason)[:500]
        saved = before.nodes - after.nodes, before.bytes - after.bytes
        tuning, gains = entry.report.tuning, entry.report.profile.gains
        choice = tuning.winner and f"{tuning.winner}. {tuning.reason}"
        speed = copy.deepcopy(gains.latency) if gains.HasField("latency") else None
        return cls(entry.model, _STATUSES[entry.status], *saved, detail, choice, speed)


def run_task(task: Task, backend: Backend, seconds: float) -> Outcome:
    """`seconds` is for exporting a Keras file. The backend keeps its own limit."""
    source, target, model = Store(task.source), Store(task.target), task.model
    entry = BatchEntry(format_version=manifest.FORMAT_VERSION, model=model.name)
    try:
        files = source.read_model(model)
        entry.digest = _digest(files, task.order, backend)
        earlier = task.earlier
        if (
            earlier
            and earlier.digest == entry.digest
            and all(target.fs.exists(target.path(n)) for n in earlier.outputs)
        ):
            return Outcome(model.name, "skipped")
        # Dask runs a task again if its worker dies, even after the work was done.
        if (
            receipt := manifest.read_receipt(target, model.name)
        ) and receipt.digest == entry.digest:
            return Outcome.of(receipt)
        if keras.is_keras(files):
            files = keras.exported(files, model.name, seconds)
        result, report = _carry_out(task.order, files, backend)
        entry.outputs.extend(_write(target, model, result))
        entry.report.CopyFrom(report)
        is_verified = report.verification.verdict != Verification.VERDICT_NOT_VERIFIED
        entry.status = BatchEntry.STATUS_DONE if is_verified else BatchEntry.STATUS_UNVERIFIED
    except GraphwrightError as error:
        if error.reason in _FATAL_REASONS:
            raise
        entry.status, entry.error_reason, entry.error = (
            BatchEntry.STATUS_FAILED,
            error.reason,
            str(error),
        )
        if isinstance(error, VerificationError):
            entry.report.CopyFrom(new_report(verification=error.verification))
    manifest.write_receipt(target, entry)
    return Outcome.of(entry)


def _carry_out(order: Order, files: Files, backend: Backend) -> tuple[Files, Report]:
    if isinstance(order.work, TuneOptions):
        return backend.tune(files, order.work)
    result, report = backend.rewrite(files, order.work)
    if order.profile:
        try:
            report.profile.CopyFrom(backend.profile(files, result, order.profile))
        except (InvalidInputError, LimitError) as error:
            report.warnings.append(f"It was not timed. {error}")
    return result, report


def _write(target: Store, model: StoredModel, result: Files) -> list[str]:
    if any(name.startswith("/") or ".." in name.split("/") for name in result):
        raise InvalidInputError(
            ErrorReason.FILE_ERROR, "A file of the result is outside its folder."
        )
    if len(result) == 1 and (made := next(iter(result))) in _OTHER_KINDS:
        name = model.name + posixpath.splitext(made)[1]
        target.write({name: result[made]})
        return [name]
    if model.folder != model.name and "saved_model.pb" in result:
        folder = f"{model.name}.savedmodel"  # It was a Keras file.
        model = model._replace(name=folder, folder=folder)
    placed = {posixpath.join(model.folder, name): content for name, content in result.items()}
    target.write({model.name: result} if model.folder == model.name else dict(placed))
    return list(placed)


def _digest(files: Files, order: Order, backend: Backend) -> str:
    digest = hashlib.sha256(new_report().SerializeToString())
    work = copy.deepcopy(order.work)
    if isinstance(work, RewriteOptions):
        work.ClearField("knows_approximate")  # It is about the client, and not the work.
        for name in re.findall(r"[\w-]+", work.pipeline):
            digest.update(backend.plugin_digests.get(name, "").encode())
    for options in filter(None, (work, order.profile)):
        digest.update(options.SerializeToString(deterministic=True))
    for name, content in files.items():
        digest.update(f"\0{name}\0{len(content)}\0".encode())
        for chunk in buffers.chunks(content):
            digest.update(chunk)
    return digest.hexdigest()
