"""One model of a batch, from the store to the store. This runs wherever the batch does."""

from __future__ import annotations

import copy
import hashlib
import re
from typing import NamedTuple

from google.protobuf.message import Message

from graphwright._batch import manifest
from graphwright._batch.base_paths import MAX_BYTES, BasePaths
from graphwright._batch.config import ModelOptions
from graphwright._batch.placement import is_companion, plan_placement, remove_own
from graphwright._batch.store import StoredModel, open_store
from graphwright._client.backend import Backend
from graphwright._client.spelling import as_key, respell_all
from graphwright._files import keras
from graphwright._files.disk import display_name, open_files
from graphwright._files.model_files import gather, read_model, unread_beside
from graphwright._files.ownership import Written
from graphwright._files.urls import Place, Url
from graphwright._transport.wire import Files
from graphwright_protos._messages.reports import new_report
from graphwright_protos.errors import (
    GraphwrightError,
    InvalidInputError,
    LimitError,
    ModelsDifferError,
    VerificationError,
)
from graphwright_protos.v1.batch_pb2 import BatchEntry
from graphwright_protos.v1.report_pb2 import Gain, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import ProfileOptions, RewriteOptions, TuneOptions
from graphwright_rewriters.support import buffers

# These are faults of the whole job, and every other model would fail in the same way.
_FATAL_REASONS = (
    "UNKNOWN_PASS",
    "UNKNOWN_OPTION",
    "UNAUTHENTICATED",
    "STORE_UNAVAILABLE",
    "RELEASE_MISMATCH",
)
_BUDGET = re.compile(r"(`verify_|--verify-)(seconds|memory)")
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
        detail = (entry.error or entry.report.verification.reason)[:700]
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
    written: Written
    is_final: bool
    """Whether another try would end in the same way."""
    budget: tuple[float, int]

    @classmethod
    def of(cls, entry: BatchEntry) -> Earlier:
        outcome, verdict = Outcome.of(entry), entry.report.verification
        is_cut_short = verdict.interrupted or (
            outcome.status == "unverified" and bool(_BUDGET.search(verdict.reason))
        )
        is_final = outcome.status != "failed" and not is_cut_short
        written, budget = (
            manifest.written_of(entry),
            (entry.verify_seconds, entry.verify_memory_bytes),
        )
        return cls(entry.digest, list(entry.outputs), outcome, written, is_final, budget)


class Stores(NamedTuple):
    """As text, so that whoever runs a task opens them with credentials of its own."""

    source: str
    target: str


class ModelTask(NamedTuple):
    stores: Stores
    model: StoredModel
    order: ModelOptions
    earlier: Earlier | None
    carried: Written
    """Those of its files that an earlier run copied as no part of a model."""
    copies_failed: bool


def run_task(task: ModelTask, backend: Backend, seconds: float) -> Outcome:
    """`seconds` is for exporting a Keras file. The backend keeps its own limit."""
    (source, target), model, digest = map(open_store, task.stores), task.model, ""
    try:
        files = _read(source, model, task.order.checkpoint)
        digest = _digest(files, task.order, backend)
        if task.earlier and _stands(task.earlier, digest, task.order, target):
            return task.earlier.outcome._replace(is_skipped=True)
        # Dask runs a task again if its worker dies, even after the work was done.
        receipt = manifest.read_receipt(target, model.name)
        if receipt and receipt.digest == digest:
            return Outcome.of(receipt)
        if keras.is_keras(files):
            files = keras.export_file(files, model.name, backend.plugins, seconds)
        result, report = _carry_out(task.order, files, backend)
        if model.folder == model.name:
            report.warnings.extend(unread_beside(source / model.name, None, report))
        is_verified = report.verification.verdict != Verification.VERDICT_NOT_VERIFIED
        status = BatchEntry.STATUS_DONE if is_verified else BatchEntry.STATUS_UNVERIFIED
        entry = BatchEntry(digest=digest, status=status, report=report)
        written = _write(task, entry, files, _with_configs_redirected(task, result))
    except GraphwrightError as error:
        if error.reason in _FATAL_REASONS:
            raise
        return record_failure(task, error, digest)
    return _record(task, entry, written)


def record_failure(task: ModelTask, error: GraphwrightError, digest: str = "") -> Outcome:
    entry = BatchEntry(digest=digest, status=BatchEntry.STATUS_FAILED, error_reason=error.reason)
    entry.error = display_name(str(error))
    if isinstance(error, VerificationError):
        entry.report.CopyFrom(new_report(verification=error.verification))
    earlier = task.earlier
    if (
        isinstance(error, ModelsDifferError)
        and earlier
        and (earlier.digest, earlier.outcome.status) == (digest, "unverified")
    ):
        remove_own(open_store(task.stores.target), _among(earlier.written, earlier.outputs))
        entry.error = f"Its unverified result has been removed. {entry.error}"
    if task.copies_failed:
        folder = open_store(task.stores.source) / task.model.folder
        try:
            original = open_files({name: folder / name for name in task.model.files})
            return _record(task, entry, _write(task, entry, {}, original))
        except InvalidInputError as second:
            entry.error += display_name(f" The original was not copied. {second}")
    return _record(task, entry, _written(task))


def _record(task: ModelTask, entry: BatchEntry, written: Written) -> Outcome:
    respell_all(entry, as_key)
    entry.verify_seconds, entry.verify_memory_bytes = task.order.budget
    manifest.set_written(entry, written)
    entry.format_version, entry.model = manifest.FORMAT_VERSION, display_name(task.model.name)
    manifest.write_receipt(open_store(task.stores.target), entry)
    return Outcome.of(entry)


def _read(source: Place, model: StoredModel, checkpoint: str | None) -> Files:
    if checkpoint is not None:
        return gather(source / model.name, source / model.folder / checkpoint)
    if model.folder == model.name or model.name.endswith(".meta"):
        return read_model(source / model.name)
    return open_files({display_name(model.files[0]): source / model.name})


def _stands(earlier: Earlier, digest: str, order: ModelOptions, target: Place) -> bool:
    is_same = (earlier.digest, earlier.budget) == (digest, order.budget) and earlier.is_final
    return is_same and all((target / name).exists() for name in earlier.outputs)


def _written(task: ModelTask) -> Written:
    """A receipt is newer than the manifest, if this run has begun to replace the model."""
    receipt = manifest.read_receipt(open_store(task.stores.target), task.model.name)
    earlier = task.earlier.written if task.earlier else frozenset()
    return earlier | task.carried | manifest.written_of(receipt)


def _write(task: ModelTask, entry: BatchEntry, given: Files, result: Files) -> Written:
    """Adds the outputs to the entry, and gives all that is now the model's in the output."""
    (source, target), ours = map(open_store, task.stores), _written(task)
    placement = plan_placement(
        source, target, task.model, task.order.checkpoint, given, result, ours
    )
    before, after = map(placement.recorded, (placement.change.before, placement.change.after))
    if before or isinstance(target, Url):
        # If this is cut short, the manifest must know the files of both results as ours.
        error = "The batch was stopped while it wrote this model."
        _record(
            task, BatchEntry(status=BatchEntry.STATUS_FAILED, error=error), ours | before | after
        )
    placement.publish()
    entry.outputs.extend(placement.outputs)
    superseded = {name for name, _ in before | after}
    others = frozenset(pair for pair in ours if pair[0] not in superseded)
    if task.earlier and task.earlier.outcome.is_copied:  # A result may have another name.
        remove_own(target, _among(others, task.earlier.outputs))
    return after | others


def _among(written: Written, names: list[str]) -> Written:
    return frozenset((name, digest) for name, digest in written if name in names)


def _with_configs_redirected(task: ModelTask, result: Files) -> Files:
    if task.model.folder != task.model.name or len(result) == 1:
        return result
    source, target = map(open_store, task.stores)
    paths = BasePaths(source, target, [task.model.name])
    small = (name for name in result if is_companion(name) and len(result[name]) <= MAX_BYTES)
    configs = {n: paths.redirect(bytes(result[n]), are_written=False).content for n in small}
    return {**result, **configs}


def _carry_out(order: ModelOptions, files: Files, backend: Backend) -> tuple[Files, Report]:
    if order.tune:
        return backend.tune(files, order.options)
    result, report = backend.rewrite(files, order.options)
    if order.profile:
        try:
            report.profile.CopyFrom(backend.profile(files, result, order.options))
        except (InvalidInputError, LimitError) as error:
            report.warnings.append(f"It was not timed. {error}")
    return result, report


def _digest(files: Files, order: ModelOptions, backend: Backend) -> str:
    digest = hashlib.sha256(new_report().SerializeToString())
    options = order.options
    if order.tune:
        requests: list[Message] = [options.to_message(TuneOptions)]
    else:
        # A check with a larger budget is still one of the same result.
        unbounded = options.with_check(max_seconds=None, max_memory_bytes=None)
        requests = [unbounded.to_message(RewriteOptions)]
        requests += [options.to_message(ProfileOptions)] if order.profile else []
        for name in re.findall(r"[\w-]+", options.pipeline or ""):
            digest.update(backend.plugin_digests.get(name, "").encode())
    if keras.is_keras(files):
        digest.update("".join(plugin.digest for plugin in backend.plugins).encode())
    for request in requests:
        digest.update(request.SerializeToString(deterministic=True))
    for name, content in files.items():
        digest.update(f"\0{name}\0{len(content)}\0".encode())
        for chunk in buffers.chunks(content):
            digest.update(chunk)
    return digest.hexdigest()
