"""One attempt at a request: open, rewrite, save, diff, and verify up to rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from graphwright_protos._messages.reports import new_report
from graphwright_protos.errors import (
    GraphwrightError,
    InvalidInputError,
    ModelsDifferError,
    NotVerifiedError,
)
from graphwright_protos.v1.report_pb2 import Report, Verification
from graphwright_protos.v1.rewriter_pb2 import Choice, RewriteOptions, VerifyMode
from graphwright_rewriters import formats
from graphwright_rewriters import verify as verification
from graphwright_rewriters.formats import Files, Model, size_of
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.context import PassContext
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.pipeline import Step, filter_passes, format_pipeline
from graphwright_rewriters.request import accepting, editing, importing, settling, warming
from graphwright_rewriters.request.lite import converting, sizes
from graphwright_rewriters.support import buffers, memory
from graphwright_rewriters.verify.verdicts import not_verified


class Attempt(NamedTuple):
    files: Files
    report: Report
    steps: list[Step]
    """Those that ran."""
    options: RewriteOptions
    """As they were settled."""
    findings: PassContext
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
    if not settling.converts(options):
        return _attempt(files, named, [], options, progress, is_exact=is_exact)
    files = dict(files)  # A worker empties its own, once they have been read.

    def attempt(pinning: list[Step]) -> Attempt:
        return _attempt(files, named, pinning, options, progress, is_exact=is_exact)

    try:
        return attempt([])
    except (InvalidInputError, ModelsDifferError) as error:
        # The exact file has to have the sizes of the lossy one, which is made without a check.
        if not _blames_converter(error) or (is_exact and isinstance(error, ModelsDifferError)):
            raise
        model = formats.load(files, options.choice)
        request = settling.settle(model, named, options)
        return _with_fixed_sizes(error, attempt, request)


def _blames_converter(error: GraphwrightError) -> bool:
    if isinstance(error, ModelsDifferError) and error.verification:
        return error.verification.difference.pass_name == converting.CONVERTER
    return error.reason == "CANNOT_CONVERT"


def _with_fixed_sizes(
    failure: GraphwrightError,
    attempt: Callable[[list[Step]], Attempt],
    request: settling.Request,
) -> Attempt:
    """The most open file that can be made. If one with all its sizes fixed cannot, none can."""
    model, steps, options, *_ = request
    assert isinstance(model, GraphModel)
    best = None
    fixes = sizes.fixes(model, steps, options)
    for fix in (*fixes[-1:], *fixes[:-1]):
        try:
            made = attempt(fix.steps(options))
        except (InvalidInputError, ModelsDifferError, NotVerifiedError) as error:
            if best:
                continue
            # What stops it at fixed sizes is the real obstacle.
            raise error if error.reason == "CANNOT_CONVERT" else failure from None
        made.report.warnings.append(fix.warning())
        if best:
            return made
        best = made
    if not best:
        raise failure
    return best


def _attempt(
    files: Files,
    named: list[Step],
    pinning: list[Step],
    options: RewriteOptions,
    progress: Callable[[str], None],
    *,
    is_exact: bool,
) -> Attempt:
    verifying = options.verify != VerifyMode.VERIFY_MODE_OFF
    progress("load")
    before, size = formats.load(files, options.choice), size_of(files)
    mapped = [content for content in files.values() if buffers.spans(content)]
    # Each `del` frees what passes have made of the weights, for the next step to use.
    del files
    before, passes, options, source, warnings = settling.settle(before, named, options)
    passes = filter_passes(
        sizes.with_pinning(passes, pinning), lambda step: not (is_exact and step.is_lossy)
    )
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
    names = converting.own_names(before) if settling.converts(options) else ()
    del before
    if settling.converts(options):
        progress("convert")
        result = converting.convert(after, options, report, names)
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
