"""Running a pipeline over a model."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, RewriteOptions
from graphwright_rewriters.analysis.flags import live_flags
from graphwright_rewriters.formats import IRKind, Model, Result
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.mlir import LoweredModel
from graphwright_rewriters.formats.model import Edit
from graphwright_rewriters.formats.wrap import as_saved_model, with_assets_inside
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.context import PassContext
from graphwright_rewriters.passes.inference.pin_inputs import PinInputs
from graphwright_rewriters.pipeline import Step, filter_passes, passes_in, run_passes
from graphwright_rewriters.pipeline.history import History
from graphwright_rewriters.pipeline.parse import skipping, spell_setting
from graphwright_rewriters.pipeline.run import SkippableError
from graphwright_rewriters.request.settling import converts, ends_training, lowers
from graphwright_rewriters.rewriting import GraphPass, HloPass
from graphwright_rewriters.support.limits import MAX_LISTED

_PASSES = {IRKind.GRAPH: GraphPass, IRKind.HLO: HloPass}


def edit(
    model: Model,
    steps: Sequence[Step],
    options: RewriteOptions,
    report: Report,
    progress: Callable[[str], None] = lambda stage: None,
    max_runs: int | None = None,
    *,
    explains: bool = False,
    findings: PassContext | None = None,
) -> Result:
    """Run passes over a copy of the model, and add what they did to the report.

    With `max_runs` it stops early, to give the model as it stood after that many runs of passes.
    """
    for step in passes_in(steps):
        if not isinstance(step, _PASSES[model.ir_kind]):
            raise InvalidInputError(
                ErrorReason.INVALID_PIPELINE,
                f"The pass {step.name} does not work on {model.name} ({model.description}). "
                f"The default pipeline for it is {model.default_pipeline}.",
            )
    findings = findings or PassContext()
    findings.is_converted = converts(options)
    if converts(options):
        assert isinstance(model, GraphModel)
        saved = as_saved_model(model)
        model = with_assets_inside(saved) if ends_training(steps) else saved
        options = copy.deepcopy(options)
        options.ClearField("form")
    lowered: Any = None

    def run(program: Any) -> bool:
        nonlocal lowered
        if isinstance(program, Graph):
            program.context = findings
        history = History(program, options.explain) if explains and options.explain else None
        reports, lowered = run_passes(program, steps, progress, max_runs, history)
        report.passes.extend(reports)
        if history:
            history.add_to(report)
        if any(step.name == "resolve_branches" for step in passes_in(steps)):
            report.warnings.extend(_advice_on_flags(model, program))
        return lowered is not None

    edit = Edit(options, report, run, ends_training(steps), lowers(steps), max_runs is None)
    edited = model.edit(edit)
    return edited if lowered is None else LoweredModel(lowered, edited)


def names_of_runs(model: Model, steps: Sequence[Step], options: RewriteOptions) -> list[str]:
    """The pass of each run that `max_runs` counts. It takes running them all."""
    names: list[str] = []
    edit(model, steps, options, Report(), names.append)
    return names


class Edited(NamedTuple):
    result: Result
    steps: list[Step]
    """Those that ran."""
    findings: PassContext


def edit_as_asked(
    model: Model,
    steps: list[Step],
    options: RewriteOptions,
    report: Report,
    progress: Callable[[str], None],
) -> Edited:
    """`edit` for the caller. If a pass with `ignore_errors` fails, it starts again without that."""
    while True:
        account, findings = Report(), PassContext()
        try:
            with _blaming_malformed_nodes(model):
                result = edit(
                    model, steps, options, account, progress, explains=True, findings=findings
                )
        except SkippableError as error:
            report.warnings.append(skipping(error.step.name, error))
            steps = filter_passes(steps, functools.partial(operator.ne, error.step))
        else:
            report.MergeFrom(account)
            return Edited(result, steps, findings)


@contextlib.contextmanager
def _blaming_malformed_nodes(model: Model) -> Iterator[None]:
    """Passes let a malformed node through where they can. If one trips, the model is at fault."""
    try:
        yield
    except (InvalidInputError, LimitError, MemoryError, SkippableError):
        raise
    except Exception:
        if fault := model.explain_failure():
            raise fault from None
        raise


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
