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
from graphwright_rewriters.pipeline import format_pipeline, parse_pipeline, passes_in
from graphwright_rewriters.support import buffers
from graphwright_rewriters.targets import DEFAULT_TARGET
from graphwright_rewriters.tune.task import TimingTask
from graphwright_rewriters.tune.timing.deployments import Deployment
from graphwright_rewriters.tune.timing.harness import TimedModel
from graphwright_rewriters.tune.timing.stats import Record

_PASSED = (Verification.VERDICT_EQUIVALENT, Verification.VERDICT_APPROXIMATE)


class Build(NamedTuple):
    files: Files
    report: Report
    digest: str


@dataclass(eq=False)
class Built:
    """A candidate whose files are still needed. Any other is only its row."""

    row: Candidate
    build: Build

    @property
    def is_verified(self) -> bool:
        return self.row.verification.verdict in _PASSED

    @property
    def is_lossy(self) -> bool:
        return self.row.verification.verdict == Verification.VERDICT_APPROXIMATE


@dataclass(eq=False)
class Finalist(Built):
    """A candidate that may yet win."""

    model: TimedModel
    record: Record
    """That of its process in the search."""


def verify_options(options: Options, task: TimingTask, seconds: float) -> Options:
    """The timed inputs are tried first. A budget excuses no exact candidate, so it has none."""
    asked = _checked(options, task, seconds)
    return replace(asked, check=replace(asked.check.without_budget(), samples=task.samples))


def unchanged(files: Files, options: Options) -> Build | None:
    """The model as it came, unless the form that is asked for takes a rewrite."""
    plan = make_plan(files, asked := _unverified(options, ""))
    if plan.converter or plan.steps:
        return None
    # A target would be recorded in it.
    result, report = engine.rewrite(files, replace(asked, target=DEFAULT_TARGET))
    report.target = str(options.target)
    is_same_form = not options.form or options.form == getattr(plan.model, "form", None)
    kept = files if is_same_form and files.keys() == result.keys() else result
    return Build(kept, report, _digest(result))


def build(
    files: Files, options: Options, pipeline: str, task: TimingTask
) -> tuple[Build, Deployment]:
    asked = replace(_unverified(options, pipeline), outputs=task.outputs)
    return _deployed(*engine.rewrite(files, asked), options, task)


def build_lossy(
    files: Files,
    options: Options,
    pipeline: str,
    task: TimingTask,
    exact_verdict: Verification,
    seconds: float,
) -> tuple[Build, Deployment]:
    """It is fitted to the budget and measured as in a rewrite, with `seconds` for each check."""
    asked = replace(_checked(options, task, seconds), pipeline=pipeline, verify="require")
    return _deployed(*engine.rewrite(files, asked, exact_verdict=exact_verdict), options, task)


def lossy_passes(build: Build) -> str:
    """As they ran, with what the budget has added to their options."""
    steps = passes_in(parse_pipeline(build.report.pipeline))
    return format_pipeline(step for step in steps if step.is_lossy)


def _deployed(
    result: Files, report: Report, options: Options, task: TimingTask
) -> tuple[Build, Deployment]:
    model = formats.load(result, Options(tags=options.tags))
    return Build(result, report, _digest(result)), task.deploy(model)


def _checked(options: Options, task: TimingTask, seconds: float) -> Options:
    """The timed shapes narrow nothing, so that others are tried too."""
    return replace(options, outputs=task.outputs).with_check(
        shapes={}, max_seconds=min(options.check.max_seconds or seconds, seconds)
    )


def _unverified(options: Options, pipeline: str) -> Options:
    return replace(options, pipeline=pipeline, verify="off", check=Check())


def _digest(files: Files) -> str:
    return digest(chunk for name in sorted(files) for chunk in buffers.chunks(files[name]))
