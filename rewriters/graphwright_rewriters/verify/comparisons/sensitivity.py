"""Finding the weights that have to stay in float for the rest to fit a budget."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Collection, Mapping, Sequence

from graphwright_protos.v1.report_pb2 import OutputError, Verification
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.accuracy import Errors
from graphwright_rewriters.verify.comparisons.measured import Measurement, breakage, outputs_of
from graphwright_rewriters.verify.comparisons.variants import Opener
from graphwright_rewriters.verify.runs.generators import ForcedRunner

# The result is held to the budget in other runtimes too, which round in their own ways.
_MARGIN = 0.99
_SHARE_OF_TIME = 0.6


class SensitivitySearch(Measurement):
    """The second model is the exact one."""

    def _run_trials(self) -> None:
        self._gather_cases()
        search, self._cases = self._effort.search, self._from_first_draws(self._cases)
        assert search
        self._pair.restart()
        opener, kept = search.variants.opener(self._pair), set(search.kept)
        sizes = {label: n for label, n in search.variants.sizes.items() if label not in kept}
        start = time.monotonic()
        if self._cases and not self._fits(opener, sizes):
            search.kept += self._to_keep(opener, sizes, time.monotonic() - start)

    def _to_keep(self, opener: Opener, sizes: Mapping[str, int], seconds_a_run: float) -> list[str]:
        """Errors add up in squares, so those with the most for their size are the best to keep."""
        runs = _SHARE_OF_TIME * self._time_left() / seconds_a_run - math.log2(len(sizes) + 1)
        harm = self._harms(opener, sorted(sizes, key=sizes.__getitem__), int(runs))
        ranked = sorted(sizes, key=lambda label: -(harm[label] ** 2) / sizes[label])
        counts = range(1, len(ranked))
        count = 1 + bisect.bisect_left(counts, True, key=lambda n: self._fits(opener, ranked[n:]))
        kept, rounded = ranked[:count], ranked[count:]
        # The last to be kept may have made room for some that came before it.
        for label in reversed(kept[:-1]):
            if self._time_left() > 4 * seconds_a_run and self._fits(opener, [*rounded, label]):
                rounded.append(label)
                kept.remove(label)
        return sorted(kept, key=lambda label: -harm[label])

    def _conclude(self) -> Verification:
        result = self._evidence.result
        result.verdict = Verification.VERDICT_APPROXIMATE
        result.notes.extend(self._plan.notes)
        return result

    def _harms(self, opener: Opener, labels: Sequence[str], runs: int) -> dict[str, float]:
        """The error that each makes alone. If time is short, neighbours share a run."""
        size = max(math.ceil(len(labels) / max(runs, 2)), 1)
        if size > 1:
            self._plan.notes.append(
                f"To save time, weights were ranked {size} at a time. Raising `check.max_seconds` "
                "may keep fewer in float."
            )
        harm: dict[str, float] = {}
        for start in range(0, len(labels), size):
            errors = self._errors_with(opener, group := labels[start : start + size])
            shares = (max(e.rms_relative_error, e.max_relative_error) for e in errors or ())
            harm |= dict.fromkeys(group, math.inf if errors is None else max(shares, default=0))
        return harm

    def _fits(self, opener: Opener, rounded: Collection[str]) -> bool:
        allowance = self._allowance._replace(max_error=_MARGIN * self._allowance.max_error)
        errors = self._errors_with(opener, rounded)
        return errors is not None and not any(map(allowance.excess, errors))

    def _errors_with(self, opener: Opener, rounded: Collection[str]) -> list[OutputError] | None:
        """None if the model then breaks."""
        errors, runner = Errors(), opener(rounded)
        if self._generates and isinstance(runner, SessionRunner):
            runner = ForcedRunner(runner.executable, runner.settings)
        try:
            for case in self._cases:
                if isinstance(runner, ForcedRunner):
                    expected, answer = self._follow(runner, case)
                else:
                    expected, answer = outputs_of(case), runner.run(case.request, case.seconds)
                if any(breakage(value, answer.get(name)) for name, value in expected.items()):
                    return None
                errors.add(expected, answer, is_sample=case.trial.is_sample)
                if self._pair.is_random:
                    runner.restart()
        except RunError:
            return None
        finally:
            runner.restart()
        return errors.by_output()
