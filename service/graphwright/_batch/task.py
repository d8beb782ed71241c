"""One model of a batch, from the store to the store. This runs wherever the batch does."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from graphwright._batch import manifest
from graphwright._batch.config import Order
from graphwright._batch.placing import companions, destination, place_model
from graphwright._batch.store import StoredModel, open_store
from graphwright._client.backend import Backend
from graphwright._files import keras
from graphwright._files.disk import display_name, file_errors, open_files
from graphwright._files.gathering import read_model
from graphwright._files.urls import Place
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
from graphwright_protos.v1.rewriter_pb2 import RewriteOptions, TuneOptions
from graphwright_rewriters.support import buffers

# These are faults of the whole job, and every other model would fail in the same way.
_FATAL_REASONS = ("UNKNOWN_PASS", "UNKNOWN_OPTION", "UNAUTHENTICATED", "STORE_UNAVAILABLE")
_STATUSES = {
    BatchEntry.STATUS_DONE: "done",
    BatchEntry.STATUS_UNVERIFIED: "unverified",
    BatchEntry.STATUS_FAILED: "failed",
}


class Outcome(NamedTuple):
    """All that the driver learns of a model, so that its memory stays flat."""

    model: str
    status: str
    """done, unverified or failed."""
    nodes_saved: int = 0
    bytes_saved: int = 0
    detail: str = ""
    choice: str = ""
    """What tuning chose, and why."""
    speed: Gain | None = None
    """The result's beside the model's, if they were timed."""
    is_copied: bool = False
    """It failed, and the original is in its place."""
    is_skipped: bool = False
    """All the rest is from an earlier run."""

    @classmethod
    def of(cls, entry: BatchEntry) -> Outcome:
        before, after = entry.report.diff.before, entry.report.diff.after
        detail = (entry.error or entry.report.verification.reason)[:500]
        saved = before.nodes - after.nodes, before.bytes - after.bytes
        tuning, gains = entry.report.tuning, entry.report.profile.gains
        choice = tuning.winner and f"{tuning.winner}. {tuning.reason}"
        speed = copy.deepcopy(gains.latency) if gains.HasField("latency") else None
        status = _STATUSES.get(entry.status, "failed")
        is_copied = status == "failed" and bool(entry.outputs)
        return cls(entry.model, status, *saved, detail, choice, speed, is_copied)


class Earlier(NamedTuple):
    """What a past run did for a model."""

    digest: str
    outputs: list[str]
    outcome: Outcome

    @classmethod
    def of(cls, entry: BatchEntry) -> Earlier:
        return cls(entry.digest, list(entry.outputs), Outcome.of(entry))


class Stores(NamedTuple):
    """As text, so that whoever runs a task opens them with credentials of its own."""

    source: str
    target: str


class Task(NamedTuple):
    stores: Stores
    model: StoredModel
    order: Order
    earlier: Earlier | None
    copies_failed: bool


def run_task(task: Task, backend: Backend, seconds: float) -> Outcome:
    """`seconds` is for exporting a Keras file. The backend keeps its own limit."""
    (source, target), model, digest = map(open_store, task.stores), task.model, ""
    try:
        files = _read(source, model)
        digest = _digest(files, task.order, backend)
        beside = companions(model, files)
        if task.earlier and _stands(
            task.earlier, digest, target, (f"{model.name}/{n}" for n in beside)
        ):
            return task.earlier.outcome._replace(is_skipped=True)
        # Dask runs a task again if its worker dies, even after the work was done.
        receipt = manifest.read_receipt(target, model.name)
        if receipt and receipt.digest == digest:
            return Outcome.of(receipt)
        if keras.is_keras(files):
            files = keras.exported(files, model.name, seconds)
        result, report = _carry_out(task.order, files, backend)
        outputs = _write(task, result, beside)
    except GraphwrightError as error:
        if error.reason in _FATAL_REASONS:
            raise
        return record_failure(task, error, digest)
    is_verified = report.verification.verdict != Verification.VERDICT_NOT_VERIFIED
    status = BatchEntry.STATUS_DONE if is_verified else BatchEntry.STATUS_UNVERIFIED
    return _record(task, BatchEntry(digest=digest, status=status, outputs=outputs, report=report))


def record_failure(task: Task, error: GraphwrightError, digest: str = "") -> Outcome:
    entry = BatchEntry(digest=digest, status=BatchEntry.STATUS_FAILED, error_reason=error.reason)
    entry.error = display_name(str(error))
    if isinstance(error, VerificationError):
        entry.report.CopyFrom(new_report(verification=error.verification))
    if task.copies_failed:
        folder = open_store(task.stores.source) / task.model.folder
        try:
            original = open_files({name: folder / name for name in task.model.files})
            entry.outputs.extend(_write(task, original, {}))
        except InvalidInputError as second:
            entry.error += display_name(f" The original was not copied. {second}")
    return _record(task, entry)


def _record(task: Task, entry: BatchEntry) -> Outcome:
    entry.format_version, entry.model = manifest.FORMAT_VERSION, display_name(task.model.name)
    manifest.write_receipt(open_store(task.stores.target), entry)
    return Outcome.of(entry)


def _read(source: Place, model: StoredModel) -> Files:
    if model.folder == model.name or model.name.endswith(".meta"):
        return read_model(source / model.name)
    return open_files({display_name(model.files[0]): source / model.name})


def _stands(earlier: Earlier, digest: str, target: Place, needed: Iterable[str]) -> bool:
    is_same = earlier.digest == digest and earlier.outcome.status != "failed"
    return is_same and all((target / name).exists() for name in {*earlier.outputs, *needed})


def _write(task: Task, files: Files, beside: Files) -> list[str]:
    earlier = task.earlier.outputs if task.earlier else []
    if earlier:  # If this is cut short, the manifest must not go on describing what was there.
        error = "The batch was stopped while it replaced this model."
        _record(task, BatchEntry(status=BatchEntry.STATUS_FAILED, error=error))
    source, target = map(open_store, task.stores)
    outputs = place_model(source, target, task.model, files, beside, earlier)
    if task.earlier and task.earlier.outcome.is_copied:  # A result may have another name.
        for stale in (destination(source, target, name) for name in {*earlier} - {*outputs}):
            with file_errors("remove", stale), contextlib.suppress(FileNotFoundError):
                stale.unlink()
    return list(map(display_name, outputs))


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


def _digest(files: Files, order: Order, backend: Backend) -> str:
    digest = hashlib.sha256(new_report().SerializeToString())
    work = order.work
    if isinstance(work, RewriteOptions):
        for name in re.findall(r"[\w-]+", work.pipeline):
            digest.update(backend.plugin_digests.get(name, "").encode())
    for options in filter(None, (work, order.profile)):
        digest.update(options.SerializeToString(deterministic=True))
    for name, content in files.items():
        digest.update(f"\0{name}\0{len(content)}\0".encode())
        for chunk in buffers.chunks(content):
            digest.update(chunk)
    return digest.hexdigest()
