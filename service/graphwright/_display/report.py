"""A rewrite's report, in the terminal and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from google.protobuf import __version__ as protobuf_version
from google.protobuf import json_format
from google.protobuf.message import Message
from rich.console import Group, RenderableType
from rich.table import Table

from graphwright._display.diff import before_and_after, summary
from graphwright._display.text import plain, table
from graphwright._display.verification import show_verification
from graphwright_protos.v1.report_pb2 import Declined, Interface, PassReport, Report
from graphwright_rewriters.support.phrases import counted, some, tallied

_NOTES_SHOWN = 5
_OUTPUT_SOURCES = {
    Interface.SOURCE_UNCONSUMED: " (the nodes that nothing consumes; choose with --outputs)",
    Interface.SOURCE_MODEL: " (declared by the model)",
    Interface.SOURCE_GUESSED: " (guessed, the likeliest first; choose with --outputs)",
}

# protobuf 5 renamed this argument.
_WITH_DEFAULTS: dict[str, Any] = (
    {"including_default_value_fields": True}
    if protobuf_version.startswith(("3.", "4."))
    else {"always_print_fields_with_no_presence": True}
)


def to_json(message: Message) -> bytes:
    text = json_format.MessageToJson(
        message,
        preserving_proto_field_name=True,
        **_WITH_DEFAULTS,
        ensure_ascii=False,
    )
    return f"{text}\n".encode()


def show_outcome(report: Report) -> Iterator[RenderableType]:
    yield from show_verification(report.verification)
    if report.target:
        yield plain(f"Target: {report.target}")
    yield plain(f"Diff: {summary(report.diff)}")
    yield from (plain(f"Warning: {warning}", "yellow") for warning in report.warnings)


def show_report(report: Report, *, verbose: bool) -> Iterator[RenderableType]:
    yield from show_outcome(report)
    yield from ("", before_and_after(report.diff, verbose=verbose), "")
    if steps := list(report.passes) if verbose else active_passes(report):
        yield from (_pass_table(steps), "")
    if not verbose and (idle := idle_passes(report)):
        yield plain(
            f"No change by {some(idle, len(idle), shown=3)}. --verbose lists every pass.", "dim"
        )
    interface = report.interface
    source = _OUTPUT_SOURCES.get(interface.output_source, "")
    yield plain(f"Inputs: {some(interface.inputs, interface.input_count) or 'none'}")
    yield plain(f"Outputs: {some(interface.outputs, interface.output_count) or 'none'}{source}")


def active_passes(report: Report) -> list[PassReport]:
    """The runs that changed something, or have something to say."""
    return [step for step in report.passes if step.changes or step.declined or step.notes]


def idle_passes(report: Report) -> list[str]:
    active = {step.name for step in active_passes(report)}
    return list(dict.fromkeys(step.name for step in report.passes if step.name not in active))


def describe_changes(step: PassReport) -> str:
    return ", ".join(tallied(change.count, change.name) for change in step.changes) or "no change"


def describe_declined(group: Declined) -> str:
    return f"left {counted(group.count, 'node')} alone: {group.reason}"


def _pass_table(steps: list[PassReport]) -> Table:
    result = table("Pass", "Nodes", "Time", "What it did", numeric=("Nodes", "Time"))
    for step in steps:
        lines = [plain(describe_changes(step))]
        for group in step.declined:
            example = some(group.nodes, group.count, shown=1)
            lines.append(plain(f"{describe_declined(group)} ({example})", "dim"))
        lines += [plain(note, "dim") for note in step.notes[:_NOTES_SHOWN]]
        if step.note_count > _NOTES_SHOWN:
            lines.append(
                plain(f"... and {counted(step.note_count - _NOTES_SHOWN, 'more note')}", "dim")
            )
        nodes = f"{step.nodes_after - step.nodes_before:+,}"
        result.add_row(plain(step.name), nodes, f"{step.seconds:.2f} s", Group(*lines))
    return result
