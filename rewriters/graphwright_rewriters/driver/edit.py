"""The second stage: run the passes over a copy of the model."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from graphwright_protos._messages.reports import new_report
from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.flags import live_flags
from graphwright_rewriters.analysis.host_needs import Need, kernel_needs
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.driver.plan import Plan
from graphwright_rewriters.formats import Artifact, IRKind, Model
from graphwright_rewriters.formats.mlir import LoweredModel
from graphwright_rewriters.formats.model import Purpose
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.context import PassContext
from graphwright_rewriters.passes.inference.pin_inputs import PinInputs
from graphwright_rewriters.pipeline import (
    Progress,
    filter_passes,
    format_pipeline,
    no_progress,
    passes_in,
    run_passes,
)
from graphwright_rewriters.pipeline.history import History
from graphwright_rewriters.pipeline.parse import skipping, spell_setting
from graphwright_rewriters.pipeline.repeat import ends_training, lowers
from graphwright_rewriters.pipeline.run import SkippableError
from graphwright_rewriters.rewriting import GraphPass, HloPass, LitePass
from graphwright_rewriters.support.limits import MAX_LISTED
from graphwright_rewriters.targets import Feature, Target

_Result = TypeVar("_Result")

_PASSES = {IRKind.GRAPH: GraphPass, IRKind.HLO: HloPass}


class Edited(NamedTuple):
    plan: Plan
    """Without any pass that failed and was skipped."""
    result: Artifact
    context: PassContext
    report: Report


def run_pipeline(plan: Plan, progress: Progress = no_progress) -> Edited:
    with _blaming_malformed_nodes(plan.model):
        return skipping_failures(plan, lambda rest: edit(rest, progress))


def skipping_failures(plan: Plan, attempt: Callable[[Plan], _Result]) -> _Result:
    """If a pass with `ignore_errors` fails, it starts again without that."""
    while True:
        try:
            return attempt(plan)
        except SkippableError as error:
            pipeline = filter_passes(plan.pipeline, functools.partial(operator.ne, error.step))
            warnings = [*plan.warnings, skipping(error.step.name, error)]
            plan = replace(plan, pipeline=pipeline, warnings=warnings)


def edit(
    plan: Plan, progress: Progress = no_progress, max_runs: int | None = None, *, flat: bool = False
) -> Edited:
    """With `max_runs` it stops early, to give the model as it stood after that many runs."""
    model, options, is_complete = plan.model, plan.options, max_runs is None
    steps = filter_passes(plan.steps, lambda step: not isinstance(step, LitePass))
    for step in passes_in(steps):
        if not isinstance(step, _PASSES[model.ir_kind]):
            raise InvalidInputError(
                ErrorReason.INVALID_PIPELINE,
                f"The pass {step.name} does not work on {model.name} ({model.description}). "
                f"The default pipeline for it is {model.default_pipeline}.",
            )
    purpose = Purpose(options, ends_training(plan.steps), lowers(steps), is_complete, flat)
    if plan.converter:
        model = plan.converter.source_for(model, purpose)
    report = new_report(
        pipeline=format_pipeline(plan.steps), target=str(options.target), warnings=plan.warnings
    )
    context = PassContext(options.target, plan.mix)
    with model.draft(purpose, report) as draft:
        program = draft.program
        if isinstance(program, Graph):
            program.context, given = context, kernel_needs(program)
        history = History(program, options.explain) if is_complete and options.explain else None
        rows, product = run_passes(program, steps, progress, max_runs, history)
        report.passes.extend(rows)
        if history:
            history.add_to(report)
        if isinstance(program, Graph):
            _check_target(program, given, options.target)
            if any(row.name == "resolve_branches" for row in rows):
                report.warnings.extend(_advice_on_flags(model, program))
        edited = draft.finish()
    report.interface.output_source = plan.output_source
    result = LoweredModel(product, edited) if isinstance(product, Program) else edited
    return Edited(plan, result, context, report)


def names_of_runs(plan: Plan) -> list[str]:
    """The pass of each run that `max_runs` counts. It takes running them all."""
    names: list[str] = []
    edit(plan, names.append)
    return names


@contextlib.contextmanager
def _blaming_malformed_nodes(model: Model) -> Iterator[None]:
    """Passes let a malformed node through where they can. If one trips, the model is at fault."""
    try:
        yield
    except (InvalidInputError, LimitError, MemoryError):
        raise
    except Exception:
        if fault := model.explain_failure():
            raise fault from None
        raise


def _check_target(graph: Graph, given: dict[str, list[Need]], target: Target) -> None:
    """No pass, not even a plug-in's, may give a graph a need that it lacked and the target does."""
    if not target.has(Feature.TENSORFLOW):
        return  # A converter says for itself what it takes.
    known = {need for needs in given.values() for need in needs}
    too_old = max((need.lacking_release for need in known), default="")
    for op, needs in kernel_needs(graph).items():
        for need in needs:
            is_known = need in known if need.feature else need.lacking_release <= too_old
            if need.is_beyond(target) and not is_known:
                raise InvalidInputError(
                    ErrorReason.INVALID_OPTION,
                    f"The pipeline adds the op {op}, which needs {need.what}, and the target "
                    f"{target} does not offer that. {_advice_on_target(needs)}",
                )


def _advice_on_target(needs: list[Need]) -> str:
    least = Target.least_with(functools.reduce(operator.or_, (need.feature for need in needs)))
    if any(need.is_beyond(least) for need in needs):
        return "Leave out the pass that adds it."
    return f"Choose a target such as {least}, or leave out the pass that adds it."


def _advice_on_flags(model: Model, graph: Graph) -> list[str]:
    keys = {tensor: key for key, tensors in model.input_aliases.items() for tensor in tensors}
    flags = list({keys.get(flag.name, flag.name): None for flag in live_flags(graph)})[:MAX_LISTED]
    if not flags:
        return []
    settings = ", ".join(spell_setting(PinInputs, name, "false") for name in flags)
    return [
        f"Both sides of some branches stay, since callers can feed {', '.join(map(repr, flags))}. "
        f"If they only ever feed false, start the pipeline with: pin_inputs({settings})"
    ]
