"""The one path that every request takes, whether it came by RPC, command line or Python call."""

from __future__ import annotations

import bisect
import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence

from graphwright_protos._reports import new_report
from graphwright_protos.errors import InvalidInputError, ModelsDifferError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    Choice,
    ErrorReason,
    Form,
    RewriteOptions,
    VerifyMode,
    VerifyOptions,
)
from graphwright_rewriters import formats, programs, request
from graphwright_rewriters import verify as verification
from graphwright_rewriters.execution.libraries import load_op_libraries
from graphwright_rewriters.formats import Files, Model
from graphwright_rewriters.formats.mlir import LoweredModel
from graphwright_rewriters.graph.ops import find_custom_ops_with
from graphwright_rewriters.pipeline import (
    Step,
    format_pipeline,
    list_passes,
    parse_pipeline,
    passes_in,
)
from graphwright_rewriters.support import sandbox
from graphwright_rewriters.verify.runtimes.deployed import DEPLOYED_RUNTIMES
from graphwright_rewriters.verify.verdicts import not_verified

__all__ = [
    "diff",
    "find_custom_ops_with",
    "inspect",
    "list_passes",
    "load_op_libraries",
    "rewrite",
    "verify",
]

_GUARD = "guard_fusions"


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """An index is millions of live objects, and scanning them would be most of the cost."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def rewrite(
    files: Files, options: RewriteOptions, progress: Callable[[str], None] = lambda stage: None
) -> tuple[Files, Report]:
    """Load a model, run the pipeline, save, diff and verify. `progress` is told each stage."""
    given = _check_request(options)
    verifying = options.verify != VerifyMode.VERIFY_MODE_OFF
    # Each `del` frees as much as the model weighs, so that the next step can use that memory.
    with _collector_paused():
        progress("load")
        before, size = formats.load(files, options.choice), _size(files)
        del files
        if not options.HasField("pipeline"):
            given = parse_pipeline(programs.default_pipeline(before))
        before, passes, options, source, warnings = request.settle(before, given, options)
        report = new_report(pipeline=format_pipeline(passes), warnings=warnings)
        if verifying:
            sandbox.warm_up()
        with programs.blaming_malformed_nodes(before):
            after = programs.edit(before, passes, options, report, progress)
        report.interface.output_source = source
        progress("save")
        changes = programs.compare(before, after, (size, 0))
        if not verifying:
            del before
        result = after.save(options.form)
        progress("diff")
        changes.after.bytes = _size(result)
        report.diff.CopyFrom(changes)
        verdict = not_verified("The check was turned off.")
        if verifying:
            progress("verify")
            # Check what the caller will get: the files, not the model they were made from.
            written = verification.Written(result, Choice(tags=options.choice.tags))
            checked = after if isinstance(after, LoweredModel) else written
            del after
            verdict = _accepted(before, checked, passes, options, max(size, _size(result)))
        report.verification.CopyFrom(verdict)
        return result, report


@_collector_paused()
def verify(before: Files, after: Files, options: VerifyOptions) -> Verification:
    verification.check_options(options.check)
    models = formats.load(before, options.choice), formats.load(after, options.choice)
    programs.check_same_kind(*models)
    sandbox.warm_up()
    first, second, options = request.settle_comparison(*models, options)
    programs.check(first, options.inputs, options.outputs)
    programs.check(second, (), options.outputs)
    return verification.verify(first, second, options, max(_size(before), _size(after)))


@_collector_paused()
def inspect(files: Files, choice: Choice | None = None) -> Inspection:
    return programs.describe(formats.load(files, choice), _size(files))


@_collector_paused()
def diff(before: Files, after: Files, choice: Choice | None = None) -> Diff:
    models = formats.load(before, choice), formats.load(after, choice)
    programs.check_same_kind(*models)
    for model in models:
        programs.check(model)
    return programs.compare(*models, (_size(before), _size(after)))


def _check_request(options: RewriteOptions) -> list[Step]:
    """The passes that a request names, if nothing is wrong with it."""
    if options.form not in Form.values() or options.verify not in VerifyMode.values():
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION, "The request's `form` or `verify` is not a known value."
        )
    passes = parse_pipeline(options.pipeline)
    _check_form(options.form, lowers=any(step.ends_pipeline for step in passes_in(passes)))
    verification.check_options(options.check)
    return passes


def _check_form(form: Form.ValueType, *, lowers: bool) -> None:
    if lowers and form in (Form.FORM_BINARY, Form.FORM_BINARY_GZIP):
        problem = "A lowered program is MLIR text. Give the output a name that ends in .mlir."
    elif not lowers and form == Form.FORM_MLIR:
        problem = "MLIR output needs a pipeline that ends with lower_to_corert."
    else:
        return
    raise InvalidInputError(ErrorReason.INVALID_OPTION, problem)


def _accepted(
    before: Model,
    after: verification.Written | LoweredModel,
    passes: Sequence[Step],
    options: RewriteOptions,
    size: int,
) -> Verification:
    """The verdict on a rewrite, unless it is one that leaves the request with no result."""
    if isinstance(after, LoweredModel):
        verdict = _verify_lowering(before, after, passes, options, size)
    else:
        verdict = _verify_rewrite(before, after, passes, options, size)
    if verdict.verdict == Verification.VERDICT_DIFFERENT:
        message = (
            f"The pass {verdict.difference.pass_name} changed what the model computes, so there is "
            f"no result. {verdict.reason}"
        )
        if any(runtime.name == verdict.difference.runtime for runtime in DEPLOYED_RUNTIMES):
            message += " TensorFlow's own optimizers get the new graph wrong as they load it."
            if _last_name(passes) not in (None, _GUARD):
                message += f" End the pipeline with {_GUARD}."
        raise ModelsDifferError(ErrorReason.MODELS_DIFFER, message, verdict)
    required = options.verify == VerifyMode.VERIFY_MODE_REQUIRE
    if required and verdict.verdict == Verification.VERDICT_NOT_VERIFIED:
        message = f"The result is not verified, and verification is required. {verdict.reason}"
        raise NotVerifiedError(ErrorReason.NOT_VERIFIED, message, verdict)
    return verdict


def _verify_lowering(
    before: Model, after: LoweredModel, passes: Sequence[Step], options: RewriteOptions, size: int
) -> Verification:
    """Compare a model with the graph that was lowered, and that graph with the program."""
    earlier = Verification()
    if len(passes) > 1:
        earlier = _verify_rewrite(
            before, after.source, passes[:-1], options, size, is_written=False
        )
        if earlier.verdict != Verification.VERDICT_EQUIVALENT:
            return earlier
    asked = VerifyOptions(inputs=options.inputs, outputs=options.outputs, check=options.check)
    verdict = verification.verify(after.source, after, asked, size)
    if verdict.verdict == Verification.VERDICT_DIFFERENT:
        verdict.difference.pass_name = _last_name(passes) or ""
    if earlier.max_error:
        verdict.notes.append(f"Before lowering, the largest error was {earlier.max_error:.3g}.")
    verdict.seconds += earlier.seconds
    return verdict


def _verify_rewrite(
    before: Model,
    after: Model | verification.Written,
    passes: Sequence[Step],
    options: RewriteOptions,
    size: int,
    *,
    is_written: bool = True,
) -> Verification:
    """Compare a model with its rewrite. If they differ, find the first pass after which they do."""
    asked = VerifyOptions(inputs=options.inputs, outputs=options.outputs, check=options.check)
    for step in passes_in(passes):
        asked.check.MergeFrom(step.assumptions())
    verdict = verification.verify(before, after, asked, size, is_written=is_written)

    def differs_after(count: int) -> bool:
        partial = programs.edit(before, passes, options, Report(), max_runs=count)
        found = verification.verify(before, partial, asked, size, is_written=is_written)
        # Until its guards are in, a graph may differ in a runtime where the result does not.
        is_alike = found.difference.runtime in ("", verdict.difference.runtime)
        return found.verdict == Verification.VERDICT_DIFFERENT and is_alike

    if verdict.verdict == Verification.VERDICT_DIFFERENT and passes:
        runs: list[str] = []
        programs.edit(before, passes, options, Report(), runs.append)
        index = bisect.bisect_left(range(1, len(runs)), True, key=differs_after)
        verdict.difference.pass_name = "".join(runs[index : index + 1])
    return verdict


def _last_name(steps: Sequence[Step]) -> str | None:
    return next((step.name for step in reversed(list(passes_in(steps)))), None)


def _size(files: Files) -> int:
    return sum(map(len, files.values()))
