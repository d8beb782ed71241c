"""What a command leaves behind: its lines, its report and its exit status."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NoReturn

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from graphwright._client.calls import Invocation
from graphwright._display.report import to_json
from graphwright._display.text import plain
from graphwright._display.verification import show_verification
from graphwright._files.urls import Place
from graphwright_protos._messages.reports import new_report
from graphwright_protos.v1.report_pb2 import Report, Verification


class ExitStatus(enum.IntEnum):
    DIFFERENT = 1
    BAD_INPUT = 2
    NO_ANSWER = 3


def report_file(call: Invocation, title: str, report: Report) -> dict[Place, bytes]:
    """The file that `--report` asks for, if it asks for one."""
    path = call.given.report
    if path and is_page(path):
        from graphwright._display.html import report_page  # Jinja is slow to import.

        return {path: report_page(title, report)}
    return {path: to_json(report)} if path else {}


def is_page(path: Place | None) -> bool:
    return path is not None and path.suffix.lower() == ".html"


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    for part in parts:
        # Leaving lines for the terminal to wrap keeps names whole for copying and for grep.
        console.print(part, soft_wrap=isinstance(part, Text))


def conclude(verification: Verification, call: Invocation) -> NoReturn:
    """Show and store a verdict, and exit with its status."""
    call.outputs.write(report_file(call, "verification", new_report(verification=verification)))
    output, difference = call.given.output, call.given.save_difference
    remarks = [f"Did not write {output}"] if output else []
    if call.has_saved_difference:
        remarks.append(f"Wrote the input to {difference}. Replay it with --sample.")
    elif difference and verification.verdict == Verification.VERDICT_DIFFERENT:
        remarks.append(f"Did not write {difference}: the check gave no input to replay.")
    show([*show_verification(verification), *map(plain, remarks)])
    statuses = {
        Verification.VERDICT_DIFFERENT: ExitStatus.DIFFERENT,
        Verification.VERDICT_NOT_VERIFIED: ExitStatus.NO_ANSWER,
    }
    raise typer.Exit(statuses.get(verification.verdict, 0))
