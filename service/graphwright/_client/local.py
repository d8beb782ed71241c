"""The backend that works on this machine, in processes that the caller can afford to lose."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Sequence

from graphwright._client.backend import Backend
from graphwright._transport.envelope import Envelope
from graphwright._workers.versions import require_supported_tensorflow
from graphwright._workers.worker import (
    SILENT,
    Caller,
    Worker,
    cut_budget,
    needs_checkers,
    quiet_cores,
    timing_of,
)
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.supervisor import Pool, finish
from graphwright_rewriters.support.plugins import Plugin, installed_plugins

# Each worker may hold gigabytes, so further threads wait their turn.
_workers = Pool(lambda: Worker(installed_plugins()), size=4)


class LocalBackend(Backend):
    def __init__(self, *, will_verify: bool = False, plugins: Sequence[Plugin] = ()) -> None:
        """TensorFlow is imported from now on, while the caller gathers its files."""
        require_supported_tensorflow()
        self._start, self.plugins = time.monotonic(), plugins
        if will_verify:
            sandbox.start_fork_servers()
        _workers.warm_up()

    def _call(self, request: Envelope, caller: Caller = SILENT) -> Envelope:
        if needs_checkers(request):
            sandbox.start_fork_servers()  # Those that a worker started would end with it.
        spent = time.monotonic() - self._start
        with quiet_cores(request, caller.watch), self._worker() as worker:
            if timing_of(request.head) is not None:
                start = time.monotonic()
                worker.wait_until_ready()
                # The caller's clock has run through any export and the import of TensorFlow.
                spent += time.monotonic() - start
                cut_budget(request, lambda budget: max(budget - spent, budget / 2))
            work = worker.answer(request, caller._replace(find_op=_callers_op))
            return finish(work, caller.tell)

    def _worker(self) -> contextlib.AbstractContextManager[Worker]:
        with_passes = [plugin for plugin in self.plugins if not plugin.is_only_for_keras]
        # A file's passes cannot be unloaded, and other calls have not asked for them.
        return Worker([*installed_plugins(), *with_passes]) if with_passes else _workers.borrowed()


def _callers_op(name: str) -> bytes | None:
    """The definition of a custom op that this process has loaded. Such an op never has to run."""
    registry = sys.modules.get("tensorflow.python.framework.op_def_registry")
    definition = registry and registry.get(name)
    return definition.SerializeToString() if definition else None
