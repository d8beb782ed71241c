"""The sessions of a large model take turns, since each holds a copy of its weights."""

from __future__ import annotations

import gc
from collections.abc import Callable

from graphwright_rewriters.isolation.session import run_empty_session
from graphwright_rewriters.support import memory

LARGE_MODEL_BYTES = 256 << 20
# Each trial runs both models.
_MAX_OPEN = 2

_open: dict[Callable[[], None], None] = {}
"""What closes each session that takes turns in this process, the most recently used last."""


def take_turn(close: Callable[[], None]) -> None:
    """Make room for a session that is about to be opened or used."""
    is_open = close in _open
    leave(close)
    if not is_open:
        _keep_at_most(_MAX_OPEN - 1)
    _open[close] = None


def leave(close: Callable[[], None]) -> None:
    _open.pop(close, None)


def close_all() -> None:
    """Make room for another runtime."""
    _keep_at_most(0)


def _keep_at_most(count: int) -> None:
    while len(_open) > count:
        next(iter(_open))()
    run_empty_session()
    gc.collect()  # An imported graph refers to itself.
    memory.give_back()
