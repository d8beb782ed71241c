"""The main loop of a fork server: it imports the engine, and then only forks, kills and reaps.

It has one thread and never runs an op, so each child starts TensorFlow as a fresh process would.

Whoever asks for a child holds the other end of its lifeline. The server sends `Forked` there, and
later the exit status. When the lifeline ends, on purpose or with its holder, the child is killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple, NoReturn

from graphwright_protos.errors import LimitError
from graphwright_rewriters.isolation.supervisor import child
from graphwright_rewriters.isolation.supervisor.channel import Channel
from graphwright_rewriters.isolation.supervisor.fork_server import Role
from graphwright_rewriters.isolation.supervisor.marker import Marker
from graphwright_rewriters.support.disk_space import temporary_space

_PRELOADED = "graphwright_rewriters.engine"
# TensorFlow imports these if it can, which is a third of its start.
_NOT_PRELOADED = ("keras", "tf_keras", "jax")
_MAX_REQUEST_BYTES = 1 << 16
_ORPHAN_CHECK_MILLISECONDS = 200
_PR_SET_PDEATHSIG = 1


class Forked(NamedTuple):
    pid: int
    folder: str
    """Its temporary folder, which goes when it does."""


class _Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._children: dict[socket.socket, Forked] = {}
        self._signals, self._wakeup = socket.socketpair()
        self._poller = select.poll()

    def serve(self, owner: int) -> None:
        """Until the process that started it ends, or sends SIGTERM."""
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        for end in (self._requests, self._signals):
            self._poller.register(end, select.POLLIN)
        self._requests.send(b"started")
        while os.getppid() == owner:
            ready = dict(self._poller.poll(_ORPHAN_CHECK_MILLISECONDS))
            for lifeline, forked in self._children.items():
                if lifeline.fileno() in ready:
                    self._poller.unregister(lifeline)
                    os.kill(forked.pid, signal.SIGKILL)
            if self._signals.fileno() in ready:
                if signal.SIGTERM in self._signals.recv(_MAX_REQUEST_BYTES):
                    return
                self._reap(os.WNOHANG)
            if self._requests.fileno() in ready:
                request, descriptors, _, _ = socket.recv_fds(self._requests, _MAX_REQUEST_BYTES, 4)
                if not request:
                    return
                role, temporary = pickle.loads(request)
                self._fork(role, temporary, descriptors)

    def stop_children(self) -> None:
        for forked in self._children.values():
            os.kill(forked.pid, signal.SIGKILL)
        self._reap(0)

    def _fork(self, role: Role, temporary: str, descriptors: list[int]) -> None:
        lifeline, channel = (socket.socket(fileno=number) for number in descriptors[:2])
        stderr, marker, server = descriptors[2], Marker(descriptors[3]), os.getpid()
        _import_lean(role.setup.partition(":")[0])
        with channel, marker.file, os.fdopen(stderr, "w") as errors, contextlib.ExitStack() as undo:
            undo.callback(lifeline.close)
            try:
                with temporary_space():
                    folder = tempfile.mkdtemp(prefix="graphwright-", dir=temporary)
                undo.callback(os.rmdir, folder)
                pid = os.fork()
            except LimitError as error:  # Standard error is a file on the same full disk.
                with contextlib.suppress(ConnectionError):
                    Channel(channel).send(child.Reply(error=error))
                return
            except OSError as error:
                print(error, file=errors)
                return
            undo.pop_all()
            self._children[lifeline] = Forked(pid, folder)
            if not pid:
                self._become_child(role, server, channel, marker, stderr, folder)
        self._poller.register(lifeline, select.POLLIN)
        _tell(lifeline, self._children[lifeline])

    def _become_child(
        self,
        role: Role,
        server: int,
        channel: socket.socket,
        marker: Marker,
        stderr: int,
        folder: str,
    ) -> NoReturn:
        try:
            os.dup2(stderr, sys.stderr.fileno())
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for end in (self._requests, self._signals, self._wakeup, *self._children):
                end.close()
            Path("/proc/self/comm").write_text(role.name)
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            if os.getppid() == server:
                child.serve(role, Channel(channel), marker)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _reap(self, flags: int) -> None:
        for lifeline, forked in list(self._children.items()):
            pid, status = os.waitpid(forked.pid, flags)
            if pid:
                del self._children[lifeline]
                shutil.rmtree(forked.folder, ignore_errors=True)
                _tell(lifeline, os.waitstatus_to_exitcode(status))
                with contextlib.suppress(KeyError):
                    self._poller.unregister(lifeline)
                lifeline.close()


def _tell(lifeline: socket.socket, news: Forked | int) -> None:
    with contextlib.suppress(ConnectionError):
        Channel(lifeline).send(news)


def _import_lean(name: str) -> None:
    if name in sys.modules:
        return
    sys.modules.update(dict.fromkeys(_NOT_PRELOADED))  # type: ignore[arg-type]
    gc.disable()  # What an import makes stays for good, and looking through it costs a second.
    importlib.import_module(name)
    gc.freeze()  # A child's collector would also copy each page that it looked at.
    gc.enable()
    for spared in _NOT_PRELOADED:
        del sys.modules[spared]


def main() -> NoReturn:
    descriptor, owner = map(int, sys.argv[1:])
    # These are inherited. Without SIGCHLD or SIGTERM, whoever waits for an exit would for ever.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _import_lean(_PRELOADED)
    requests = socket.socket(fileno=descriptor)
    requests.setblocking(True)
    server = _Server(requests)
    try:
        server.serve(owner)
    finally:
        server.stop_children()
    os._exit(0)  # Unloading TensorFlow takes a second.
