"""A profile, and the account of a search, in the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table

from graphwright._display import figures, trade_off
from graphwright._display.report import show_outcome
from graphwright._display.text import plain, table
from graphwright_protos.v1.report_pb2 import Cost, Profile, Report, Timing, Tuning

_OPS_SHOWN, _NODES_SHOWN = 10, 6


def show_profile(profile: Profile) -> Iterator[RenderableType]:
    for model in profile.models:
        yield from _where_time_goes(model)
    yield from _summary(profile)
    if profile.target:
        yield plain(f"Target: {profile.target}")


def show_tuning(report: Report) -> Iterator[RenderableType]:
    tuning, numeric = report.tuning, ("Gain", "Latency", "First result", "Memory")
    yield plain(f"Best: {tuning.winner}. {tuning.reason}", "bold")
    yield from show_outcome(report)
    yield ""
    rows = table("Candidate", "Outcome", "Verdict", *numeric, numeric=numeric)
    for candidate in tuning.candidates:
        name, status, *cells = figures.candidate_row(candidate)
        remarks = (plain(f"  {line}", "dim") for line in figures.candidate_remarks(candidate))
        style = "bold" if status == "won" else ""
        rows.add_row(Group(plain(name), *remarks), status, *cells, style=style)
    yield rows
    yield plain(figures.ON_GAINS, "dim")
    yield ""
    yield from _trade_off(tuning)
    yield from _summary(report.profile)
    if flags := figures.flags_to_repeat(report):
        yield plain(f"{figures.how_to_repeat(report)}: {flags}")
    yield from map(plain, tuning.notes)


def _trade_off(tuning: Tuning) -> Iterator[RenderableType]:
    if compared := trade_off.rows(tuning):
        numeric = ("Gain", "Largest error", "RMS error", "Agreement")
        rows = table(trade_off.title(tuning), "Outcome", *numeric, numeric=numeric)
        for row in compared:
            rows.add_row(*map(plain, row), style="bold" if row.status == "won" else "")
        yield from (rows, plain(trade_off.budget(tuning), "dim"), "")


def _summary(profile: Profile) -> Iterator[RenderableType]:
    models = profile.models
    if models:
        rows = table("")
        for model in models:
            rows.add_column(plain(model.name), justify="right", overflow="fold")
        for _ in models[1:]:
            rows.add_column("Difference")
        for title, _, texts, difference in figures.measures(profile):
            rows.add_row(title, *texts, *[difference][: len(models) - 1])
        rows.add_row("Loaded by", *(plain(model.loader) for model in models))
        rows.add_row("Processes", *(str(model.processes) for model in models))
        yield rows
        yield ""
    yield from map(plain, figures.conditions(profile))


def _where_time_goes(model: Timing) -> Iterator[RenderableType]:
    if model.ops:
        yield plain(f"Where the time of {model.name} goes", "bold")
        yield from (_costs("Op", model.ops[:_OPS_SHOWN]), "")
        yield from (_costs("Node", model.nodes[:_NODES_SHOWN]), "")


def _costs(title: str, costs: Sequence[Cost]) -> Table:
    has_loops = any(cost.loop_seconds for cost in costs)
    numeric = ("Runs a call", "Time", "Share", *["In loops"] * has_loops)
    rows = table(title, *numeric, numeric=numeric)
    for cost in costs:
        name = plain(f"{cost.node} ({cost.op})" if cost.node else cost.op)
        looped = figures.duration(cost.loop_seconds) if cost.loop_seconds else ""
        cells = f"{cost.runs:,.0f}", figures.duration(cost.seconds), f"{cost.share:.1%}"
        rows.add_row(name, *cells, *[looped] * has_loops)
    return rows
