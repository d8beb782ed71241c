"""Lossy passes: measure their error, and keep weights in float until it fits the budget."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Sequence
from dataclasses import replace

from graphwright_protos.errors import ModelsDifferError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.driver.build import build
from graphwright_rewriters.driver.emit import Output, run_file_passes
from graphwright_rewriters.driver.precision.search import plans_with_mixes
from graphwright_rewriters.driver.verdicts import Verifier, accept
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.passes.lossy._base import LossyPass
from graphwright_rewriters.pipeline import Progress, map_passes, passes_in
from graphwright_rewriters.rewriting import LitePass, Pass
from graphwright_rewriters.verify.accuracy import Allowance
from graphwright_rewriters.verify.comparisons.variants import GraphVariants, LiteVariants, Variants
from graphwright_rewriters.verify.holdout import Holdout, split_samples
from graphwright_rewriters.verify.verdicts import on_target

_DIFFERENT = Verification.VERDICT_DIFFERENT


def approximate(exact: Output, progress: Progress) -> Output:
    """The output with its lossy passes, given the one without them, which has been verified."""
    exact = with_holdout(exact)
    for plan in plans_with_mixes(exact.plan, Verifier.of(exact).options, progress):
        lossy, verdict = _attempt(replace(exact, plan=plan), progress)
        if verdict.verdict != _DIFFERENT:
            break
    if on_target(verdict, exact.plan.options.target).verdict == _DIFFERENT:
        name = verdict.difference.pass_name = _culprits(lossy)[0]
        message = f"The pass {name} loses too much, so there is no result. {verdict.reason}"
        raise ModelsDifferError(ErrorReason.MODELS_DIFFER, message, verdict)
    if verdict.verdict == Verification.VERDICT_NOT_VERIFIED and exact.plan.options.check.has_budget:
        message = f"The result cannot be shown to fit the budget. {verdict.reason}"
        raise NotVerifiedError(ErrorReason.NOT_VERIFIED, message, verdict)
    accept(verdict, lossy.plan)
    lossy.report.verification.CopyFrom(verdict)
    return lossy


def with_holdout(exact: Output) -> Output:
    """With its samples split, if a pass calibrates. Several lossy results can share the split."""
    plan = exact.plan
    if plan.holdout or not any(step.is_calibrated for step in passes_in(plan.pipeline)):
        return exact
    assert isinstance(plan.model, GraphModel)
    holdout = split_samples(plan.model, Verifier.of(exact).options, plan.size)
    return replace(exact, plan=replace(plan, holdout=holdout))


def _attempt(exact: Output, progress: Progress) -> tuple[Output, Verification]:
    lossy, verdict = _build(exact, [], progress), exact.report.verification
    if verdict.verdict == Verification.VERDICT_EQUIVALENT and _culprits(lossy):
        return _fit(lossy, exact, progress)
    if not verdict.interrupted and _culprits(lossy):
        measured = _measure(lossy, progress)  # What can be run may still be past the budget.
        verdict = measured if measured.verdict == _DIFFERENT else verdict
    return lossy, verdict


def _build(exact: Output, kept: Sequence[str], progress: Progress) -> Output:
    """The lossy output, with these weights in float besides those that the pipeline keeps."""

    def keeping(step: Pass) -> Pass:
        return replace(step, keep=(*step.keep, *kept)) if isinstance(step, LossyPass) else step

    plan = replace(exact.plan, pipeline=map_passes(exact.plan.pipeline, keeping), skips_lossy=False)
    if all(isinstance(step, LitePass) for step in passes_in(plan.steps) if step.is_lossy):
        report = copy.deepcopy(exact.report)  # The exact file is what these passes start from.
        return run_file_passes(replace(exact, plan=plan, report=report), progress)
    return build(plan, progress)


def _fit(lossy: Output, exact: Output, progress: Progress) -> tuple[Output, Verification]:
    """Measure the output. Past the budget, try again with some weights in float."""
    verdict, variants = _measure(lossy, progress), _variants(lossy)
    is_past = verdict.verdict == _DIFFERENT and exact.plan.options.check.has_budget
    if is_past and not variants.sizes:
        verdict.notes.append("With this pass and output, no weights can be kept in float.")
    elif is_past:
        progress("find sensitive weights")
        search = _measure(exact, progress, variants)
        kept = search.accuracy.kept_weights
        regions = lossy.quantizer.regions if lossy.quantizer else ()
        if search.verdict != Verification.VERDICT_APPROXIMATE:
            verdict.notes.append(f"No weights were found to keep in float. {search.reason}")
        elif set(variants.sizes) - set(regions) <= set(kept):
            verdict.notes.append("No weight can be rounded within the budget.")
        elif kept:
            lossy = _build(replace(exact, quantizer=lossy.quantizer), kept, progress)
            spent, verdict = verdict.seconds, _measure(lossy, progress)
            verdict.seconds += spent
            verdict.accuracy.kept_weights.extend(kept)
            verdict.notes.extend(note for note in search.notes if note not in verdict.notes)
        else:
            verdict.notes.append("To have weights kept in float, put the lossy pass last.")
        verdict.seconds += search.seconds
    verdict.seconds += exact.report.verification.seconds
    if (holdout := exact.plan.holdout) and holdout.calibration and not holdout.held_back:
        verdict.notes.append(
            "No row could be held back from calibration, so other inputs may fare worse. Give "
            "more samples."
        )
    return lossy, verdict


def _measure(output: Output, progress: Progress, variants: Variants | None = None) -> Verification:
    progress("verify")
    verify, plan = Verifier.of(output), output.plan
    # Any budget turns the comparison into a measurement, so none is spelled as a boundless one.
    budget = Allowance.or_boundless(plan.options.check)._asdict()
    options = verify.options.with_check(**budget, held_back=(plan.holdout or Holdout()).held_back)
    return verify._replace(options=options)(output.files, variants)


def _variants(lossy: Output) -> Variants:
    if not (quantizer := lossy.quantizer):
        return GraphVariants({} if lossy.plan.converter else lossy.context.roundings)
    # A region saves no room, but in float it costs about as much time as a small layer does.
    worth = dict.fromkeys(quantizer.regions, statistics.median_low(quantizer.sizes.values() or [1]))
    sizes = {key: n for key, n in (quantizer.sizes | worth).items() if key not in quantizer.kept}
    return LiteVariants(sizes, quantizer.quantized, quantizer.kept)


def _culprits(output: Output) -> list[str]:
    lossy = {step.name for step in passes_in(output.plan.steps) if step.is_lossy}
    return [row.name for row in output.report.passes if row.changes and row.name in lossy]
