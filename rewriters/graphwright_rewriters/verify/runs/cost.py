"""Whether a crash, a hang or a lack of memory is the second model's own fault."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.verify.verdicts import FatalFailure

# A model hangs if it takes this many times as long as the first, and longer than a machine stalls.
_HANG_FACTOR = 20
LEAST_HANG_SECONDS = 2
# The first model needs little memory if the check has used at most this share of its budget.
_LITTLE_MEMORY = 0.25
# Past this share, a crash may be an allocation that failed.
_ROOMY = 0.5


class Cost(NamedTuple):
    """What the first model took to give its answer. By default, too much to blame the second."""

    seconds: float = math.inf
    memory_share: float = 1

    @classmethod
    def of(cls, seconds: float) -> Cost:
        """That of a run which has just ended in this process."""
        return cls(seconds, sandbox.memory_share())

    def symptom(self, error: RunError, waited: float) -> str:
        """How the second model alone fails. Empty if a larger budget might let it run."""
        if error.timed_out:
            return self._hang(waited)
        if error.is_exhausted:
            is_alone = self.memory_share <= _LITTLE_MEMORY
            return f"it runs out of memory, where the first needs little: {error}" * is_alone
        return str(error) if not error.is_crash or self.memory_share <= _ROOMY else ""

    def watching(
        self, failure: FatalFailure, seconds: float
    ) -> contextlib.AbstractContextManager[None]:
        """While the second model runs here, a crash or a hang ends the check with the `failure`."""
        if self.memory_share > _ROOMY:
            return contextlib.nullcontext()
        hang = self._hang(seconds)
        limit = with_grace(seconds) if hang else math.inf
        crashed, hung = (failure._replace(symptom=s) for s in ("it crashes the process", hang))
        return sandbox.decisive(crashed, hung, limit)

    def _hang(self, waited: float) -> str:
        if waited < max(LEAST_HANG_SECONDS, _HANG_FACTOR * self.seconds):
            return ""
        return f"it gives no answer in {waited:.3g} s, and the first takes {self.seconds:.2g} s"


def with_grace(seconds: float) -> float:
    """TensorFlow gets the chance to stop a run by itself, which costs no process."""
    return 1.05 * seconds + 0.2
