"""A report as one page that needs no network. Its lists are bounded, to keep it quick."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from graphwright._display import drawing, figures
from graphwright._display.batch import describe_timing, remarks_on, summary, totals
from graphwright._display.diff import changed_ops
from graphwright._display.explanations import describe_events
from graphwright._display.report import active_passes, idle_passes
from graphwright._display.verification import VERDICTS, describe_accuracy, describe_runtimes
from graphwright_protos.v1.report_pb2 import Report

if TYPE_CHECKING:
    from graphwright._batch.other_files import Carried
    from graphwright._batch.task import Outcome

_OPS_CHARTED = 14

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["number"] = "{:,}".format


def report_page(title: str, report: Report) -> bytes:
    diff = report.diff
    ops = changed_ops(diff) or [(op.name, op.count, op.count) for op in diff.after.ops]
    verdict = VERDICTS.get(report.verification.verdict)
    return _render(
        "report.html",
        title=title,
        report=report,
        diff=diff if report.HasField("diff") else None,
        verdict=verdict and verdict[0],
        figures=figures,
        profile=report.profile if report.HasField("profile") else None,
        tuning=report.tuning if report.HasField("tuning") else None,
        runtimes=list(describe_runtimes(report.verification)),
        accuracy=list(describe_accuracy(report.verification)),
        active=active_passes(report),
        idle=idle_passes(report),
        ops=ops[:_OPS_CHARTED],
        most=max((max(old, new) for _, old, new in ops[:_OPS_CHARTED]), default=1),
        explained=describe_events,
        parts=drawing.changed_parts(diff),
        box=(drawing.BOX_WIDTH, drawing.BOX_HEIGHT),
    )


def batch_page(title: str, outcomes: Sequence[Outcome], carried: Sequence[Carried]) -> bytes:
    urgent = sorted(outcomes, key=lambda outcome: outcome.status not in ("failed", "unverified"))
    return _render(
        "batch.html",
        title=title,
        outcomes=urgent,
        totals=totals(outcomes),
        timing=describe_timing,
        remarks=list(remarks_on(carried)),
        summary=list(summary(outcomes, carried)),
        has_failed=any(c.status == "failed" for c in carried),
    )


def _render(template: str, **values: Any) -> bytes:
    page = _TEMPLATES.get_template(template).render(nonce=secrets.token_hex(16), **values)
    return page.encode(errors="replace")
