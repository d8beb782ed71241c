"""Both models under default settings, and whose fault it is if the second fails there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.verify.deployed.jobs import (
    MODEL_SERVER,
    Answer,
    Job,
    Loader,
    Played,
    Run,
    Runtime,
)
from graphwright_rewriters.verify.runs.cost import Cost
from graphwright_rewriters.verify.runs.taps import Listener
from graphwright_rewriters.verify.verdicts import DifferentError

_XLA_IS_OFF = (
    "needs XLA, which TensorFlow Serving switches off unless it is started with "
    "--xla_cpu_compilation_enabled=true"
)


class Deployment:
    def __init__(
        self,
        title: str,
        first: Callable[[], Executable],
        second: Executable,
        budget: Callable[[], sandbox.Budget],
        *,
        may_need_xla: bool,
    ) -> None:
        self.second, self._first = second, functools.cache(first)
        self._title, self._budget, self._may_need_xla = title, budget, may_need_xla
        self.notes: dict[str, None] = {}

    def start_second(
        self,
        purpose: str,
        runtime: Runtime,
        loaders: Sequence[Loader],
        requests: Sequence[Request],
        listeners: Sequence[Listener | None] = (),
    ) -> Run:
        """The `purpose` tells these requests from the others that the model is given."""
        job = Job(f"{self._title}: {purpose}", self.second, loaders, requests, listeners)
        return Run(runtime, job, self._budget())

    def run_first(
        self, purpose: str, runtime: Runtime, loader: Loader, requests: Sequence[Request]
    ) -> tuple[list[Answer], Cost]:
        job = Job(f"{self._title} of the first: {purpose}", self._first(), [loader], requests)
        answers, cost = Run(runtime, job, self._budget()).result()
        return answers[loader], cost

    def with_xla_if_due(
        self, purpose: str, runtime: Runtime, requests: Sequence[Request], played: Played
    ) -> dict[Loader, list[Answer]]:
        """The answers. If the second model needs XLA, and may, a session has it after all."""
        answers = dict(played.answers)
        found = zip(requests, answers.get(Loader.SERVER, ()), strict=False)
        needy = [r for r, answer in found if isinstance(answer, RunError) and answer.needs_xla]
        if not needy:
            return answers
        if self._may_need_xla:
            self.notes[f"As asked, the result {_XLA_IS_OFF}."] = None
        else:
            (original,), _ = self.run_first("XLA", runtime, Loader.SERVER, needy[:1])
            if not isinstance(original, RunError):
                raise DifferentError(detail=f"only the second {_XLA_IS_OFF}", runtime=MODEL_SERVER)
            self.notes[f"The second model {_XLA_IS_OFF}. The first fails without it too."] = None
        del answers[Loader.SERVER]
        again = self.start_second(purpose, runtime, [Loader.SESSION], requests).result()
        return again.answers | answers
