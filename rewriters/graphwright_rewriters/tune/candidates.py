"""One candidate: how it is built and verified, each time in a process that can be lost."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from graphwright_protos.v1.report_pb2 import Candidate, Report, Verification
from graphwright_rewriters import engine, formats
from graphwright_rewriters.driver.plan import make_plan
from graphwright_rewriters.formats import Files
from graphwright_rewriters.graph.weights import digest
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.support import buffers
from graphwright_rewriters.tune.task import TimingTask
from graphwright_rewriters.tune.timing.deployments import Deployment
from graphwright_rewriters.tune.timing.harness import TimedModel
from graphwright_rewriters.tune.timing.stats import Record


class Build(NamedTuple):
    files: Files
    report: Report
    digest: str


@dataclass(eq=False)
class Finalist:
    """A candidate that may yet win. Any other is only its row."""

    row: Candidate
    build: Build
    model: TimedModel
    record: Record
    """That of its process in the search."""

    @property
    def is_verified(self) -> bool:
        return self.row.verification.verdict == Verification.VERDICT_EQUIVALENT


def verify_options(options: Options, task: TimingTask, seconds: float) -> Options:
    """The timed inputs are tried first. They narrow nothing, so other shapes are tried too."""
    made_up = (w.as_sample() for w in task.workloads if w.inputs and not w.is_sample)
    return replace(options, outputs=task.outputs).with_check(
        shapes={},
        samples=[*options.check.samples, *made_up],
        max_seconds=min(options.check.max_seconds or seconds, seconds),
    )


def unchanged(files: Files, options: Options) -> Build | None:
    """The model as it came, unless the form that is asked for takes a rewrite."""
    plan = make_plan(files, asked := _unverified(options, ""))
    if plan.converter or plan.steps:
        return None
    result, report = engine.rewrite(files, asked)
    is_same_form = not options.form or options.form == getattr(plan.model, "form", None)
    kept = files if is_same_form and files.keys() == result.keys() else result
    return Build(kept, report, _digest(result))


def build(
    files: Files, options: Options, pipeline: str, task: TimingTask
) -> tuple[Build, Deployment]:
    asked = replace(_unverified(options, pipeline), outputs=task.outputs)
    result, report = engine.rewrite(files, asked)
    model = formats.load(result, Options(tags=options.tags))
    return Build(result, report, _digest(result)), task.deploy(model)


def _unverified(options: Options, pipeline: str) -> Options:
    return replace(options, pipeline=pipeline, verify="off", check=Check())


def _digest(files: Files) -> str:
    return digest(chunk for name in sorted(files) for chunk in buffers.chunks(files[name]))
