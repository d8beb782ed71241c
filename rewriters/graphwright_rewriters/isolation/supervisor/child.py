"""The life of a supervised process: it sets itself up, and then answers one request at a time."""

from __future__ import annotations

import contextlib
import gc
import os
import pkgutil
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from graphwright_protos.errors import GraphwrightError
from graphwright_rewriters.isolation.supervisor import fork_server
from graphwright_rewriters.isolation.supervisor.channel import Channel
from graphwright_rewriters.support import memory
from graphwright_rewriters.support.disk_space import temporary_space


class UnexpectedError(Exception):
    """An exception that nothing in the process expected, as a summary and a traceback."""


class Outcome(NamedTuple):
    """The last message of a request, or of the setup."""

    value: Any = None
    error: GraphwrightError | MemoryError | UnexpectedError | None = None
    has_grown: bool = False


class Helper(NamedTuple):
    """A process that works for this one, or for one of its helpers. Its memory counts here."""

    pid: int


_channel: Channel | None = None


def tell(note: Any) -> None:
    """Send a note to whoever waits for this process's answer, if anyone does."""
    if _channel:
        _channel.send(note)


def ask(question: Any) -> Any:
    assert _channel
    _channel.send(question)
    return _channel.receive()


def serve(role: fork_server.Role, channel: Channel) -> None:
    global _channel
    _channel = channel
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            with temporary_space():
                answer = pkgutil.resolve_name(role.setup)(*channel.receive())
        except GraphwrightError as error:
            channel.send(Outcome(error=error))
            return
        channel.send(Outcome())
        most_bytes = memory.private_bytes(os.getpid()) + role.max_growth_bytes
        while True:
            channel.send(_outcome(answer, channel)._replace(has_grown=_stays_over(most_bytes)))
            # Nobody is waiting now, and garbage may hold files open. What is left is for good.
            gc.collect()
            gc.freeze()


def _outcome(answer: Callable[..., Any], channel: Channel) -> Outcome:
    servers, request = channel.receive()
    fork_server.adopt(servers)
    try:
        with temporary_space():
            return Outcome(answer(*request))
    except (GraphwrightError, MemoryError) as error:
        # TensorFlow has these pickled too, and whoever asked may not know their classes.
        error.__cause__ = error.__context__ = None
        return Outcome(error=error.with_traceback(None))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        summary = f"{error!r:.300} in {place.name}"
        return Outcome(error=UnexpectedError(summary, traceback.format_exc()))


def _stays_over(most_bytes: int) -> bool:
    if memory.private_bytes(os.getpid()) <= most_bytes:
        return False
    gc.collect()
    memory.give_back()
    return memory.private_bytes(os.getpid()) > most_bytes
