import faulthandler
import os
import signal
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import hypothesis
import pytest

from graphwright import Client
from graphwright._cli.main import main
from tests.support.servers import server_process

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_unconfigure():
    """A hang on the way out, in a thread or an exit handler, is past pytest's own timeout."""
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)


@pytest.fixture
def interruptible():
    """A shell's background job ignores Ctrl-C, and its children would inherit that."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="session")
def server():
    """The address of a real `graphwright serve`."""
    with server_process() as running:
        yield running.address


@pytest.fixture
def client(server):
    with Client(server) as connected:
        yield connected


@pytest.fixture
def cli(capsys):
    """Runs a command, and gives its exit status and everything that it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return run
