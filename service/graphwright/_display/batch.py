"""The end of a batch, in the terminal."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rich.console import RenderableType

from graphwright._display.figures import describe_speed
from graphwright._display.text import plain, table
from graphwright_rewriters.support.phrases import counted

if TYPE_CHECKING:
    from graphwright._batch.other_files import Carried
    from graphwright._batch.store import Inventory
    from graphwright._batch.task import Outcome

_WARNINGS_SHOWN = 20


class Total(NamedTuple):
    status: str
    models: int
    nodes_saved: int
    bytes_saved: int


def totals(outcomes: Sequence[Outcome]) -> list[Total]:
    groups = {s: [o for o in outcomes if o.status == s] for s in ("done", "unverified", "failed")}
    return [
        Total(
            status, len(group), sum(o.nodes_saved for o in group), sum(o.bytes_saved for o in group)
        )
        for status, group in groups.items()
    ]


def describe_timing(outcome: Outcome) -> str:
    return outcome.choice or (describe_speed(outcome.speed) if outcome.speed else "")


def summary(outcomes: Sequence[Outcome], carried: Sequence[Carried]) -> Iterator[str]:
    if skipped := sum(outcome.is_skipped for outcome in outcomes):
        yield f"Skipped {skipped:,} of these, which an earlier run did."
    if copied := sum(outcome.is_copied for outcome in outcomes):
        yield f"Copied the original of {counted(copied, 'failed model')}."
    counts = Counter(item.status for item in carried)
    if others := _others(counts["copied"], counts["linked"]):
        yield f"Carried over {others}."
    if counts["failed"]:
        yield f"Failed to carry over {counted(counts['failed'], 'other file')}."


def remarks_on(carried: Sequence[Carried]) -> Iterator[tuple[str, str]]:
    """Each with its style."""
    warned = [item for item in carried if item.remark and item.status != "failed"]
    for name, status, remark in warned[:_WARNINGS_SHOWN]:
        yield f"{'Left out' if status == 'left' else 'Warning'}: {name}: {remark}", "yellow"
    if len(warned) > _WARNINGS_SHOWN:
        yield f"... and {len(warned) - _WARNINGS_SHOWN:,} more", "yellow"
    yield from ((f"Failed: {c.name}: {c.remark}", "red") for c in carried if c.status == "failed")


def show_plan(plan: Inventory) -> Iterator[RenderableType]:
    yield from (plain(model.name) for model in plan.models)
    others = _others(len(plan.files) + len(plan.empty_folders), len(plan.links))
    yield plain(counted(len(plan.models), "model") + (others and f", with {others}") + ".")


def show_batch(outcomes: Sequence[Outcome], carried: Sequence[Carried]) -> Iterator[RenderableType]:
    yield from (plain(f"{o.model}: {timed}") for o in outcomes if (timed := describe_timing(o)))
    unverified = [outcome for outcome in outcomes if outcome.status == "unverified"]
    for outcome in unverified[:_WARNINGS_SHOWN]:
        yield plain(f"Not verified: {outcome.model}: {outcome.detail}", "yellow")
    yield from itertools.starmap(plain, remarks_on(carried))
    for outcome in outcomes:
        if outcome.status == "failed":
            detail = outcome.detail.removeprefix(f"{outcome.model}: ")
            yield plain(f"Failed: {outcome.model}: {detail}", "red")
    figures = ("Models", "Nodes saved", "Bytes saved")
    rows = table("", *figures, numeric=figures)
    for status, *counts in totals(outcomes):
        rows.add_row(status.capitalize(), *(f"{count:,}" for count in counts))
    yield rows
    yield from map(plain, summary(outcomes, carried))


def _others(files: int, links: int) -> str:
    counts = {"other file": files, "link": links}
    return " and ".join(counted(count, noun) for noun, count in counts.items() if count)
