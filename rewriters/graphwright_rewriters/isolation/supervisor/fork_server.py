"""The fork servers, as the processes that use them see them.

TensorFlow decides on oneDNN while its libraries are loaded, so there is one server with it off and
one with it on. Timing has its own, which are set up as a user's process is. A process hands those
that it knows to its children, which start none of their own.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import re
import select
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import IO, NamedTuple

from graphwright_rewriters.isolation.supervisor.channel import events
from graphwright_rewriters.support.disk_space import temporary_space

# A process that opens models gets no secret. And no result or verdict may depend on how the caller
# has tuned these libraries, beyond their threads.
_WITHHELD = re.compile("GRAPHWRIGHT_|TF_(?!NUM_)|XLA_|JAX_|ONEDNN_|DNNL_|GLIBC_TUNABLES")
_MAIN = f"from {__package__}.fork_server_main import main; main()"


class Environment(NamedTuple):
    """What a fork server's libraries are loaded with."""

    has_onednn: bool | None = False
    """None leaves it to TensorFlow, which goes by the processor."""
    is_stock: bool = False
    """Whether memory is allocated as in any process, and not in the way that suits large models."""


class Role(NamedTuple):
    """A kind of process."""

    name: str
    """What `ps` and `top` show."""
    setup: str = f"{__package__}.child:enter_own_folder"
    """`module:function`, which a new process calls first. The fork server imports the module, so
    that import must start no thread and run no op."""
    max_growth_bytes: int = sys.maxsize
    """Freed memory does not all go back to the system, so a pool replaces one that keeps more."""
    environment: Environment = Environment()
    keeps_stderr: bool = False


class ForkServer:
    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests
        """Each packet asks for one process, so that any number of processes can share it."""
        self.stderr: IO[bytes] | None = None
        """Only whoever started the server has this."""

    def close(self) -> None:
        self.requests.close()
        if self.stderr:
            self.stderr.close()

    def is_alive(self) -> bool:
        return not events(self.requests, 0) & select.POLLHUP

    def has_started(self, seconds: float) -> bool:
        """Whether its imports have ended, well or not. It sends one packet, which nobody takes."""
        return bool(events(self.requests, seconds))

    def fork(self, role: Role, descriptors: list[int]) -> None:
        """Ask for a process, with its lifeline, channel, standard error and marker."""
        with contextlib.suppress(ConnectionError):  # The channel then ends, as after any crash.
            request = pickle.dumps((role, tempfile.gettempdir()))
            socket.send_fds(self.requests, [request], descriptors)


_servers: dict[Environment, ForkServer] = {}
_started: list[subprocess.Popen[bytes]] = []
_lock = threading.Lock()


def running(environment: Environment) -> ForkServer:
    """The fork server, which starts now if there is none. This does not wait for it."""
    with _lock:
        if environment not in _servers or not _servers[environment].is_alive():
            _started[:] = [process for process in _started if process.poll() is None]
            with temporary_space():
                _servers[environment] = _start(environment)
        return _servers[environment]


def to_share() -> dict[Environment, socket.socket]:
    with _lock:
        return {environment: server.requests for environment, server in _servers.items()}


def adopt(shared: Mapping[Environment, socket.socket]) -> None:
    with _lock:
        _servers.update({environment: ForkServer(end) for environment, end in shared.items()})


def _variables(environment: Environment) -> dict[str, str]:
    variables = {k: v for k, v in os.environ.items() if not _WITHHELD.match(k)} | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "CUDA_VISIBLE_DEVICES": "-1",
        "JAX_PLATFORMS": "cpu",
        # NumPy would start threads as it is imported, and a fork is only safe without any.
        "OPENBLAS_NUM_THREADS": "1",
    }
    if environment.has_onednn is not None:
        variables["TF_ENABLE_ONEDNN_OPTS"] = str(int(environment.has_onednn))
    if not environment.is_stock:
        # With small pages, a third of the time spent on weights is faults.
        variables["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    return variables


def _start(environment: Environment) -> ForkServer:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    server = ForkServer(ours)
    server.stderr = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            env=_variables(environment),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=server.stderr,
            start_new_session=True,  # Ctrl-C is for the caller, who may want work to finish.
        )
    _started.append(process)
    return server


@atexit.register
def _stop_all() -> None:
    for process in _started:
        process.terminate()
    for process in _started:
        process.wait()
    while _servers:
        _servers.popitem()[1].close()


def _forget() -> None:
    """A forked copy of this process may outlive it, and so must not rely on its servers."""
    global _lock
    _lock = threading.Lock()
    _servers.clear()
    _started.clear()


os.register_at_fork(after_in_child=_forget)
