"""The first model in the reference runtime, whose answers the second is held to."""

from __future__ import annotations

import math
import time

from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Request, Values
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.runs.cost import LEAST_HANG_SECONDS, Cost

_MAX_TIMEOUTS = 2
_MEMORY_SECONDS = 0.02


class Baseline:
    """Made-up inputs may not suit the model, so a run that fails is only remembered."""

    def __init__(
        self, runner: SessionRunner, title: str, seconds: float, *, may_loop: bool
    ) -> None:
        """With `may_loop`, some inputs may keep a loop going for ever."""
        self.runner = runner
        self.failure: RunError | None = None
        """The most telling error so far, of a run that was required."""
        self.last_error = ""
        self.has_crashed = False
        self.slowest_run = 0.0
        self._seconds, self._may_loop = seconds, may_loop
        self._timeouts, self._title = 0, title
        self._cost, self._measured_at = Cost(), -math.inf

    @property
    def keeps_timing_out(self) -> bool:
        return self._timeouts >= _MAX_TIMEOUTS

    @property
    def patience(self) -> float:
        """The seconds to give the second model for what the first has answered."""
        return max(self._seconds / 4, 50 * self.slowest_run, LEAST_HANG_SECONDS)

    def cost(self) -> Cost:
        """Asking for the memory takes longer than a small model's run, so not each run does."""
        if (now := time.monotonic()) > self._measured_at + _MEMORY_SECONDS:
            self._cost, self._measured_at = Cost.of(0), now
        return self._cost._replace(seconds=self.slowest_run)

    def answer(
        self, request: Request, *, is_required: bool, may_hang: bool = False
    ) -> Values | None:
        is_timed = self.slowest_run and (self._may_loop or may_hang)
        patience = max(1, 20 * self.slowest_run) if is_timed else self._seconds / 3
        start = time.monotonic()
        try:
            values = self._run(request, max(patience, 0.01), may_hang)
        except RunError as error:
            is_limit = error.lacks_kernel or (error.is_exhausted and not error.timed_out)
            if is_required and (self.failure is None or is_limit):
                self.failure = error
            self.last_error = str(error)
            self._timeouts += error.timed_out
            return None
        self.slowest_run = max(self.slowest_run, time.monotonic() - start)
        return values

    def _run(self, request: Request, seconds: float, is_doubtful: bool) -> Values:
        """Each crash costs a new process, so it counts for all the requests that are like it."""
        step = self._title, "first", *request.outputs, request.may_crash, is_doubtful
        try:
            with sandbox.survivable(step):
                return self.runner.run(request, seconds)
        except sandbox.CrashedError:
            self.has_crashed = True
            raise RunError.crash() from None
