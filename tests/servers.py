"""Real servers on loopback, in processes of their own."""

import contextlib
import socket
import subprocess
import sys
from typing import NamedTuple


class RunningServer(NamedTuple):
    address: str
    process: subprocess.Popen


@contextlib.contextmanager
def server_process(*flags):
    command = [sys.executable, "-m", "graphwright", "serve", "--listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Listening on "), line
            yield RunningServer(line.split()[2], process)
        finally:
            process.terminate()


@contextlib.contextmanager
def closed_port():
    """A loopback address that is reserved, and at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
