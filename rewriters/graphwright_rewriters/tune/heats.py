"""The first stage of tuning: each candidate is built, and takes a few turns beside the best."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable

from graphwright_protos.errors import GraphwrightError, ModelsDifferError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Aim, Candidate, Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters import engine
from graphwright_rewriters.formats import Files
from graphwright_rewriters.isolation.supervisor import StoppedError
from graphwright_rewriters.options import Options
from graphwright_rewriters.tune import candidates
from graphwright_rewriters.tune.candidates import Built, Contender
from graphwright_rewriters.tune.measurements import Task
from graphwright_rewriters.tune.search_space import Idea, Standing
from graphwright_rewriters.tune.timing import figures
from graphwright_rewriters.tune.timing.bench import Bench, RunFailedError, Subject, Timer
from graphwright_rewriters.tune.timing.figures import Record
from graphwright_rewriters.verify.verdicts import not_verified

ORIGINAL = "the original"

# One process says little, so a candidate takes the lead only if it is this much better.
_AHEAD = 1.05
# Beside the best, a candidate is dropped under these gains, after one turn and after more.
_HOPELESS, _BEHIND = 0.5, 0.85
_TURNS = 6
_FINALISTS = 3
# A check is cheap enough for candidates that are not in the lead, at this share of the budget.
_CHEAP_CHECK = 1 / 40
_LEAST_PATIENCE = 30


class Race:
    def __init__(
        self,
        files: Files,
        options: Options,
        task: Task,
        bench: Bench,
        unchanged: Built | None,
        progress: Callable[[str], None],
    ) -> None:
        """Without `unchanged`, the original is only a yardstick, and the first candidate leads."""
        self._files, self._options, self.task, self._bench = files, options, task, bench
        self._unchanged, self._tell = unchanged, progress
        self.original = Subject(ORIGINAL, task.deployment)
        self.original_record: Record | None = None
        self.rows = [Candidate(name=ORIGINAL, status=Candidate.STATUS_LOST, gain=1)]
        self.finalists: list[Contender] = []
        self.leader: Contender | None = None
        """The best that is verified, if any beats the original."""
        self.had_time = False
        """Whether the budget was enough to try every idea, and to confirm the best."""
        self.errors: list[GraphwrightError] = []
        """Why candidates were no result."""
        leading = (next(iter(w.inputs.values())).shape[:1] for w in task.workloads if w.inputs)
        rows = sorted({size for sizes in leading for size in sizes})
        aim = Aim.Value(f"AIM_{options.aim.upper()}")
        self.standing = Standing(aim, rows, sum(map(len, files.values())))
        self._names = {unchanged.digest: ORIGINAL} if unchanged else {}
        self._timers: dict[str, tuple[Timer, contextlib.ExitStack]] = {}
        self.slowest_check = self._best_recipes_gain = 0.0

    def start(self) -> None:
        self._progress("timing the original")
        timer = self._timer_of(self.original)
        timer.trace()
        for _ in range(2):
            timer.take_turn()
        self.original_record = timer.record
        self.rows[0].timing.CopyFrom(figures.timing(ORIGINAL, [timer.record]))
        patience = max(self._bench.seconds / 5, 10 * timer.record.start.seconds, _LEAST_PATIENCE)
        self._bench.patience = min(patience, self._bench.seconds / 2)

    def close(self) -> None:
        for name in list(self._timers):
            self._retire(name)

    def enter(self, idea: Idea) -> None:
        """Give it a row, whatever becomes of it."""
        row = Candidate(name=idea.name, pipeline=idea.pipeline, status=Candidate.STATUS_SKIPPED)
        row.detail = idea.doubt or "The search ended before it was done."
        self.rows.append(row)
        try:
            if not idea.doubt:
                self._bench.watch()
                self._try(idea, row)
        except GraphwrightError as error:
            self.errors.append(error)
            row.status, row.detail = Candidate.STATUS_FAILED, str(error)
        except StoppedError as error:
            row.status, row.detail = Candidate.STATUS_FAILED, f"Building it {error}."
        except RunFailedError as error:
            culprit = "It" if error.subject.name == row.name else "The model beside it"
            row.status, row.detail = Candidate.STATUS_FAILED, f"{culprit} {error}."
            self.close()
        for name in self._timers.keys() - {ORIGINAL, self.leader and self.leader.row.name}:
            self._retire(name)

    def verify(self, contender: Contender) -> bool:
        row, bench, start = contender.row, self._bench, time.monotonic()
        if row.verification.trials:
            return contender.is_verified
        self._progress(f"{row.name}: verifying")
        allowed = max(0.9 * bench.time_left, 0.1)
        asked = candidates.verify_options(self._options, self.task, allowed)
        try:
            verdict = bench.apart(
                engine.verify, self._files, contender.built.files, asked, may_hang=False
            )
        except (StoppedError, GraphwrightError) as error:
            verdict = not_verified(f"The check ended early: {error}")
        self.slowest_check = max(self.slowest_check, time.monotonic() - start)
        row.verification.CopyFrom(verdict)
        if verdict.interrupted and verdict.seconds > allowed / 2:
            row.status = Candidate.STATUS_SKIPPED
            row.detail = "Time ran out while it was verified. Raise `max_seconds`."
        elif not contender.is_verified:
            row.status, row.detail = Candidate.STATUS_REJECTED, verdict.reason
            self.errors.append(_refusal(row))
        return contender.is_verified

    def withdraw(self, contender: Contender) -> None:
        """It has failed a later stage."""
        self.finalists = [finalist for finalist in self.finalists if finalist is not contender]
        least = _AHEAD if self._unchanged else 0
        fit = (f for f in self.finalists if f.is_verified and f.row.gain > least)
        self.leader = max(fit, key=lambda finalist: finalist.row.gain, default=None)

    def _progress(self, stage: str) -> None:
        best = self.leader and f" (best so far: {self.leader.row.name}, {self.leader.row.gain:.2f})"
        self._tell(stage + (best or ""))

    def _try(self, idea: Idea, row: Candidate) -> None:
        task, leader = self.task, self.leader
        self._progress(f"{row.name}: building")
        options = candidates.rewrite_options(self._options, task.outputs, idea.pipeline)
        built, deployment = self._bench.apart(
            candidates.build, self._files, options, task.workloads, task.in_session
        )
        fired = {step.name for step in built.report.passes if step.changes}
        self.standing.fired |= fired
        if idea.credits and idea.credits not in fired:
            row.detail = f"The pass {idea.credits} changed nothing."
            return
        if (twin := self._names.setdefault(built.digest, row.name)) != row.name:
            row.detail = f"It is the same as {twin}."
            return
        self._progress(f"{row.name}: timing")
        timer = self._timer_of(Subject(row.name, deployment))
        lead = self._take_turns(timer, row)
        row.verification.CopyFrom(not_verified("It could not win, so it was not checked."))
        contender = Contender(row, built, deployment, timer.record)
        if lead < _BEHIND:
            row.status, row.detail = Candidate.STATUS_DROPPED, ""
        else:
            is_cheap = self.slowest_check < _CHEAP_CHECK * self._bench.seconds
            if (lead > _AHEAD or is_cheap) and not self.verify(contender):
                return
            row.status, row.detail = Candidate.STATUS_LOST, ""
            self.leader = contender if lead > _AHEAD else leader
            self._admit(contender)
        if idea.recipe and row.gain > _AHEAD * self._best_recipes_gain:
            self._best_recipes_gain = row.gain
            self.standing.best = idea.recipe

    def _take_turns(self, timer: Timer, row: Candidate) -> float:
        """Fill in its figures, and give its gain over the best."""
        original = self._timer_of(self.original)
        best = self._timer_of(self.leader.subject) if self.leader else original
        may_lose = bool(self.leader or self._unchanged)
        for turn in range(_TURNS):
            for each in dict.fromkeys([timer, best, original]):
                each.take_turn()
            lead = self._gain(best, timer) if may_lose else math.inf
            if lead < (_BEHIND if turn else _HOPELESS):
                break
        row.timing.CopyFrom(figures.timing(row.name, [timer.record]))
        row.gain = self._gain(original, timer)
        return lead

    def _gain(self, old: Timer, new: Timer) -> float:
        return figures.gain_at(self.standing.aim, figures.gains([old.record], [new.record])).times

    def _admit(self, contender: Contender) -> None:
        entrants = [*self.finalists, contender]
        most = max(entrant.row.gain for entrant in entrants)
        close = [entrant for entrant in entrants if entrant.row.gain > _BEHIND * most]
        kept = {*sorted(close, key=lambda entrant: -entrant.row.gain)[:_FINALISTS], self.leader}
        # The first that is verified is the one to fall back on.
        kept.add(next((entrant for entrant in entrants if entrant.is_verified), None))
        self.finalists = [entrant for entrant in entrants if entrant in kept]

    def _timer_of(self, subject: Subject) -> Timer:
        if subject.name not in self._timers:
            stack = contextlib.ExitStack()
            self._timers[subject.name] = stack.enter_context(self._bench.timer(subject)), stack
        return self._timers[subject.name][0]

    def _retire(self, name: str) -> None:
        self._timers.pop(name)[1].close()


def _refusal(row: Candidate) -> GraphwrightError:
    message = f"No candidate was verified, so there is no result. Of {row.name}: {row.detail}"
    if row.verification.verdict == Verification.VERDICT_DIFFERENT:
        return ModelsDifferError(ErrorReason.MODELS_DIFFER, message, row.verification)
    return NotVerifiedError(ErrorReason.NOT_VERIFIED, message, row.verification)
