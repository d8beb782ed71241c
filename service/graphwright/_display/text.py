"""Building blocks for the terminal, in which a user's text stays text."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text


def plain(text: str, style: str = "") -> Text:
    """Text with no markup, in which escape codes and the like are spelled out."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return Text(text, style=style)


def table(*headers: str, numeric: Sequence[str] = ()) -> Table:
    """A table whose cells wrap and are never cut, since a cut name cannot be copied."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        result.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return result
