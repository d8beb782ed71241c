"""The third stage: diff the result, and have its format write it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import PassReport, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters import formats
from graphwright_rewriters.driver import warm_up_requests
from graphwright_rewriters.driver.edit import Edited
from graphwright_rewriters.driver.plan import Plan
from graphwright_rewriters.formats import Artifact, Files, size_of
from graphwright_rewriters.formats.tflite.converter import MAX_SECONDS
from graphwright_rewriters.formats.tflite.model import FILE_NAME, LiteModel
from graphwright_rewriters.graph.context import PassContext
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.supervisor import Process, Role, StoppedError
from graphwright_rewriters.lite.file import LiteFile
from graphwright_rewriters.lite.quantizers import Quantizer
from graphwright_rewriters.options import Check
from graphwright_rewriters.pipeline import (
    Progress,
    filter_passes,
    format_pipeline,
    no_progress,
    passes_in,
    run_passes,
)
from graphwright_rewriters.pipeline.parse import skipping
from graphwright_rewriters.rewriting import LitePass
from graphwright_rewriters.support import buffers
from graphwright_rewriters.verify.holdout import Holdout
from graphwright_rewriters.verify.verdicts import not_verified
from graphwright_rewriters.verify.workloads import lite_runs

_EditedFile = tuple[buffers.Content, list[PassReport], Quantizer | None]


@dataclass(frozen=True)
class Output:
    plan: Plan
    files: Files
    context: PassContext
    report: Report
    source: Artifact | None
    """What was converted or lowered. Any other result is in its files alone."""
    quantizer: Quantizer | None = None


def emit(edited: Edited, progress: Progress = no_progress) -> Output:
    plan, result, context, report = edited
    if plan.options.warm_up:
        result = warm_up_requests.with_requests(plan.model, result, plan.options, report.warnings)
    progress("save")
    for content in plan.mapped:
        buffers.drop_pages(content)
    report.diff.CopyFrom(result.diff_from(plan.model, (plan.size, 0)))
    report.verification.CopyFrom(not_verified("The check was turned off."))
    if plan.converter:
        progress("convert")
        files = plan.converter.convert(result, plan.model, plan.options, report)
    else:
        files = result.save(plan.options.form)
    progress("diff")
    report.diff.after.bytes = size_of(files)
    source = result if plan.converter or result.lowered_from else None
    return run_file_passes(Output(plan, files, context, report, source), progress)


def run_file_passes(output: Output, progress: Progress) -> Output:
    """Those that edit a converted file. They run TFLite's own tools, which may crash."""
    steps = [step for step in passes_in(output.plan.steps) if isinstance(step, LitePass)]
    if not steps:
        return output
    progress(name := steps[-1].name)
    check = Check(samples=(output.plan.holdout or Holdout()).calibration)
    try:
        content, rows, quantizer = _edit_apart(name, output.files, steps, check)
    except InvalidInputError as error:
        if not all(step.ignore_errors for step in steps):
            raise
        others = filter_passes(output.plan.steps, lambda step: step not in steps)
        output.report.pipeline = format_pipeline(others)
        output.report.warnings.append(skipping(name, error))
        return output
    output.report.passes.extend(rows)
    output.report.diff.after.bytes = len(content)
    return replace(output, files={FILE_NAME: content}, quantizer=quantizer)


def _edit_apart(name: str, files: Files, steps: Sequence[LitePass], check: Check) -> _EditedFile:
    strict = [replace(step, ignore_errors=False) for step in steps]
    try:
        with Process(Role("gw-converter")) as process:
            return process.call(_edit_file, files, strict, check, seconds=MAX_SECONDS)
    except StoppedError as error:
        message = f"{name} gave no file. TFLite's quantizer {str(error)[:400]}."
        raise InvalidInputError(ErrorReason.CANNOT_CONVERT, message) from None


def _edit_file(files: Files, steps: Sequence[LitePass], check: Check) -> _EditedFile:
    file = LiteFile(files[FILE_NAME], functools.partial(_calibration_data, files, check))
    rows, _ = run_passes(file, steps, no_progress)
    return file.content, rows, file.quantizer


def _calibration_data(files: Files, check: Check, key: str) -> Iterator[dict[str, Array]]:
    """The feeds of each sample that the signature takes."""
    model, problems = formats.load(files), []
    assert isinstance(model, LiteModel)
    if obstacle := model.outline.obstacle:
        raise InvalidInputError(ErrorReason.CANNOT_CONVERT, f"It cannot be run, since {obstacle}.")
    for sample in check.samples:
        try:
            calls = list(lite_runs(model, [key], Check(samples=[sample])))
        except InvalidInputError as error:
            problems.append(error)
        else:
            yield from ({name.key: value for name, value in c.inputs.items()} for c in calls)
    if len(problems) == len(check.samples):
        raise InvalidInputError(
            ErrorReason.INVALID_SAMPLE,
            f"No sample calibrates the signature {key!r}. {problems[0]} Give one that does, or "
            "leave it out with `signatures`.",
        )
