"""Progress, as bars in a terminal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, track

from graphwright._display.text import plain

_Item = TypeVar("_Item")


def counting_bar(items: Iterable[_Item], total: int) -> Iterable[_Item]:
    console = Console(stderr=True)
    return track(
        items, "Models", total, console=console, transient=True, disable=not console.is_terminal
    )


@contextlib.contextmanager
def progress_bar(*, logs: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives the function to tell each stage. How many there will be is not known beforehand.

    With `logs`, each stage is a line where there is no terminal.
    """
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    if logs and not console.is_terminal:
        yield lambda stage: console.print(plain(stage))
        return
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("start", total=None)
        yield lambda stage: bar.update(task, description=plain(stage).plain)
