"""One attempt at a request: open, rewrite, save, diff, and verify up to rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from graphwright_protos._messages.reports import new_report
from graphwright_protos.v1.report_pb2 import Report, Verification
from graphwright_protos.v1.rewriter_pb2 import Choice, RewriteOptions, VerifyMode
from graphwright_rewriters import models
from graphwright_rewriters import verify as verification
from graphwright_rewriters.graph.findings import Findings
from graphwright_rewriters.models import Files, Model, size_of
from graphwright_rewriters.pipeline import Step, filter_passes, format_pipeline
from graphwright_rewriters.request import accepting, editing, importing, settling, warming
from graphwright_rewriters.request.lite import converting
from graphwright_rewriters.support import buffers, memory, sandbox
from graphwright_rewriters.verify.verdicts import not_verified


class Attempt(NamedTuple):
    files: Files
    report: Report
    steps: list[Step]
    """Those that ran."""
    options: RewriteOptions
    """As they were settled."""
    findings: Findings
    original: Model | None
    """It is kept only if the result was verified."""


def carry_out(
    files: Files,
    named: list[Step],
    options: RewriteOptions,
    progress: Callable[[str], None],
    *,
    is_exact: bool = False,
) -> Attempt:
    """With `is_exact`, the lossy passes are left out."""
    verifying = options.verify != VerifyMode.VERIFY_MODE_OFF
    progress("load")
    before, size = models.load(files, options.choice), size_of(files)
    mapped = [content for content in files.values() if buffers.spans(content)]
    # Each `del` frees what passes have made of the weights, for the next step to use.
    del files
    before, passes, options, source, warnings = settling.settle(before, named, options)
    passes = filter_passes(passes, lambda step: not (is_exact and step.is_lossy))
    report = new_report(warnings=warnings)
    if verifying:
        sandbox.warm_up()
    after, passes, findings = editing.edit_as_asked(before, passes, options, report, progress)
    report.pipeline = format_pipeline(passes)
    if not findings.foreign_ops:
        importing.check_import(before, after, passes, options, report)
    options.check.MergeFrom(findings.assumed)
    if options.warm_up:
        after = warming.with_requests(before, after, options, report.warnings)
    report.interface.output_source = source
    progress("save")
    for content in mapped:
        buffers.drop_pages(content)
    report.diff.CopyFrom(after.diff_from(before, (size, 0)))
    original = before if verifying else None
    del before
    if settling.converts(options):
        progress("convert")
        result = converting.convert(after, report)
    else:
        result = after.save(options.form)
    progress("diff")
    report.diff.after.bytes = size_of(result)
    verdict = not_verified("The check was turned off.")
    if original:
        progress("verify")
        size = max(size, size_of(result))
        # Check what the caller will get: the files, not the model they were made from.
        written = verification.Written(result, Choice(tags=options.choice.tags))
        terms = accepting.terms_for(passes, findings)
        if after.lowered_from:
            verdict = accepting.verify_lowering(original, after, passes, options, size)
        elif settling.converts(options):
            verdict = accepting.verify_conversion(
                original, after, written, passes, options, size, terms
            )
        else:
            del after
            memory.give_back()
            verdict = accepting.verify_rewrite(original, written, passes, options, size, terms)
        foreign = [op.name for op in report.diff.after.ops if op.name in findings.foreign_ops]
        if foreign and verdict.verdict != Verification.VERDICT_DIFFERENT:
            verdict.verdict = Verification.VERDICT_NOT_VERIFIED
            verdict.reason = f"The result has the op {foreign[0]!r}, which TensorFlow lacks."
        accepting.accept(verdict, passes, options)
    report.verification.CopyFrom(verdict)
    return Attempt(result, report, passes, options, findings, original)
