"""Whether TensorFlow takes a whole result. One bad node spoils the file, even if none needs it."""

from __future__ import annotations

from collections.abc import Sequence

from graphwright_protos.errors import InternalError, InvalidInputError
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, RewriteOptions, VerifyMode
from graphwright_rewriters.formats import Model, Result
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.interface import loadable
from graphwright_rewriters.pipeline import Step, passes_in
from graphwright_rewriters.request import accepting
from graphwright_rewriters.request.editing import edit, names_of_runs
from graphwright_rewriters.verify.verdicts import DifferentError, verdict_of


def check_import(
    before: Model, after: Result, steps: Sequence[Step], options: RewriteOptions, report: Report
) -> None:
    _check_nodes(before, after, steps, options, report)
    _check_references(before, after)


def _check_references(before: Model, after: Result) -> None:
    """What was wrong with the original's signatures, saver or init op may stay so."""
    if not (isinstance(after, Bundle) and (found := loadable.defects(after))):
        return
    known = loadable.defects(before) if isinstance(before, Bundle) else []
    if new := [defect for defect in found if defect not in known]:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"The result could not be served, so there is none: {new[0]}. Change --inputs or "
            "--outputs, or leave out the pass that changes that node.",
        )


def _check_nodes(
    before: Model, after: Result, steps: Sequence[Step], options: RewriteOptions, report: Report
) -> None:
    """Only a recipe may ask for such a graph, for another runtime, and only with no check."""
    fired = {row.name for row in report.passes if row.changes}
    unproven = (step for step in passes_in(steps) if step.is_unproven or step.plugin)
    suspects = {step.name: step for step in unproven if step.name in fired}
    if not suspects or not (reason := _rejection(after)) or _rejection(before):
        return
    runs = names_of_runs(before, steps, options)
    *earlier, last = (count for count, name in enumerate(runs, 1) if name in suspects)
    broken = (n for n in earlier if _rejection(edit(before, steps, options, Report(), max_runs=n)))
    culprit = suspects[runs[next(broken, last) - 1]]
    if culprit.plugin:
        raise InternalError(
            ErrorReason.BROKEN_PASS,
            f"The pass {culprit.name} broke the graph, which is a fault in the plug-in "
            f"{culprit.plugin.origin}. TensorFlow refuses the result: {reason}",
        )
    if options.verify == VerifyMode.VERIFY_MODE_OFF:
        report.warnings.append(f"After {culprit.name}, TensorFlow refuses the graph: {reason}")
        return
    detail = f"TensorFlow cannot import the second, since {reason}"
    difference = DifferentError(detail=detail, pass_name=culprit.name)
    verdict = verdict_of(difference, keep_difference=False)
    accepting.accept(verdict, steps, options)


def _rejection(model: Result) -> str | None:
    return model.rejection() if isinstance(model, GraphModel) else None
