"""A worker process: it imports TensorFlow once, and then answers one request at a time."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from graphwright._transport.parcels import Parcel
from graphwright._workers.pipe import MAX_GROWTH_BYTES, CheckersQuery, Failure, OpQuery, Pipe
from graphwright_protos.errors import GraphwrightError
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_rewriters.support import memory, sandbox


def _answer(request: Parcel, progress: Callable[[str], None]) -> Parcel:
    from graphwright_rewriters import engine

    head, models = request

    def advance(stage: str) -> None:
        if stage != "load":
            models[0].clear()  # The engine has read the files, and they may be gigabytes.
        progress(stage)

    match head:
        case messages.RewriteRequest():
            files, report = engine.rewrite(models[0], head.options, advance)
            return Parcel.of(messages.RewriteResponse(report=report), files)
        case messages.InspectRequest():
            return Parcel.of(
                messages.InspectResponse(inspection=engine.inspect(models[0], head.choice))
            )
        case messages.DiffRequest():
            return Parcel.of(
                messages.DiffResponse(diff=engine.diff(models[0], models[1], head.choice))
            )
        case messages.VerifyRequest():
            verification = engine.verify(models[0], models[1], head.options)
            return Parcel.of(messages.VerifyResponse(verification=verification))
    return Parcel.of(engine.list_passes(head.name))


def _outcome(pipe: Pipe) -> Any:
    request = pipe.receive()
    if isinstance(request, CheckersQuery):
        sandbox.wait_until_warm()
        return request
    try:
        return _answer(request, pipe.send)
    except (GraphwrightError, MemoryError) as error:
        return error.with_traceback(None)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(f"{error!r:.300} in {place.name}", traceback.format_exc())


def _shrunk(outcome: Any, most_bytes: int) -> Any:
    """Giving memory back takes a fraction of a second, where a new worker takes several."""
    if psutil.Process().memory_info().rss > most_bytes:
        gc.collect()
        memory.give_back()
    return outcome


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    shutil.rmtree(tempfile.gettempdir(), ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _main(descriptor: str, parent: str, folder: str, checker: str, *op_libraries: str) -> None:
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_when_orphaned, args=[int(parent)], daemon=True).start()
    pipe = Pipe(socket.socket(fileno=int(descriptor)))
    if checker == "first":
        sandbox.warm_up()
    engine = sandbox.import_lean("graphwright_rewriters.engine")

    def ask_for_op(name: str) -> Any:
        pipe.send(OpQuery(name))
        return pipe.receive()

    engine.find_custom_ops_with(ask_for_op)
    try:
        engine.load_op_libraries(op_libraries)
    except GraphwrightError as error:
        pipe.send(error)
        return
    pipe.send("ready")
    if checker == "next":
        sandbox.warm_up()
    most_bytes = psutil.Process().memory_info().rss + MAX_GROWTH_BYTES
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_shrunk(_outcome(pipe), most_bytes))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
