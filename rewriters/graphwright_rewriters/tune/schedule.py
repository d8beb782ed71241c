"""How a search shares its time between candidates, checks and the selection. All is in seconds."""

from __future__ import annotations

from dataclasses import dataclass

from graphwright_rewriters.tune.standings import Standings
from graphwright_rewriters.tune.timing.harness import TURNS, Harness
from graphwright_rewriters.tune.timing.stats import Record

# A check is cheap enough for candidates that are not in the lead, at this share of the budget.
_CHEAP_CHECK = 1 / 40
# From this share on, a check that is left until the end may find no time.
_COSTLY_CHECK = 1 / 8
# At most these shares of the budget are kept for the selection, before and after a candidate leads.
_EARLY_RESERVE, _RESERVE = 0.2, 0.45
# Lossy candidates gain far more than exact variants, which get this share of the time before them.
_EXACT_SHARE = 0.25
# To fit a budget takes a search and a measurement, so each gets this share of what is left.
_LOSSY_CHECK = 0.5
_LEAST_PATIENCE = 30
_IMPORT_SECONDS = 5


@dataclass
class Schedule:
    harness: Harness
    standings: Standings
    slowest_check: float = 0

    @property
    def has_cheap_checks(self) -> bool:
        return self.slowest_check < _CHEAP_CHECK * self.harness.seconds

    @property
    def has_costly_checks(self) -> bool:
        return self.to_verify(self.standings.original) > _COSTLY_CHECK * self.harness.seconds

    def patience(self) -> float:
        """How long a step may take before it is thought to hang."""
        seconds, start = self.harness.seconds, self.standings.original.start.seconds
        return min(max(seconds / 5, 10 * start, _LEAST_PATIENCE), seconds / 2)

    def would_delay_lossy(self, seconds: float) -> bool:
        """Whether an exact candidate that takes so long would overrun the share of its kind."""
        return self.harness.until_end - seconds < (1 - _EXACT_SHARE) * self.harness.seconds

    def for_exact(self) -> float:
        return self._before_selection(_RESERVE if self.standings.leader else _EARLY_RESERVE)

    def for_lossy(self) -> float:
        """Less is kept for the selection, since they come verified and win by far or not at all."""
        return self._before_selection(_EARLY_RESERVE)

    def for_lossy_check(self) -> float:
        return max(_LOSSY_CHECK * self.harness.until_deadline, 0.1)

    def to_verify(self, record: Record) -> float:
        """A generous guess. Most of a check goes to loading both models in each runtime."""
        starts = self.standings.original.start.seconds + record.start.seconds
        return max(2 * self.slowest_check, 3 * starts + _IMPORT_SECONDS)

    def to_confirm(self) -> float:
        slowest = max((_for_round(f.record) for f in self.standings.finalists), default=0)
        return 6 * (_for_round(self.standings.original) + slowest) + _IMPORT_SECONDS

    def _before_selection(self, most_share: float) -> float:
        rounds = [_for_round(finalist.record) for finalist in self.standings.finalists]
        reserve = 3 * sum(rounds) * (len(rounds) > 1) + self.to_confirm()
        if (leader := self.standings.leader) and not leader.is_verified:
            reserve += self.to_verify(leader.record)
        return self.harness.until_end - min(reserve, most_share * self.harness.seconds)


def _for_round(record: Record) -> float:
    turn = sum(sum(calls) for calls in record.turns[0].calls)
    return record.start.seconds + sum(record.start.first_calls[1:]) + (TURNS + 4) * turn
