"""Ctrl-C during a search, which should cost none of the minutes that it has had."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def finishing_on_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, and the second interrupts. A program's own handler stays."""
    finishing = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield finishing
        return

    def finish(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        finishing.set()

    signal.signal(signal.SIGINT, finish)
    try:
        yield finishing
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
