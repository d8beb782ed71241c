"""The last stages of tuning, in new processes: a play-off, and the winner beside the original."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from graphwright_protos.v1.report_pb2 import Aim, Candidate, Gain
from graphwright_rewriters.tune.candidates import Contender
from graphwright_rewriters.tune.heats import Race
from graphwright_rewriters.tune.timing import figures
from graphwright_rewriters.tune.timing.bench import (
    TURNS,
    Bench,
    OutOfTimeError,
    RunFailedError,
    Subject,
)
from graphwright_rewriters.tune.timing.figures import Record

_PLAY_OFF_ROUNDS, _CONFIRMING_ROUNDS, _OTHER_ROUNDS = 4, 8, 4
_LEAST_ROUNDS = 2
# A later finalist is seldom the simpler one, so it has to be this much better.
_MARGIN = 1.02
# With the other setting of oneDNN there are too few rounds to show a small loss beyond doubt.
_LEAST_OTHER_GAIN = 0.97
_IMPORT_SECONDS = 5

Records = Sequence[list[Record]]


@dataclass
class Decision:
    winner: Contender | None = None
    records: tuple[list[Record], list[Record]] = field(default_factory=lambda: ([], []))
    """Those of the original and of the winner, in fresh rounds."""
    notes: list[str] = field(default_factory=list)


def seconds_needed(race: Race) -> float:
    """About what deciding among the present finalists will take."""
    rounds = [_round_seconds(finalist.record) for finalist in race.finalists]
    return 3 * sum(rounds) * (len(rounds) > 1) + _seconds_to_confirm(race)


def _seconds_to_confirm(race: Race) -> float:
    assert race.original_record
    slowest = max((_round_seconds(finalist.record) for finalist in race.finalists), default=0)
    return 6 * (_round_seconds(race.original_record) + slowest) + _IMPORT_SECONDS


class Final:
    def __init__(
        self, race: Race, bench: Bench, progress: Callable[[str], None], *, may_keep_original: bool
    ) -> None:
        self._race, self._bench, self._progress = race, bench, progress
        self._aim: Aim.ValueType = race.standing.aim
        self._may_keep_original = may_keep_original

    def decide(self) -> Decision:
        for contender in self._ranked():
            decision = Decision(contender)
            try:
                if self._verified(contender) and not (flaw := self._flaw(contender, decision)):
                    return decision
            except RunFailedError as error:
                contender.row.status = Candidate.STATUS_FAILED
                contender.row.detail = f"In a fresh round, {error.subject.name} {error}."
            else:
                if contender.is_verified:
                    contender.row.detail = flaw
            self._race.withdraw(contender)
        return Decision()

    def _ranked(self) -> list[Contender]:
        """Neither a play-off nor a check may take the time that confirming needs."""
        race, spare = self._race, self._spare_seconds()
        may_check = spare > 2 * race.slowest_check
        finalists = [finalist for finalist in race.finalists if finalist.is_verified or may_check]
        spare -= 0 if all(finalist.is_verified for finalist in finalists) else race.slowest_check
        records: Records = [[] for _ in finalists]

        def scores() -> list[float]:
            gains = [f.row.gain for f in finalists]
            if records[0]:
                gains = [self._gain(records[0], own).times for own in records]
            return [gain / _MARGIN**place for place, gain in enumerate(gains)]

        def is_clear() -> bool:
            best = records[scores().index(max(scores()))]
            return all(self._gain(own, best).low > 1 for own in records if own is not best)

        if len(finalists) < 2:
            return finalists
        # One that fails here fails again when it is to be confirmed, and is then told so.
        with self._within(spare), contextlib.suppress(RunFailedError):
            subjects = [finalist.subject for finalist in finalists]
            self._rounds("play-off", subjects, records, _PLAY_OFF_ROUNDS, is_clear)
        by_score = dict(zip(finalists, scores(), strict=True))
        return sorted(finalists, key=lambda finalist: -by_score[finalist])

    def _verified(self, contender: Contender) -> bool:
        with self._within(self._spare_seconds()):
            self._race.verify(contender)
        return contender.is_verified

    def _flaw(self, contender: Contender, decision: Decision) -> str:
        """Why the original is to be preferred, if it is."""
        subjects, records = [self._race.original, contender.subject], decision.records
        has_other = self._may_keep_original and contender.deployment.runtime.may_use_onednn
        with self._within(self._seconds_left() * (0.7 if has_other else 1)):
            self._rounds(
                f"{contender.row.name}: confirming",
                *(subjects, records, _CONFIRMING_ROUNDS),
                lambda: not self._gain(*records).is_noise,
                traces=True,
            )
        if not self._may_keep_original:
            return ""
        if not records[0]:
            self._race.had_time = False
            return "There was no time to confirm it. Raise `max_seconds`."
        if (gain := self._gain(*records)).low <= 1:
            return f"In a fresh round its gain was {gain.times:.2f}, which does not stand out."
        by_input = figures.gains(*records).latencies if self._aim == Aim.AIM_LATENCY else []
        if any(gain.high < 1 for gain in by_input):
            return "In a fresh round it was slower than the original on one of the inputs."
        return self._flaw_with_other_setting(subjects, decision) if has_other else ""

    def _flaw_with_other_setting(self, subjects: list[Subject], decision: Decision) -> str:
        """Whoever loads the model may have oneDNN the other way."""
        has_onednn = not decision.records[0][0].start.has_onednn
        setting = f"oneDNN {'on' if has_onednn else 'off'}"
        records: Records = [[], []]
        with self._within(self._seconds_left()):
            self._rounds(
                f"{subjects[1].name}: confirming with {setting}",
                *(subjects, records, _OTHER_ROUNDS),
                lambda: not self._gain(*records).is_noise,
                has_onednn=has_onednn,
            )
        if not records[0]:
            decision.notes.append(f"There was no time to measure it with {setting}.")
            return ""
        outcome = f"With {setting} its gain is {self._gain(*records).times:.2f}."
        decision.notes.append(outcome)
        return outcome if self._gain(*records).times < _LEAST_OTHER_GAIN else ""

    def _rounds(
        self,
        title: str,
        subjects: Sequence[Subject],
        records: Records,
        most: int,
        is_clear: Callable[[], bool],
        *,
        has_onednn: bool | None = None,
        traces: bool = False,
    ) -> None:
        for done in range(most):
            self._bench.watch()
            self._progress(f"{title}, round {done + 1}")
            start = time.monotonic()
            self._bench.add_round(
                subjects, records, has_onednn=has_onednn, traces=traces and not done
            )
            is_last = done and time.monotonic() - start > self._bench.time_left
            if is_last or (done + 1 >= _LEAST_ROUNDS and is_clear()):
                return

    def _gain(self, old: Sequence[Record], new: Sequence[Record]) -> Gain:
        return figures.gain_at(self._aim, figures.gains(old, new))

    def _seconds_left(self) -> float:
        return self._bench.end - time.monotonic()

    def _spare_seconds(self) -> float:
        return self._seconds_left() - _seconds_to_confirm(self._race)

    @contextlib.contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        self._bench.deadline = time.monotonic() + seconds
        with contextlib.suppress(OutOfTimeError):
            yield


def _round_seconds(record: Record) -> float:
    turn = sum(sum(calls) for calls in record.turns[0].calls)
    return record.start.seconds + sum(record.start.first_calls[1:]) + (TURNS + 4) * turn
