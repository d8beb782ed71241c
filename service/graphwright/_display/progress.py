"""A progress bar for a rewrite, which shows only in a terminal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from graphwright._display.text import plain


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str], None]]:
    """Gives the function to tell each stage. How many there will be is not known beforehand."""
    console = Console(stderr=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("start", total=None)
        yield lambda stage: bar.update(task, description=plain(stage).plain)
