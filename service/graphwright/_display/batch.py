"""The end of a batch, in the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rich.console import RenderableType

from graphwright._display.figures import describe_speed
from graphwright._display.text import plain, table

if TYPE_CHECKING:
    from graphwright._batch.task import Outcome

_UNVERIFIED_SHOWN = 20


class Total(NamedTuple):
    status: str
    models: int
    nodes_saved: int
    bytes_saved: int


def totals(outcomes: Sequence[Outcome]) -> list[Total]:
    groups = {
        s: [o for o in outcomes if o.status == s]
        for s in ("done", "skipped", "unverified", "failed")
    }
    return [
        Total(
            status, len(group), sum(o.nodes_saved for o in group), sum(o.bytes_saved for o in group)
        )
        for status, group in groups.items()
    ]


def describe_timing(outcome: Outcome) -> str:
    return outcome.choice or (describe_speed(outcome.speed) if outcome.speed else "")


def show_batch(outcomes: Sequence[Outcome]) -> Iterator[RenderableType]:
    yield from (plain(f"{o.model}: {timed}") for o in outcomes if (timed := describe_timing(o)))
    unverified = [outcome for outcome in outcomes if outcome.status == "unverified"]
    for outcome in unverified[:_UNVERIFIED_SHOWN]:
        yield plain(f"Not verified: {outcome.model}: {outcome.detail}", "yellow")
    for outcome in outcomes:
        if outcome.status == "failed":
            yield plain(f"Failed: {outcome.model}: {outcome.detail}", "red")
    figures = ("Models", "Nodes saved", "Bytes saved")
    rows = table("", *figures, numeric=figures)
    for status, *counts in totals(outcomes):
        rows.add_row(status.capitalize(), *(f"{count:,}" for count in counts))
    yield rows
