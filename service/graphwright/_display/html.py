"""A report as one page that needs no network. Its lists are bounded, to keep it quick."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from graphwright._display import (
    batch,
    diff,
    drawing,
    explanations,
    figures,
    report,
    trade_off,
    verification,
)
from graphwright_protos.v1.report_pb2 import Report
from graphwright_rewriters.support.phrases import counted

if TYPE_CHECKING:
    from graphwright._batch.other_files import Carried
    from graphwright._batch.task import Outcome

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(number="{:,}".format, counted=counted)
# A page says all in the words of the terminal.
_TEMPLATES.globals.update(
    batches=batch,
    diffs=diff,
    drawings=drawing,
    explanations=explanations,
    figures=figures,
    reports=report,
    trade_offs=trade_off,
    verifications=verification,
)


def report_page(title: str, report: Report) -> bytes:
    return _render("report.html", title=title, report=report)


def batch_page(title: str, outcomes: Sequence[Outcome], carried: Sequence[Carried]) -> bytes:
    urgent = sorted(outcomes, key=lambda outcome: outcome.status not in ("failed", "unverified"))
    return _render("batch.html", title=title, outcomes=urgent, carried=carried)


def _render(template: str, **values: Any) -> bytes:
    page = _TEMPLATES.get_template(template).render(nonce=secrets.token_hex(16), **values)
    return page.encode(errors="replace")
