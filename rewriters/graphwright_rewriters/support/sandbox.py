"""Calls a function in another process, within a budget of time and memory.

A kernel cannot be interrupted, and TensorFlow and XLA abort on some graphs, so only a process that
can be killed keeps a budget. Importing TensorFlow takes seconds, so processes are kept for reuse.

TensorFlow decides on oneDNN as it is imported. A process here has it off, and keeps a partner of
its own that has it on.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import psutil

from graphwright_protos.errors import GraphwrightError
from graphwright_rewriters.support import memory

_Result = TypeVar("_Result")

_START_SECONDS = 300
# A process that stays this much above its idle size is replaced.
_MAX_GROWTH_BYTES = 1 << 30
# Waiting this long for an answer that nobody wants is still quicker than a new process.
_PATIENCE_SECONDS = 3
# A shorter budget does not begin until the partner has started.
_LONG_BUDGET_SECONDS = 60
_PRELOADED = "graphwright_rewriters.verify.graphs"
# TensorFlow imports these if it can, which is a third of its start.
_NOT_PRELOADED = ("keras", "tf_keras", "jax")
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
# No verdict may depend on how the caller has tuned these libraries, beyond their threads.
_CALLERS_SETTINGS = re.compile("TF_(?!NUM_)|XLA_|JAX_|ONEDNN_|DNNL_")


class Budget(NamedTuple):
    seconds: float
    memory_bytes: int


class StoppedError(Exception):
    """The call gave no result. The message completes the sentence "The check ..."."""


class CrashedError(StoppedError):
    """The process died."""


class FailedError(StoppedError):
    """The function raised an error of its own, which no budget would help."""


class _Line:
    """Pickles straight to and from a socket, so that a model's bytes are not copied on the way."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._reader = end.makefile("rb")

    def send(self, message: Any) -> None:
        self._socket.settimeout(None)
        with self._socket.makefile("wb") as writer:
            pickle.dump(message, writer, pickle.HIGHEST_PROTOCOL)

    def receive(self, seconds: float | None = None) -> Any:
        self._socket.settimeout(seconds)
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError:
            raise EOFError from None

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        environment = {k: v for k, v in os.environ.items() if not _CALLERS_SETTINGS.match(k)}
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "CUDA_VISIBLE_DEVICES": "-1",
            "JAX_PLATFORMS": "cpu",
            # Weights are copied several times, and with small pages a third of a check is faults.
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
            _ONEDNN: "1" if _is_checker else "0",
        }
        # Run with -m, this module would be loaded twice, and have two lists of processes.
        command = [sys.executable, "-P", "-c", f"import {__name__} as s; s.main()"]
        with theirs:
            self._child = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self.line = _Line(ours)

    def begin(self, budget: Budget) -> None:
        """Wait until it can take a call."""
        self.line.send(budget)
        self.line.receive(_START_SECONDS)

    def kill(self) -> None:
        """Its partner ends by itself, on finding that it is an orphan."""
        self._child.kill()
        self.line.close()

    def stop(self) -> None:
        self.kill()
        self._child.wait()

    def has_crashed(self) -> bool:
        """Whether it ended by a fault of its own, and was not killed for its memory."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._child.wait(_PATIENCE_SECONDS) not in (0, -signal.SIGKILL)
        return False


_idle: list[_Process] = []
_lock = threading.Lock()
_is_checker = False


class _Serving:
    """In a process that answers calls: its line, and the steps that have crashed this call."""

    line: _Line | None = None
    fatal_steps: frozenset[Hashable] = frozenset()


@contextlib.contextmanager
def survivable(step: Hashable) -> Iterator[None]:
    """If the process crashes here, the call starts again, and the step raises `CrashedError`."""
    if step in _Serving.fatal_steps:
        raise CrashedError("crashed")
    assert _Serving.line
    _Serving.line.send(("step", step))
    try:
        yield
    finally:
        _Serving.line.send(("step", None))


def warm_up() -> None:
    """Start a process now, so that it imports TensorFlow while the caller does other work."""
    with _lock:
        if not _idle:
            _idle.append(_Process())


def wait_until_warm() -> None:
    """Return once a process and its partner have started. If they cannot, the next call says so."""
    with contextlib.suppress(StoppedError):
        Call(Budget(_PATIENCE_SECONDS, 1 << 30), os.getpid).result()


class Call(Generic[_Result]):
    """`function(*arguments)`, under way in a checker. From a checker, it is in its partner."""

    def __init__(self, budget: Budget, function: Callable[..., _Result], *arguments: Any) -> None:
        self._budget, self._task = budget, (function, arguments)
        self._fatal_steps: frozenset[Hashable] = frozenset()
        with _lock:
            self._process = _idle.pop() if _idle else _Process()
        self._is_pending = True
        with self._watched():
            try:
                self._process.begin(budget)
            except (EOFError, ConnectionError):  # It has ended since its last call.
                self._process.stop()
                self._process = _Process()
                self._process.begin(budget)
            self._process.line.send((*self._task, self._fatal_steps))
        self._deadline = time.monotonic() + budget.seconds

    def result(self) -> _Result:
        """What the function returns, or its `GraphwrightError`, or a `StoppedError`."""
        with self._watched():
            kind, value = self._outcome()
        self._release(is_sound=kind != "stopped")
        if kind == "stopped":
            raise StoppedError(value)
        if kind == "failed":
            raise FailedError(value)
        if kind == "raised":
            raise value
        result: _Result = value
        return result

    def abandon(self) -> None:
        """Free the process, if the result has not been asked for."""
        if self._is_pending:
            self._deadline = min(self._deadline, time.monotonic() + _PATIENCE_SECONDS)
            with contextlib.suppress(StoppedError, GraphwrightError):
                self.result()

    def _outcome(self) -> tuple[str, Any]:
        step = None
        while True:
            try:
                kind, value = self._process.line.receive(self._time_left())
            except (EOFError, ConnectionError):
                if step is None or not self._process.has_crashed():
                    raise
                self._start_again(step)
                kind, value = "step", None
            if kind != "step":
                return kind, value
            step = value

    def _start_again(self, fatal_step: Hashable) -> None:
        self._fatal_steps |= {fatal_step}
        time_left = self._time_left()
        self._process.stop()
        self._process = _Process()
        self._process.begin(self._budget)
        self._process.line.send((*self._task, self._fatal_steps))
        self._deadline = time.monotonic() + time_left

    def _time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.01)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        seconds, memory_bytes = self._budget
        try:
            yield
        except TimeoutError:
            self._release(is_sound=False)
            raise StoppedError(f"took more than its {seconds:.3g} s") from None
        except (EOFError, ConnectionError):
            self._release(is_sound=False)
            raise CrashedError(
                f"crashed, or needed more than its {memory_bytes >> 20:,} MiB of memory"
            ) from None
        except BaseException:
            self._is_pending = False
            self._process.stop()
            raise

    def _release(self, *, is_sound: bool) -> None:
        process, self._is_pending = self._process, False
        if not is_sound:
            process.stop()
            process = _Process()  # It starts now, so that the next call need not wait.
        with _lock:
            _idle.append(process)


@atexit.register
def _stop_all() -> None:
    while _idle:
        _idle.pop().kill()


# A forked copy of this process must neither share nor stop its parent's processes.
os.register_at_fork(after_in_child=_idle.clear)


def import_lean(name: str) -> Any:
    """Import the first module of a process to need TensorFlow, without what that could spare."""
    sys.modules.update(dict.fromkeys(_NOT_PRELOADED))  # type: ignore[arg-type]
    gc.disable()  # What an import makes stays for good, and looking through it costs a second.
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for spared in _NOT_PRELOADED:
        del sys.modules[spared]
    return module


def _preload() -> None:
    global _is_checker
    _is_checker = os.environ[_ONEDNN] == "0"
    preloaded = import_lean(_PRELOADED)
    # Any sooner, it would take a core from the caller, who is importing TensorFlow too.
    if _is_checker:
        warm_up()
    preloaded.start_threads()


def _serve(line: _Line) -> None:
    _preload()
    _Serving.line = line
    process = psutil.Process()
    most_bytes = process.memory_info().rss + _MAX_GROWTH_BYTES
    with contextlib.suppress(EOFError, ConnectionError):
        while process.memory_info().rss <= most_bytes:
            budget = line.receive()
            if _is_checker and budget.seconds < _LONG_BUDGET_SECONDS:
                Call(Budget(_START_SECONDS, 1 << 30), os.getpid).result()
            line.send("ready")
            line.send(_answer(line, budget.memory_bytes))
            if process.memory_info().rss > most_bytes:
                # This takes a fraction of a second, where a new process takes several.
                gc.collect()
                memory.give_back()


def _answer(line: _Line, memory_bytes: int) -> tuple[str, Any]:
    function, arguments, _Serving.fatal_steps = line.receive()
    usage = psutil.Process().memory_info()
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    # Past this, an allocation fails, and TensorFlow reports that as an ordinary error.
    limit = getattr(usage, "data", usage.vms) + memory_bytes
    if ceiling == resource.RLIM_INFINITY or limit < ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))
    try:
        return "returned", function(*arguments)
    except GraphwrightError as error:
        return "raised", error
    except MemoryError:
        return "stopped", f"needed more than its {memory_bytes >> 20:,} MiB of memory"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "failed", f"failed with {error!r:.300} in {place.name}"
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    """The life of a process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_when_orphaned, args=[int(sys.argv[2])], daemon=True).start()
    _serve(_Line(socket.socket(fileno=int(sys.argv[1]))))
