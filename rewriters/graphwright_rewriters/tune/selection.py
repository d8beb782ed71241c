"""Ranking and selection among the finalists, in new processes, with the original as the control.

Loading is most of a round. So the first rounds serve both to rank the finalists and to confirm the
best, rounds stop once more would not change the choice, and loads that nobody times run together.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graphwright_protos.v1.report_pb2 import Candidate
from graphwright_rewriters.pipeline import Progress
from graphwright_rewriters.support import container
from graphwright_rewriters.tune.candidates import Finalist
from graphwright_rewriters.tune.search import GreedySearch
from graphwright_rewriters.tune.standings import AHEAD, ORIGINAL
from graphwright_rewriters.tune.timing import stats
from graphwright_rewriters.tune.timing.harness import Round, RunFailedError

_RANKING_ROUNDS, _CONFIRMING_ROUNDS, _OTHER_ROUNDS = 3, 8, 4
_LEAST_ROUNDS = 2
# With the other setting of oneDNN there are too few rounds to show a small loss beyond doubt.
_LEAST_OTHER_GAIN = 0.97
# While a model is loaded, and a check runs beside it, they take this many times what it then holds.
_PEAK_MEMORY = 5


@dataclass
class Selection:
    winner: Finalist | None = None
    pairs: stats.Pairs = ()
    """The records of the original and of the winner, in new processes."""
    notes: list[str] = field(default_factory=list)


class Selector:
    def __init__(self, search: GreedySearch, progress: Progress) -> None:
        self._search, self._harness, self._progress = search, search.harness, progress
        self._standings, self._schedule = search.standings, search.schedule
        self._rounds, self._gains = self._standings.rounds, self._standings.gains

    def select(self) -> Selection:
        search = self._search
        for finalist in self._ranked():
            selection, row = Selection(finalist), finalist.row
            try:
                flaw = self._confirm(finalist, selection) or self._verify(finalist, selection)
            except RunFailedError as error:
                row.status = Candidate.STATUS_FAILED
                flaw = f"In a fresh round, {error.name} {error}."
            if not flaw:
                return selection
            row.detail = flaw
            self._standings.remove(finalist)
            if search.should_repeat:
                break
        return Selection()

    def _ranked(self) -> list[Finalist]:
        """Neither ranking nor a check may take the time that confirming needs."""
        standings = self._standings
        spare = self._harness.until_end - self._schedule.to_confirm()
        ranked = [f for f in standings.finalists if f.is_verified or self._check_seconds(f) < spare]
        if len(ranked) < 2:
            return ranked or sorted(standings.finalists, key=self._check_seconds)[:1]
        ranked = standings.ranked(ranked)
        active = [f for f in ranked if standings.lead(ranked[0], f).low <= 1]
        if len(active) < 2:  # The others are only there to fall back on.
            return ranked
        spare -= max(map(self._check_seconds, active))
        # One that fails here fails again when it is to be confirmed, and is then told so.
        with self._harness.within(spare), contextlib.suppress(RunFailedError):
            for done in self._count("ranking the finalists", _RANKING_ROUNDS):
                self._add_round(active, has_original=done < _LEAST_ROUNDS)
                best, *others = standings.ranked(active)
                ranked = list(dict.fromkeys([best, *others, *ranked]))
                close = (f for f in others if not standings.is_beaten(f, best, _RANKING_ROUNDS))
                active = [best, *close]
                if len(active) < 2:
                    break
        return ranked

    def _confirm(self, finalist: Finalist, selection: Selection) -> str:
        """Why the original or an exact candidate is to be preferred, if one is."""
        search, standings, name = self._search, self._standings, finalist.row.name
        seconds = self._harness.until_end - self._check_seconds(finalist)
        # With little time, it is shared with the check.
        seconds = max(seconds, self._harness.until_end / 2)
        with self._harness.within(seconds * (0.7 if self._has_other_setting(finalist) else 1)):
            done = len(self._gains(finalist))
            rounds = self._count(f"{name}: confirming", _CONFIRMING_ROUNDS, done)
            while self._is_open(finalist) and next(rounds, None) is not None:
                rival = standings.rival_of(finalist)
                self._add_round([finalist, *filter(None, [rival])], has_original=True)
        selection.pairs = stats.pairs_of(self._rounds, ORIGINAL, name)
        if rival := standings.rival_of(finalist):
            return (
                f"Its gain over {rival.row.name}, which is exact, was "
                f"{standings.lead(finalist, rival).times:.2f}, and does not stand out."
            )
        if not search.unchanged:
            return ""
        if not selection.pairs:
            search.had_time = False
            return "There was no time to confirm it. Raise `max_seconds`."
        if not standings.beats_original(finalist):
            gain = stats.gain(self._gains(finalist))
            return f"In a fresh round its gain was {gain.times:.2f}, which does not stand out."
        by_input = stats.gains(selection.pairs).latencies if search.aim == "latency" else []
        if any(gain.high < 1 for gain in by_input):
            return "In a fresh round it was slower than the original on one of the inputs."
        return ""

    def _is_open(self, finalist: Finalist) -> bool:
        """Whether another round may confirm it."""
        if rival := self._standings.rival_of(finalist):
            return self._standings.lead(finalist, rival).times > AHEAD
        gains = self._gains(finalist)
        if len(gains) < _LEAST_ROUNDS:
            return True
        return stats.gain(gains).is_noise and not self._standings.beats_original(finalist)

    def _verify(self, finalist: Finalist, selection: Selection) -> str:
        """Check it, and time it with oneDNN the other way, as whoever loads it may have that."""
        search, harness = self._search, self._harness
        has_fallback = any(f.is_verified for f in self._standings.finalists if f is not finalist)
        with contextlib.ExitStack() as stack:
            early: list[Round] = []

            def load_meanwhile() -> None:
                if self._has_other_setting(finalist) and self._may_load_in_parallel([finalist]):
                    early.append(stack.enter_context(self._other_round(finalist, 0)))
                    early[0].load_in_parallel()

            reserve = self._schedule.to_confirm() * has_fallback
            with harness.within(harness.until_end - reserve):
                search.verify(finalist, load_meanwhile)
            if not finalist.is_verified:
                return finalist.row.detail or "There was no time to verify it. Raise `max_seconds`."
            if self._has_other_setting(finalist):
                return self._time_other_setting(finalist, selection, early)
        return ""

    def _time_other_setting(
        self, finalist: Finalist, selection: Selection, early: list[Round]
    ) -> str:
        name, gains = finalist.row.name, list[float]()
        setting = f"oneDNN {'off' if self._standings.original.start.has_onednn else 'on'}"
        usual = stats.scatter(self._gains(finalist))
        with self._harness.within(self._harness.until_end):
            for done in self._count(f"{name}: confirming with {setting}", _OTHER_ROUNDS):
                with early.pop() if early else self._other_round(finalist, done) as current:
                    if self._may_load_in_parallel([finalist]):
                        current.load_in_parallel()
                    current.run()
                pairs = stats.pairs_of([current.records], ORIGINAL, name)
                gains += stats.ratios(self._search.aim, pairs)
                if stats.is_settled(gains, _LEAST_OTHER_GAIN, _OTHER_ROUNDS, usual):
                    break
        if not gains:
            selection.notes.append(f"There was no time to measure it with {setting}.")
            return ""
        gain = statistics.geometric_mean(gains)
        selection.notes.append(outcome := f"With {setting} its gain is {gain:.2f}.")
        return outcome if gain < _LEAST_OTHER_GAIN else ""

    def _add_round(self, finalists: Sequence[Finalist], *, has_original: bool) -> None:
        models = [self._search.original] * has_original + [finalist.model for finalist in finalists]
        is_first = not self._rounds
        is_parallel = (is_first or not has_original) and self._may_load_in_parallel(finalists)
        with Round(self._harness, models, len(self._rounds)) as current:
            if is_parallel:
                current.load_in_parallel()
            current.run(traces=has_original and not self._gains(finalists[0]))
        if is_parallel and is_first:
            # In the search each of them started alone, so the times of that start stand in.
            alone = {f.row.name: f.record for f in finalists}
            alone[ORIGINAL] = self._standings.original
            for name, record in current.records.items():
                record.start = alone[name].start._replace(memory_bytes=record.start.memory_bytes)
        self._rounds.append(current.records)

    def _other_round(self, finalist: Finalist, number: int) -> Round:
        has_onednn = not self._standings.original.start.has_onednn
        return Round(self._harness, [self._search.original, finalist.model], number, has_onednn)

    def _count(self, title: str, most: int, done: int = 0) -> Iterator[int]:
        """Numbers for rounds, for as long as there is time for another like the last."""
        for number in range(done, most):
            self._harness.watch()
            self._progress(f"{title}, round {number + 1}")
            start = time.monotonic()
            yield number
            if number and time.monotonic() - start > self._harness.until_deadline:
                return

    def _check_seconds(self, finalist: Finalist) -> float:
        return 0 if finalist.is_verified else self._schedule.to_verify(finalist.record)

    def _has_other_setting(self, finalist: Finalist) -> bool:
        return bool(self._search.unchanged) and finalist.model.deployment.runtime.may_use_onednn

    def _may_load_in_parallel(self, finalists: Sequence[Finalist]) -> bool:
        records = [self._standings.original, *(finalist.record for finalist in finalists)]
        peak = _PEAK_MEMORY * sum(record.start.memory_bytes for record in records)
        has_room = container.usable_cores() > 1 and peak < container.free_memory()
        return has_room and self._search.aim != "start"
