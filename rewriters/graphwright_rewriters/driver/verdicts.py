"""The last stage: verify what was written, and if it differs, bisect for the pass at fault."""

from __future__ import annotations

import bisect
from dataclasses import replace
from typing import NamedTuple

from graphwright_protos.errors import InvalidInputError, ModelsDifferError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters import verify as verifier
from graphwright_rewriters.driver.edit import edit, names_of_runs
from graphwright_rewriters.driver.emit import Output, emit
from graphwright_rewriters.driver.plan import Plan
from graphwright_rewriters.formats import Artifact, Files, Model, size_of
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.pipeline import passes_in
from graphwright_rewriters.runtimes.session import DefaultSession
from graphwright_rewriters.support import memory
from graphwright_rewriters.targets import Feature
from graphwright_rewriters.verify.comparisons.variants import Variants
from graphwright_rewriters.verify.terms import Terms
from graphwright_rewriters.verify.verdicts import DifferentError, on_target, verdict_of

_EQUIVALENT, _DIFFERENT = Verification.VERDICT_EQUIVALENT, Verification.VERDICT_DIFFERENT
_NOT_VERIFIED = Verification.VERDICT_NOT_VERIFIED
_GUARD = "guard_fusions"


class Verifier(NamedTuple):
    """Holds any model against the original of an output, on the inputs that its passes left."""

    plan: Plan
    options: Options
    size: int
    terms: Terms

    @classmethod
    def of(cls, output: Output) -> Verifier:
        """A budget excuses no pass that is not lossy, so it has none."""
        plan, context = output.plan, output.context
        check = plan.options.check.without_budget().narrowed_by(context.assumed)
        for step in passes_in(plan.steps):
            check = check.narrowed_by(step.assumptions())
        terms = Terms(
            may_drop_nan=context.may_drop_nan,
            may_widen=any(step.name == "widen_floats" for step in passes_in(plan.steps)),
            foreign_ops=context.foreign_ops,
        )
        size = max(plan.size, size_of(output.files))
        return cls(plan, replace(plan.options, check=check), size, terms)

    def __call__(self, second: Artifact | Files, variants: Variants | None = None) -> Verification:
        return verifier.verify(
            self.plan.model, second, self.options, self.size, self.terms, variants=variants
        )

    def for_unwritten(self) -> Verifier:
        """For the graph that a converter or a lowering was given."""
        return self._replace(terms=Terms(is_written=False, may_widen=self.terms.may_widen))


def verify_output(output: Output) -> Verification:
    """What the caller will get is checked: the files, and not the model they were made from."""
    verify = Verifier.of(output)
    if output.source is None:
        memory.give_back()
        verdict = _with_culprit(verify(output.files), verify)
    elif lowered_from := output.source.lowered_from:
        verdict = _verify_lowering(lowered_from, output.source, verify, output.context.assumed)
    else:
        verdict = _verify_conversion(output.source, output.files, verify)
    ops = (op.name for op in output.report.diff.after.ops)
    foreign = next((op for op in ops if op in output.context.foreign_ops), None)
    if foreign and verdict.verdict != _DIFFERENT:
        verdict.verdict = _NOT_VERIFIED
        verdict.reason = f"The result has the op {foreign!r}, which TensorFlow lacks."
    # The lossy passes are yet to be measured, which takes a verdict of equivalent.
    return verdict if output.plan.skips_lossy else on_target(verdict, output.plan.options.target)


def accept(verdict: Verification, plan: Plan) -> None:
    """Raise if the verdict leaves the request with no result."""
    if verdict.verdict == _DIFFERENT:
        name, steps = verdict.difference.pass_name, {s.name: s for s in passes_in(plan.steps)}
        culprit = name if plan.converter and name == plan.converter.name else f"The pass {name}"
        if name in steps and (plugin := steps[name].plugin):
            culprit += f", of the plug-in {plugin.origin},"
        message = (
            f"{culprit} changed what the model computes, so there is no result. {verdict.reason}"
        )
        if name in steps and Feature.XLA in steps[name].requires:
            message += " XLA's kernels round in another way, so leave that pass out."
        elif _is_deployed(verdict):
            message += " TensorFlow's own optimizers get the new graph wrong as they load it."
            message += f" End the pipeline with {_GUARD}." * (_GUARD not in steps)
        raise ModelsDifferError(ErrorReason.MODELS_DIFFER, message, verdict)
    if plan.options.verify == "require" and verdict.verdict == _NOT_VERIFIED:
        message = f"The result is not verified, and verification is required. {verdict.reason}"
        raise NotVerifiedError(ErrorReason.NOT_VERIFIED, message, verdict)


def _verify_lowering(
    graph: Model, program: Artifact, verify: Verifier, assumed: Check
) -> Verification:
    """Compare a model with the graph that was lowered, and that graph with the program."""
    earlier, plan = Verification(), verify.plan
    *others, lowering = plan.steps
    if others:
        until = verify.for_unwritten()._replace(plan=replace(plan, pipeline=others))
        if (earlier := _with_culprit(until(graph), until)).verdict == _DIFFERENT:
            return earlier
    options = replace(plan.options, check=plan.options.check.without_budget().narrowed_by(assumed))
    verdict = verifier.verify(graph, program, options, verify.size)
    if verdict.verdict == _DIFFERENT:
        verdict.difference.pass_name = next(passes_in([lowering])).name
    elif earlier.verdict == _NOT_VERIFIED:
        return earlier
    if earlier.max_error:
        verdict.notes.append(f"Before lowering, the largest error was {earlier.max_error:.3g}.")
    verdict.seconds += earlier.seconds
    return verdict


def _verify_conversion(source: Artifact, files: Files, verify: Verifier) -> Verification:
    """Compare a model with its converted file. Unless they agree, the converter's input is run."""
    verdict, converter = verify(files), verify.plan.converter
    assert converter
    if verdict.verdict == _EQUIVALENT:
        if not (lost := _nan_lost_by_passes(verdict, verify)):
            return verdict
        detail = f"{lost} It does in the converter's own file of the original"
        error = DifferentError(detail=detail, pass_name=converter.name)
        return verdict_of(error)
    if verdict.interrupted:
        return verdict
    unwritten = verify.for_unwritten()
    if (earlier := _with_culprit(unwritten(source), unwritten)).verdict == _DIFFERENT:
        return earlier
    if verdict.verdict == _DIFFERENT:
        verdict.difference.pass_name = converter.name
    return verdict


def _nan_lost_by_passes(verdict: Verification, verify: Verifier) -> str | None:
    """Some of LiteRT's kernels drop a NaN. The converter's own file of the original must do so too.

    That file is made only if the result has dropped one.
    """
    lost = _lost_nans(verdict)
    if not (lost and verify.plan.steps):
        return None
    try:
        files = emit(edit(replace(verify.plan, pipeline=[]))).files
    except InvalidInputError:  # Then there is no such file.
        return None
    plain = verify._replace(terms=Terms())(files)
    verdict.seconds += plain.seconds
    only_ours = (note for note in lost if note not in _lost_nans(plain))
    return next(only_ours, None) if plain.verdict == _EQUIVALENT else None


def _lost_nans(verdict: Verification) -> list[str]:
    return [lost for runtime in verdict.runtimes for lost in runtime.lost_nans]


def _with_culprit(verdict: Verification, verify: Verifier) -> Verification:
    """If the models differ, name the first pass after which they do."""
    plan = verify.plan
    if verdict.verdict != _DIFFERENT or not plan.steps:
        return verdict
    runs, first_nodes = names_of_runs(plan), dict[int, str]()
    guards = [step for step in passes_in(plan.steps) if step.name == _GUARD][-1:]

    def differs_after(count: int) -> bool:
        found = verify(partial := edit(plan, max_runs=count).result)
        first_nodes[count] = found.difference.first_node
        if guards and _is_deployed(found) and _GUARD not in runs[:count]:
            # What the guards would mend is no fault of the passes before them.
            assert isinstance(partial, Model)
            found = verify(edit(replace(plan, model=partial, pipeline=guards), max_runs=1).result)
        is_alike = found.difference.runtime in ("", verdict.difference.runtime)
        return found.verdict == _DIFFERENT and is_alike

    index = bisect.bisect_left(range(1, len(runs)), True, key=differs_after)
    verdict.difference.pass_name = "".join(runs[index : index + 1])
    # Later passes give other values to some names, so the graphs may seem to part sooner.
    verdict.difference.first_node = first_nodes.get(index + 1) or verdict.difference.first_node
    return verdict


def _is_deployed(verdict: Verification) -> bool:
    """Whether the models differ under default settings alone."""
    return verdict.difference.runtime in map(DefaultSession().row, (False, True))
