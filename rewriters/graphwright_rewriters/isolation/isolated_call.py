"""One call in a new process, which may crash, hang or keep its memory, and no harm done."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from graphwright_rewriters.isolation.sandbox import CrashedError, FailedError, StoppedError
from graphwright_rewriters.isolation.supervisor.child import Outcome, UnexpectedError
from graphwright_rewriters.isolation.supervisor.fork_server import Role
from graphwright_rewriters.isolation.supervisor.process import (
    DiedError,
    Process,
    Watch,
    keep_waiting,
)

_Result = TypeVar("_Result")

SETUP = f"{__name__}:set_up"
"""For the role of a process that calls whatever function it is sent."""


def run_apart(
    name: str,
    function: Callable[..., _Result],
    *arguments: Any,
    seconds: float,
    watch: Watch = keep_waiting,
) -> _Result:
    """What the function returns, or its `GraphwrightError`, or a `StoppedError`."""
    process = Process(Role(name, SETUP, max_growth_bytes=sys.maxsize, keeps_stderr=False))
    try:
        return call_in(process, function, *arguments, seconds=seconds, watch=watch)
    finally:
        process.stop()


def call_in(
    process: Process,
    function: Callable[..., _Result],
    *arguments: Any,
    seconds: float,
    watch: Watch = keep_waiting,
) -> _Result:
    """The same, in a process that is kept for further calls."""
    with _as_stopped(seconds):
        process.wait_until_ready(watch)
        process.submit(function, arguments, seconds=seconds)
        while not isinstance(message := process.receive(watch), Outcome):
            pass
    result: _Result = message.value
    return result


@contextlib.contextmanager
def _as_stopped(seconds: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise StoppedError(f"took more than its {seconds:.3g} s") from None
    except (DiedError, MemoryError):
        raise CrashedError("crashed, or ran out of memory") from None
    except UnexpectedError as error:
        raise FailedError(f"failed with {error.args[0]}") from None


def set_up() -> Callable[..., Any]:
    os.chdir(tempfile.gettempdir())  # It is this process's own, and goes when it does.
    return lambda function, arguments: function(*arguments)
