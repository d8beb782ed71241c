"""Verifying a rewrite, and naming the pass at fault."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from graphwright_protos.errors import InvalidInputError, ModelsDifferError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Report, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    Choice,
    ErrorReason,
    RewriteOptions,
    VerifyMode,
    VerifyOptions,
)
from graphwright_rewriters import verify as verification
from graphwright_rewriters.formats import Model, Result
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.context import PassContext
from graphwright_rewriters.pipeline import Step, passes_in
from graphwright_rewriters.request.editing import edit, names_of_runs
from graphwright_rewriters.request.lite.converting import CONVERTER, convert
from graphwright_rewriters.verify.accuracy import without_budget
from graphwright_rewriters.verify.comparisons.converted import LOST_NAN
from graphwright_rewriters.verify.runtimes.deployed import DEPLOYED_RUNTIMES
from graphwright_rewriters.verify.terms import Terms
from graphwright_rewriters.verify.verdicts import DifferentError, verdict_of

_GUARD = "guard_fusions"
_XLA = "compile_with_xla"
_WIDEN = "widen_floats"
_UNWRITTEN = Terms(is_written=False)


def accept(verdict: Verification, passes: Sequence[Step], options: RewriteOptions) -> None:
    """Raise if the verdict leaves the request with no result."""
    if verdict.verdict == Verification.VERDICT_DIFFERENT:
        name = verdict.difference.pass_name
        culprit = name if name == CONVERTER else f"The pass {name}"
        if plugin := next((step.plugin for step in passes_in(passes) if step.name == name), None):
            culprit += f", of the plug-in {plugin.origin},"
        message = (
            f"{culprit} changed what the model computes, so there is no result. {verdict.reason}"
        )
        if name == _XLA:
            message += " XLA's kernels round in another way, so leave that pass out."
        elif _is_deployed(verdict):
            message += " TensorFlow's own optimizers get the new graph wrong as they load it."
            if all(step.name != _GUARD for step in passes_in(passes)):
                message += f" End the pipeline with {_GUARD}."
        raise ModelsDifferError(ErrorReason.MODELS_DIFFER, message, verdict)
    required = options.verify == VerifyMode.VERIFY_MODE_REQUIRE
    if required and verdict.verdict == Verification.VERDICT_NOT_VERIFIED:
        message = f"The result is not verified, and verification is required. {verdict.reason}"
        raise NotVerifiedError(ErrorReason.NOT_VERIFIED, message, verdict)


def verify_lowering(
    before: Model, after: Result, passes: Sequence[Step], options: RewriteOptions, size: int
) -> Verification:
    """Compare a model with the graph that was lowered, and that graph with the program."""
    earlier, source = Verification(), after.lowered_from
    assert source
    if len(passes) > 1:
        earlier = verify_rewrite(before, source, passes[:-1], options, size, _UNWRITTEN)
        if earlier.verdict == Verification.VERDICT_DIFFERENT:
            return earlier
    verdict = verification.verify(source, after, comparison_for([], options), size)
    if verdict.verdict == Verification.VERDICT_DIFFERENT:
        verdict.difference.pass_name = _last_name(passes) or ""
    elif earlier.verdict == Verification.VERDICT_NOT_VERIFIED:
        return earlier
    if earlier.max_error:
        verdict.notes.append(f"Before lowering, the largest error was {earlier.max_error:.3g}.")
    verdict.seconds += earlier.seconds
    return verdict


def verify_conversion(
    before: Model,
    source: Result,
    written: verification.Written,
    passes: Sequence[Step],
    options: RewriteOptions,
    size: int,
    terms: Terms,
) -> Verification:
    """Compare a model with its TFLite file. Unless they agree, the converter's input is run."""
    asked = comparison_for(passes, options)
    verdict = verification.verify(before, written, asked, size, terms)
    if verdict.verdict == Verification.VERDICT_EQUIVALENT:
        return _unless_nan_is_lost(verdict, before, asked, options, size) if passes else verdict
    if verdict.interrupted:
        return verdict
    unwritten = _UNWRITTEN._replace(may_widen=terms.may_widen)
    earlier = verify_rewrite(before, source, passes, options, size, unwritten)
    if earlier.verdict == Verification.VERDICT_DIFFERENT:
        return earlier
    if verdict.verdict == Verification.VERDICT_DIFFERENT:
        verdict.difference.pass_name = CONVERTER
    return verdict


def _unless_nan_is_lost(
    verdict: Verification, before: Model, asked: VerifyOptions, options: RewriteOptions, size: int
) -> Verification:
    """Some of LiteRT's kernels drop a NaN. The converter's own file of the original must do so too.

    That file is made only if the result has dropped one.
    """
    lost = [note for note in verdict.notes if note.startswith(LOST_NAN)]
    if not lost:
        return verdict
    try:
        files = convert(edit(before, [], options, Report()), options, Report())
    except InvalidInputError:  # Then there is no such file.
        return verdict
    plain = verification.verify(before, verification.Written(files, Choice()), asked, size)
    verdict.seconds += plain.seconds
    only_ours = [note for note in lost if note not in plain.notes]
    if plain.verdict != Verification.VERDICT_EQUIVALENT or not only_ours:
        return verdict
    detail = f"{only_ours[0]} It does in the converter's own file of the original"
    return verdict_of(DifferentError(detail=detail, pass_name=CONVERTER), keep_difference=False)


def verify_rewrite(
    before: Model,
    after: Result | verification.Written,
    passes: Sequence[Step],
    options: RewriteOptions,
    size: int,
    terms: Terms,
) -> Verification:
    """Compare a model with its rewrite. If they differ, find the first pass after which they do."""
    asked = comparison_for(passes, options)
    verdict = verification.verify(before, after, asked, size, terms)

    first_nodes: dict[int, str] = {}
    guards = [step for step in passes_in(passes) if step.name == _GUARD][-1:]

    def differs_after(count: int) -> bool:
        partial = edit(before, passes, options, Report(), max_runs=count)
        found = verification.verify(before, partial, asked, size, terms)
        first_nodes[count] = found.difference.first_node
        if guards and _is_deployed(found) and _GUARD not in runs[:count]:
            # What the guards would mend is no fault of the passes before them.
            assert isinstance(partial, GraphModel)
            guarded = edit(partial, guards, options, Report(), max_runs=1)
            found = verification.verify(before, guarded, asked, size, terms)
        is_alike = found.difference.runtime in ("", verdict.difference.runtime)
        return found.verdict == Verification.VERDICT_DIFFERENT and is_alike

    if verdict.verdict == Verification.VERDICT_DIFFERENT and passes:
        runs = names_of_runs(before, passes, options)
        index = bisect.bisect_left(range(1, len(runs)), True, key=differs_after)
        verdict.difference.pass_name = "".join(runs[index : index + 1])
        # Later passes give other values to some names, so the graphs may seem to part sooner.
        verdict.difference.first_node = first_nodes.get(index + 1) or verdict.difference.first_node
    return verdict


def terms_for(passes: Sequence[Step], findings: PassContext) -> Terms:
    asks_for_xla = any(step.name == _XLA for step in passes_in(passes))
    return Terms(
        may_drop_nan=findings.may_drop_nan,
        may_need_xla=asks_for_xla,
        may_widen=any(step.name == _WIDEN for step in passes_in(passes)),
        foreign_ops=findings.foreign_ops,
    )


def comparison_for(passes: Sequence[Step], options: RewriteOptions) -> VerifyOptions:
    """A budget excuses no pass that is not lossy."""
    check = without_budget(options.check)
    asked = VerifyOptions(inputs=options.inputs, outputs=options.outputs, check=check)
    for step in passes_in(passes):
        asked.check.MergeFrom(step.assumptions())
    return asked


def _is_deployed(verdict: Verification) -> bool:
    """Whether the models differ under default settings alone."""
    return any(runtime.name == verdict.difference.runtime for runtime in DEPLOYED_RUNTIMES)


def _last_name(steps: Sequence[Step]) -> str | None:
    """That of the last pass to change the graph's structure."""
    names = (step.name for step in reversed(list(passes_in(steps))))
    return next((name for name in names if name != "add_default_attrs"), None)
