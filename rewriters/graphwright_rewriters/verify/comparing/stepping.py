"""The quick comparison of a job's step: a few consecutive ones, on ordinary batches."""

from __future__ import annotations

import time
from collections import Counter

from graphwright_rewriters.verify.comparing.comparison import Comparison
from graphwright_rewriters.verify.inputs.trials import NORMAL_TRIALS
from graphwright_rewriters.verify.inputs.values import Caution
from graphwright_rewriters.verify.judging.judge import Case
from graphwright_rewriters.verify.runtimes.executable import state_owner

_DEPLOYED_STEPS = 2


class StepComparison(Comparison):
    """Both models take each step from where the reference ended the last, so no error compounds."""

    def _run_trials(self) -> None:
        layouts = self._find_layouts()
        if not layouts:
            return
        self._run_samples(layouts[0])
        failures: Counter[Caution] = Counter()
        slowest = 0.0
        for number, index in enumerate(NORMAL_TRIALS):
            if number and self._is_out_of_time(slowest):
                break
            start = time.monotonic()
            if done := self._try_cautions(index, layouts[number % len(layouts)], failures):
                cases = self._counted(done)
                self._carry_on_from(cases[0])
                self._keep([cases] if number < _DEPLOYED_STEPS else [])
            slowest = max(slowest, time.monotonic() - start)
            if number + 1 == _DEPLOYED_STEPS and not self._unshown():
                self._start_deployed()
        if self._unshown():
            self._keep(self._run_mild(layouts))
        if not self._deployed:
            self._start_deployed()
        if self._deployed:
            self._deployed.finish()

    def _carry_on_from(self, case: Case) -> None:
        self._pair.state = {
            key: value
            for key, value in case.expected.items()
            if state_owner(key) and state_owner(key) not in self._pair.rewound
        }
