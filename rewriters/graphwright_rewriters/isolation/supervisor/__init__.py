"""The one way to call a function in another process, which may crash, hang or keep its memory.

A kernel cannot be interrupted, and TensorFlow and XLA abort on some graphs, so whatever opens a
model runs in a `Process`. Importing TensorFlow takes seconds, so each is forked from a fork server
that has done that and nothing else.

    with Process(Role("gw-converter")) as process:  # Or `pool.borrowed()`, to use one again.
        content = process.call(convert, model, seconds=60)

A call gives the function's result, or raises its `GraphwrightError`, or else a `StoppedError`.
The function may use `child.tell`, `child.ask` and `child.mark`.

| Whoever asks | The other end |
| --- | --- |
| `pool` keeps processes, and replaces them | |
| `process` is the handle on one | `child` is its main loop |
| `fork_server` is the handle on a fork server | `fork_server_main` is its main loop |
"""

from graphwright_rewriters.isolation.supervisor.errors import (
    CrashedError,
    FailedError,
    MemoryLimitError,
    StartError,
    StoppedError,
    TimeLimitError,
)
from graphwright_rewriters.isolation.supervisor.fork_server import Environment, Role
from graphwright_rewriters.isolation.supervisor.pool import FairSemaphore, Pool
from graphwright_rewriters.isolation.supervisor.process import Process, Watch, finish, keep_waiting

__all__ = [
    "CrashedError",
    "Environment",
    "FailedError",
    "FairSemaphore",
    "MemoryLimitError",
    "Pool",
    "Process",
    "Role",
    "StartError",
    "StoppedError",
    "TimeLimitError",
    "Watch",
    "finish",
    "keep_waiting",
]
