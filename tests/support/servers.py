"""Real servers on loopback, in processes of their own."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families


class RunningServer(NamedTuple):
    address: str
    process: subprocess.Popen
    others: dict

    def metric(self, name, **labels):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.others['metrics']}/metrics") as page:
            samples = [
                s
                for family in text_string_to_metric_families(page.read().decode())
                for s in family.samples
            ]
        return sum(
            s.value
            for s in samples
            if s.name == f"graphwright_{name}" and labels.items() <= s.labels.items()
        )

    def workers(self):
        return descendants_named(self.process.pid, "gw-worker")

    def checkers(self):
        return descendants_named(self.process.pid, "gw-checker", "gw-onednn")


def descendants_named(pid, *names):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.name() in names)
    return found


@contextlib.contextmanager
def server_process(
    *flags, listen="127.0.0.1:0", inside=(), stderr=subprocess.DEVNULL, **environment
):
    command = [sys.executable, "-m", "graphwright", "serve", "--listen", listen, *map(str, flags)]
    defaults = {"GRAPHWRIGHT_WORKERS": "1", "GRAPHWRIGHT_METRICS_LISTEN": "127.0.0.1:0"}
    options = {"stderr": stderr, "env": os.environ | defaults | environment, "text": True}
    with subprocess.Popen([*inside, *command], stdout=subprocess.PIPE, **options) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Listening on "), line
            yield RunningServer(
                line.split()[2], process, dict(re.findall(r"\((\w+) on (\S+)\)", line))
            )
        finally:
            process.terminate()
            try:
                process.wait(120)
            finally:
                process.kill()  # One that does not stop fails its test, and holds up no other.


def wait_until(condition, seconds=60, pause=0.05):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition never held"
        time.sleep(pause)


@contextlib.contextmanager
def closed_port():
    """A loopback address that is reserved, and at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
