"""Whether TensorFlow takes a whole result. One bad node spoils the file, even if none needs it."""

from __future__ import annotations

from graphwright_protos.errors import InternalError, InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.driver import verdicts
from graphwright_rewriters.driver.edit import Edited, edit, names_of_runs
from graphwright_rewriters.formats import Artifact, Model
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.interface import loadable
from graphwright_rewriters.pipeline import passes_in
from graphwright_rewriters.verify.verdicts import DifferentError, verdict_of


def check_import(edited: Edited) -> None:
    if not edited.context.foreign_ops:
        _check_nodes(edited)
        _check_references(edited.plan.model, edited.result)


def _check_references(before: Model, after: Artifact) -> None:
    """What was wrong with the original's signatures, saver or init op may stay so."""
    if not (isinstance(after, Bundle) and (found := loadable.defects(after))):
        return
    known = loadable.defects(before) if isinstance(before, Bundle) else []
    if new := [defect for defect in found if defect not in known]:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"The result could not be served, so there is none: {new[0]}. Change `inputs` or "
            "`outputs`, or leave out the pass that changes that node.",
        )


def _check_nodes(edited: Edited) -> None:
    """Only a recipe may ask for such a graph, for another runtime, and only with no check."""
    plan, after, _, report = edited
    fired = {row.name for row in report.passes if row.changes}
    unproven = (step for step in passes_in(plan.steps) if step.is_unproven or step.plugin)
    suspects = {step.name: step for step in unproven if step.name in fired}
    if not suspects or not (reason := _rejection(after)) or _rejection(plan.model):
        return
    runs = names_of_runs(plan)
    *earlier, last = (count for count, name in enumerate(runs, 1) if name in suspects)
    broken = (n for n in earlier if _rejection(edit(plan, max_runs=n).result))
    culprit = suspects[runs[next(broken, last) - 1]]
    if culprit.plugin:
        raise InternalError(
            ErrorReason.BROKEN_PASS,
            f"The pass {culprit.name} broke the graph, which is a fault in the plug-in "
            f"{culprit.plugin.origin}. TensorFlow refuses the result: {reason}",
        )
    if plan.options.verify == "off":
        report.warnings.append(f"After {culprit.name}, TensorFlow refuses the graph: {reason}")
        return
    detail = f"TensorFlow cannot import the second, since {reason}"
    difference = DifferentError(detail=detail, pass_name=culprit.name)
    verdict = verdict_of(difference)
    verdicts.accept(verdict, plan)


def _rejection(model: Artifact) -> str | None:
    return model.rejection() if isinstance(model, GraphModel) else None
