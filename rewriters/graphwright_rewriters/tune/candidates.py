"""One candidate: how it is built and verified, each time in a process that can be lost."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphwright_protos.v1.report_pb2 import Candidate, Report, Verification
from graphwright_rewriters import engine, formats
from graphwright_rewriters.driver.plan import make_plan
from graphwright_rewriters.formats import Files
from graphwright_rewriters.options import Check, Options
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


def rewrite_options(options: Options, outputs: Sequence[str], pipeline: str) -> Options:
    return replace(options, pipeline=pipeline, outputs=outputs, verify="off", check=Check())


def verify_options(options: Options, task: Task, seconds: float) -> Options:
    """The timed inputs are tried first. They narrow nothing, so other shapes are tried too."""
    made_up = (w.as_sample() for w in task.workloads if w.inputs and not w.is_sample)
    return replace(options, outputs=task.outputs).with_check(
        shapes={},
        samples=[*options.check.samples, *made_up],
        max_seconds=min(options.check.max_seconds or seconds, seconds),
    )


def unchanged(files: Files, options: Options) -> Built | None:
    """The model as it came, unless the form that is asked for takes a rewrite."""
    if make_plan(files, options).converter:
        return None
    result, report = engine.rewrite(files, options)
    if report.pipeline:
        return None
    digest, own_form = _digest(result), getattr(formats.load(files, options), "form", None)
    is_same_form = not options.form or options.form == own_form
    return Built(
        files if is_same_form and files.keys() == result.keys() else result, report, digest
    )


def build(
    files: Files, options: Options, workloads: list[Workload], in_session: bool
) -> tuple[Built, Deployment]:
    result, report = engine.rewrite(files, options)
    model = formats.load(result, Options(tags=options.tags))
    return Built(result, report, _digest(result)), deploy(
        model, workloads, options.target, in_session=in_session
    )


def _digest(files: Files) -> bytes:
    digest = hashlib.sha256()
    for chunk in (chunk for name in sorted(files) for chunk in buffers.chunks(files[name])):
        digest.update(chunk)
    return digest.digest()
