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
from graphwright_rewriters.driver.edit import Edited, skipping_failures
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
    format_pipeline,
    no_progress,
    passes_in,
    run_passes,
)
from graphwright_rewriters.pipeline.run import SkippableError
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
    return skipping_failures(output.plan, functools.partial(_run_file_passes, output, progress))


def _run_file_passes(output: Output, progress: Progress, plan: Plan) -> Output:
    report, given, output = output.report, output.plan, replace(output, plan=plan)
    if steps := [step for step in passes_in(plan.steps) if isinstance(step, LitePass)]:
        progress(steps[-1].name)
        try:
            content, rows, quantizer = _edit_apart(output, steps)
        except InvalidInputError as error:
            if skippable := [step for step in steps if step.ignore_errors]:
                raise SkippableError(skippable[-1], error) from error
            raise
        report.passes.extend(rows)
        report.diff.after.bytes = len(content)
        output = replace(output, files={FILE_NAME: content}, quantizer=quantizer)
    report.pipeline = format_pipeline(plan.steps)
    report.warnings.extend(plan.warnings[len(given.warnings) :])
    return output


def _edit_apart(output: Output, steps: Sequence[LitePass]) -> _EditedFile:
    """Only Graphwright's own errors cross from the process, so its passes skip nothing."""
    strict = [replace(step, ignore_errors=False) for step in steps]
    check = Check(samples=(output.plan.holdout or Holdout()).calibration)
    try:
        with Process(Role("gw-converter")) as process:
            arguments = output.files, strict, check, output.quantizer
            return process.call(_edit_file, *arguments, seconds=MAX_SECONDS)
    except StoppedError as error:
        message = f"{steps[-1].name} gave no file. TFLite's quantizer {str(error)[:400]}."
        raise InvalidInputError(ErrorReason.CANNOT_CONVERT, message) from None


def _edit_file(
    files: Files, steps: Sequence[LitePass], check: Check, earlier: Quantizer | None
) -> _EditedFile:
    file = LiteFile(files[FILE_NAME], functools.partial(_calibration_data, files, check), earlier)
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
