"""The main loop of a supervised process: it sets itself up, and then takes one call at a time."""

from __future__ import annotations

import contextlib
import gc
import os
import pkgutil
import tempfile
import traceback
from typing import Any, NamedTuple

from graphwright_protos.errors import GraphwrightError
from graphwright_rewriters.isolation.supervisor import fork_server
from graphwright_rewriters.isolation.supervisor.channel import Channel
from graphwright_rewriters.isolation.supervisor.errors import FailedError
from graphwright_rewriters.isolation.supervisor.marker import Marker
from graphwright_rewriters.support import memory
from graphwright_rewriters.support.disk_space import temporary_space


class Reply(NamedTuple):
    """The last message of a call, or of the setup."""

    value: Any = None
    error: GraphwrightError | MemoryError | FailedError | None = None
    has_grown: bool = False


class Question(NamedTuple):
    content: Any


class Helper(NamedTuple):
    """A process that works for this one, or for one of its helpers. Its memory counts here."""

    pid: int


_channel: Channel | None = None
_marker: Marker | None = None


def tell(note: Any) -> None:
    """Send a note to whoever waits for this process's result, if anyone does."""
    if _channel:
        _channel.send(note)


def ask(question: Any) -> Any:
    assert _channel
    _channel.send(Question(question))
    return _channel.receive()


def mark(place: Any) -> None:
    """Say where the call is. Unlike a note, this wakes nobody, and only the last one is kept."""
    if _marker:
        _marker.set(place)


def enter_own_folder() -> None:
    os.chdir(tempfile.gettempdir())  # It goes when this process does.


def serve(role: fork_server.Role, channel: Channel, marker: Marker) -> None:
    global _channel, _marker
    _channel, _marker = channel, marker
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            with temporary_space():
                pkgutil.resolve_name(role.setup)(*channel.receive())
        except GraphwrightError as error:
            channel.send(Reply(error=error))
            return
        channel.send(Reply())
        most_bytes = memory.private_bytes(os.getpid()) + role.max_growth_bytes
        while True:
            channel.send(_take_call(channel)._replace(has_grown=_stays_over(most_bytes)))
            # Nobody is waiting now, and garbage may hold files open. What is left is for good.
            gc.collect()
            gc.freeze()


def _take_call(channel: Channel) -> Reply:
    servers, function, arguments = channel.receive()
    fork_server.adopt(servers)
    try:
        with temporary_space():
            resolved = pkgutil.resolve_name(function) if isinstance(function, str) else function
            return Reply(resolved(*arguments))
    except (GraphwrightError, MemoryError) as error:
        # TensorFlow has these pickled too, and whoever asked may not know their classes.
        error.__cause__ = error.__context__ = None
        return Reply(error=error.with_traceback(None))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        failure = FailedError(f"failed with {error!r:.300} in {place.name}")
        failure.traceback = traceback.format_exc()
        return Reply(error=failure)


def _stays_over(most_bytes: int) -> bool:
    if memory.private_bytes(os.getpid()) <= most_bytes:
        return False
    gc.collect()
    memory.give_back()
    return memory.private_bytes(os.getpid()) > most_bytes
