"""One candidate: how it is built and verified, each time in a process that can be lost."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from graphwright_protos.v1.report_pb2 import Candidate, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    Choice,
    RewriteOptions,
    TuneOptions,
    VerifyMode,
    VerifyOptions,
)
from graphwright_rewriters import engine, formats
from graphwright_rewriters.formats import Files
from graphwright_rewriters.request import settling
from graphwright_rewriters.support import buffers
from graphwright_rewriters.tune.measurements import Task
from graphwright_rewriters.tune.timing.bench import Subject
from graphwright_rewriters.tune.timing.deployments import Deployment, deploy
from graphwright_rewriters.tune.timing.figures import Record
from graphwright_rewriters.verify.workloads import Workload


class Built(NamedTuple):
    files: Files
    report: Report
    digest: bytes


@dataclass(eq=False)
class Contender:
    """A candidate that may yet win. Any other is only its row."""

    row: Candidate
    built: Built
    deployment: Deployment
    record: Record
    """That of its first process."""

    @property
    def subject(self) -> Subject:
        return Subject(self.row.name, self.deployment)

    @property
    def is_verified(self) -> bool:
        return self.row.verification.verdict == Verification.VERDICT_EQUIVALENT


def rewrite_options(options: TuneOptions, outputs: list[str], pipeline: str) -> RewriteOptions:
    measure = options.measure
    return RewriteOptions(
        pipeline=pipeline,
        inputs=measure.inputs,
        outputs=outputs,
        verify=VerifyMode.VERIFY_MODE_OFF,
        form=options.form,
        choice=measure.choice,
    )


def verify_options(options: TuneOptions, task: Task, seconds: float) -> VerifyOptions:
    """The timed inputs are tried first. They narrow nothing, so other shapes are tried too."""
    measure = options.measure
    asked = VerifyOptions(
        inputs=measure.inputs, outputs=task.outputs, check=measure.check, choice=measure.choice
    )
    asked.check.ClearField("shapes")
    asked.check.samples.extend(
        w.as_sample() for w in task.workloads if w.inputs and not w.is_sample
    )
    asked.check.max_seconds = min(asked.check.max_seconds or seconds, seconds)
    return asked


def unchanged(files: Files, options: RewriteOptions) -> Built | None:
    """The model as it came, unless the form that is asked for takes a rewrite."""
    if settling.converts(options):
        settling.settle(formats.load(files, options.choice), [], options)  # It may be refused.
        return None
    result, report = engine.rewrite(files, options)
    if report.pipeline:
        return None
    digest, own_form = _digest(result), getattr(formats.load(files, options.choice), "form", None)
    is_same_form = not options.form or options.form == own_form
    return Built(
        files if is_same_form and files.keys() == result.keys() else result, report, digest
    )


def build(
    files: Files, options: RewriteOptions, workloads: list[Workload], in_session: bool
) -> tuple[Built, Deployment]:
    result, report = engine.rewrite(files, options)
    model = formats.load(result, Choice(tags=options.choice.tags))
    return Built(result, report, _digest(result)), deploy(model, workloads, in_session=in_session)


def _digest(files: Files) -> bytes:
    digest = hashlib.sha256()
    for chunk in (chunk for name in sorted(files) for chunk in buffers.chunks(files[name])):
        digest.update(chunk)
    return digest.digest()
