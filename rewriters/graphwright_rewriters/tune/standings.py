"""How the finalists stand, by their turns in the search and by any rounds since."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from graphwright_protos.v1.report_pb2 import Gain
from graphwright_rewriters.tune.candidates import Built, Finalist
from graphwright_rewriters.tune.timing import stats

ORIGINAL = "the original"
AHEAD = 1.05
"""One process says little, so two candidates within this ratio are about as good."""
BEHIND = 0.85
"""Under this gain over the best, a candidate is dropped."""

_FINALISTS = 3
# A later finalist is seldom the simpler one, so it has to be this much better.
_MARGIN = 1.02
# Under this gain in its start or its memory, a candidate pays for its latency with them.
_COSTLY = 0.9


@dataclass
class Standings:
    aim: str
    original: stats.Record
    """That of its process in the search."""
    finalists: list[Finalist] = field(default_factory=list)
    """In the order in which they came up."""
    rounds: list[dict[str, stats.Record]] = field(default_factory=list)
    leader: Finalist | None = None
    """The one beside which the search times the next."""

    def admit(self, finalist: Finalist, *, leads: bool) -> None:
        """It may push others out, or not stay itself."""
        self.leader = finalist if leads else self.leader
        entrants = self.finalists = [*self.finalists, finalist]
        most = max(entrant.row.gain for entrant in entrants)
        close = [entrant for entrant in entrants if entrant.row.gain > BEHIND * most]
        # A lossy one has yet to beat the best exact one.
        kept = {*self.ranked(close)[:_FINALISTS], self.leader, self.best_exact()}
        # The first that is verified, or else the first of all, is the one to fall back on.
        kept.add(max(entrants, key=lambda entrant: entrant.is_verified))
        self.finalists = [entrant for entrant in entrants if entrant in kept]

    def remove(self, built: Built) -> None:
        self.finalists = [finalist for finalist in self.finalists if finalist is not built]
        self.leader = None if self.leader is built else self.leader

    def beats_original(self, finalist: Finalist) -> bool:
        """Beyond noise. For latency, it may also be no slower, and start sooner or be smaller."""
        if not (pairs := stats.pairs_of(self.rounds, ORIGINAL, finalist.row.name)):
            return False
        gain = stats.gain(self.gains(finalist))
        others = [stats.gain(stats.ratios(aim, pairs)) for aim in ("start", "memory")]
        is_no_slower = self.aim == "latency" and gain.times >= 1 and gain.low > _COSTLY
        is_lighter = max(g.low for g in others) > AHEAD and min(g.times for g in others) > _COSTLY
        return gain.low > 1 or (is_no_slower and is_lighter)

    def gains(self, finalist: Finalist) -> list[float]:
        """Over the original, in each round that had both."""
        return stats.ratios(self.aim, stats.pairs_of(self.rounds, ORIGINAL, finalist.row.name))

    def ranked(self, finalists: Sequence[Finalist]) -> list[Finalist]:
        """The best first. One that is costly gives way to one that is about as quick and is not."""
        ranked = sorted(
            finalists, key=lambda f: -statistics.geometric_mean(self._scores(f, finalists[0]))
        )
        frugal = (f for f in ranked if not self.is_costly(f))
        first = next((f for f in frugal if self.lead(ranked[0], f).times < AHEAD), ranked[0])
        return list(dict.fromkeys([first, *ranked]))

    def is_costly(self, finalist: Finalist) -> bool:
        """Whether its latency comes with a later start or more memory than the original has."""
        pair = [(self.original, finalist.record)]
        gains = [*stats.ratios("start", pair), *stats.ratios("memory", pair)]
        return self.aim == "latency" and min(gains) < _COSTLY

    def is_beaten(self, finalist: Finalist, best: Finalist, rounds: int) -> bool:
        """Whether so many rounds in all could hardly put it ahead."""
        return stats.is_settled(self._scores(best, finalist), 1, 1 + rounds)

    def lead(self, finalist: Finalist, other: Finalist) -> Gain:
        return stats.gain(self._leads(finalist, other))

    def best_exact(self) -> Finalist | None:
        exact = [finalist for finalist in self.finalists if not finalist.is_lossy]
        return self.ranked(exact)[0] if exact else None

    def rival_of(self, finalist: Finalist) -> Finalist | None:
        """For a lossy one: the best exact one, unless it has beaten that beyond noise."""
        rival = self.best_exact() if finalist.is_lossy else None
        return rival if rival and self.lead(finalist, rival).low <= 1 else None

    def _leads(self, finalist: Finalist, other: Finalist) -> list[float]:
        """Its gain over the other in the search and in each round."""
        pairs = stats.pairs_of(self.rounds, other.row.name, finalist.row.name)
        return [finalist.row.gain / other.row.gain, *stats.ratios(self.aim, pairs)]

    def _scores(self, finalist: Finalist, other: Finalist) -> list[float]:
        place = self.finalists.index
        margin = _MARGIN ** (place(finalist) - place(other))
        return [gain / margin for gain in self._leads(finalist, other)]
