"""What a command leaves behind: its lines, its report and its exit status."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from graphwright._display.html import report_page
from graphwright._display.report import to_json
from graphwright_protos.v1.report_pb2 import Report


class ExitStatus(enum.IntEnum):
    DIFFERENT = 1
    BAD_INPUT = 2
    NO_ANSWER = 3


def report_file(path: Path | None, title: str, report: Report) -> dict[Path, bytes]:
    """The file that `--report` asks for, if it asks for one."""
    if path is None:
        return {}
    return {path: report_page(title, report) if path.suffix.lower() == ".html" else to_json(report)}


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    for part in parts:
        # Leaving lines for the terminal to wrap keeps names whole for copying and for grep.
        console.print(part, soft_wrap=isinstance(part, Text))
