"""A request with lossy passes.

A measured error would hide a fault of any other pass. So the pipeline is first verified without the
lossy ones, and only then is their error measured.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence

from graphwright_protos.errors import ModelsDifferError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Report, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    CheckOptions,
    Choice,
    ErrorReason,
    RewriteOptions,
    VerifyMode,
)
from graphwright_rewriters import verify as verification
from graphwright_rewriters.formats import Files
from graphwright_rewriters.passes.lossy._base import LossyPass
from graphwright_rewriters.passes.lossy.quantize_activations import QuantizeActivations
from graphwright_rewriters.pipeline import Step, format_pipeline, map_passes, passes_in
from graphwright_rewriters.request import accepting, settling
from graphwright_rewriters.request.carrying import Attempt, carry_out
from graphwright_rewriters.request.lite import quantizing
from graphwright_rewriters.rewriting import Pass
from graphwright_rewriters.verify.accuracy import Allowance
from graphwright_rewriters.verify.runtimes.variants import GraphVariants, LiteVariants, Variants

_DIFFERENT = Verification.VERDICT_DIFFERENT


def approximate(
    files: Files, named: list[Step], options: RewriteOptions, progress: Callable[[str], None]
) -> tuple[Files, Report]:
    job = _Job(dict(files), named, options, progress)
    lossy = job.make([])
    if options.verify == VerifyMode.VERIFY_MODE_OFF:
        return lossy.files, lossy.report
    exact = carry_out(job.files, named, _unexplained(options), progress, is_exact=True)
    verdict = exact.report.verification
    if verdict.verdict == Verification.VERDICT_EQUIVALENT and _culprits(lossy):
        lossy, verdict = job.fit(lossy, exact)
    elif not verdict.interrupted and _culprits(lossy):
        measured = job.measure(lossy, exact)  # What can be run may still be past the budget.
        verdict = measured if measured.verdict == _DIFFERENT else verdict
    _accept(verdict, lossy, options)
    lossy.report.verification.CopyFrom(verdict)
    return lossy.files, lossy.report


class _Job:
    def __init__(
        self,
        files: Files,
        named: list[Step],
        options: RewriteOptions,
        progress: Callable[[str], None],
    ) -> None:
        self.files, self._named, self._progress = files, named, progress
        self._options = copy.deepcopy(options)
        self._options.verify = VerifyMode.VERIFY_MODE_OFF
        self._converted: tuple[Attempt, quantizing.Quantizer] | None = None

    def make(self, kept: Sequence[str]) -> Attempt:
        """The lossy result, with these weights in float besides those that the pipeline keeps."""

        def keeping(step: Pass) -> Pass:
            if not isinstance(step, LossyPass):
                return step
            return dataclasses.replace(step, keep=(*step.keep, *kept))

        if not self._converted:
            named = map_passes(self._named, keeping)
            made = carry_out(self.files, named, self._options, self._progress)
            step = quantizing.step_among(made.steps)
            if not settling.converts(made.options) or not step:
                return made
            self._progress(step.name)
            self._converted = made, quantizing.prepare(made.files, step, made.options.check)
        (made, quantizer), report = self._converted, Report()
        report.CopyFrom(made.report)
        report.pipeline = format_pipeline(map_passes(made.steps, keeping))
        for row in [row for row in report.passes if row.name == quantizer.step.name]:
            report.passes.remove(row)  # Its work is done after the converter's.
        files = quantizing.quantize(quantizer, {*quantizer.step.keep, *kept}, report)
        return made._replace(files=files, report=report)

    def fit(self, lossy: Attempt, exact: Attempt) -> tuple[Attempt, Verification]:
        """Measure the result. Past the budget, try again with some weights in float."""
        verdict, variants = self.measure(lossy, exact), self._variants(lossy)
        is_past = verdict.verdict == _DIFFERENT and Allowance.of(exact.options.check)
        if is_past and not variants.sizes:
            verdict.notes.append("With this pass and output, no weights can be kept in float.")
        elif is_past:
            self._progress("find sensitive weights")
            search = self.measure(exact, exact, variants)
            kept = search.accuracy.kept_weights
            if search.verdict != Verification.VERDICT_APPROXIMATE:
                verdict.notes.append(f"No weights were found to keep in float. {search.reason}")
            elif len(kept) == len(variants.sizes):
                verdict.notes.append("No weight can be rounded within the budget.")
            elif kept:
                lossy = self.make(kept)
                spent, verdict = verdict.seconds, self.measure(lossy, exact)
                verdict.seconds += spent
                verdict.accuracy.kept_weights.extend(kept)
                verdict.notes.extend(note for note in search.notes if note not in verdict.notes)
            else:
                verdict.notes.append("To have weights kept in float, put the lossy pass last.")
            verdict.seconds += search.seconds
        verdict.seconds += exact.report.verification.seconds
        if self._converted and isinstance(self._converted[1].step, QuantizeActivations):
            verdict.notes.append("It was calibrated on the same samples, so others may fare worse.")
        return lossy, verdict

    def measure(
        self, made: Attempt, exact: Attempt, variants: Variants | None = None
    ) -> Verification:
        self._progress("verify")
        assert exact.original
        asked = accepting.comparison_for(made.steps, made.options)
        allowance = Allowance.of(made.options.check) or Allowance(math.inf, None)
        asked.check.MergeFrom(CheckOptions(**allowance._asdict()))
        written = verification.Written(made.files, Choice(tags=made.options.choice.tags))
        size = max(exact.report.diff.before.bytes, exact.report.diff.after.bytes)
        terms = accepting.terms_for(made.steps, made.context)
        return verification.verify(exact.original, written, asked, size, terms, variants=variants)

    def _variants(self, lossy: Attempt) -> Variants:
        if not self._converted:
            return GraphVariants(
                {} if settling.converts(lossy.options) else lossy.context.roundings
            )
        quantizer = self._converted[1]
        kept = quantizer.step.keep
        sizes = {label: size for label, size in quantizer.sizes.items() if label not in kept}
        return LiteVariants(sizes, quantizer.quantized, kept)


def _unexplained(options: RewriteOptions) -> RewriteOptions:
    plain = copy.deepcopy(options)
    del plain.explain[:]
    return plain


def _culprits(made: Attempt) -> list[str]:
    """The lossy passes that changed something."""
    lossy = {step.name for step in passes_in(made.steps) if step.is_lossy}
    return [row.name for row in made.report.passes if row.changes and row.name in lossy]


def _accept(verdict: Verification, lossy: Attempt, options: RewriteOptions) -> None:
    """Raise if the verdict leaves the request with no result."""
    if verdict.verdict == _DIFFERENT:
        name = verdict.difference.pass_name = _culprits(lossy)[0]
        message = f"The pass {name} loses too much, so there is no result. {verdict.reason}"
        raise ModelsDifferError(ErrorReason.MODELS_DIFFER, message, verdict)
    if verdict.verdict == Verification.VERDICT_NOT_VERIFIED and Allowance.of(options.check):
        message = f"The result cannot be shown to fit the budget. {verdict.reason}"
        raise NotVerifiedError(ErrorReason.NOT_VERIFIED, message, verdict)
    accepting.accept(verdict, lossy.steps, options)
