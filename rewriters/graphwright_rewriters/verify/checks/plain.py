"""The comparison that every trial gets: the second model as it is written, or its program."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Protocol

from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.corert import CoreRT
from graphwright_rewriters.runtimes.reference import Reference, SessionRunner
from graphwright_rewriters.verify.checks.first_difference import first_node_apart
from graphwright_rewriters.verify.checks.judge import Case, Gaps, Judge
from graphwright_rewriters.verify.checks.ties import Playback
from graphwright_rewriters.verify.runs.lowered import ProgramRunner
from graphwright_rewriters.verify.runs.taps import TappedRunner
from graphwright_rewriters.verify.state.side import Side, Values
from graphwright_rewriters.verify.verdicts import UnverifiableError


class TrialCheck(Protocol):
    runtime: str

    def compare(self, case: Case) -> None: ...


class PlainCheck:
    def __init__(
        self, judge: Judge, sides: tuple[Side, Side], runners: tuple[SessionRunner, SessionRunner]
    ) -> None:
        self._judge, self._sides, self._runners = judge, sides, runners
        self._is_program = isinstance(runners[1], ProgramRunner)
        self.runtime = CoreRT.name if self._is_program else Reference.name

    def compare(self, case: Case) -> None:
        """Add to the evidence, or raise if the models differ or nothing can be said."""
        try:
            actual = self._judge.run_second(case, self.runtime)
        except RunError as error:
            if self._judge.fails_by_rounding(case, error, partial(self._replay, case)):
                return
            raise self._judge.failure(case, error, self.runtime) from None
        is_random = any(runner.executable.is_random for runner in self._runners)
        if is_random and self._judge.mismatches(case, actual):
            self._compare_from_first_draws(case)
        else:
            self._weigh(case, actual)

    def _compare_from_first_draws(self, case: Case) -> None:
        """Only a new session's draws can be had again, as weighing a difference needs."""
        first = self._runners[0]
        try:
            self._restart()
            case.expected, actual = (
                first.run(case.request, case.seconds),
                self._judge.answer(case, self.runtime),
            )
            later = Case(
                case.trial, case.request, first.run(case.request, case.seconds), case.seconds
            )
        except RunError as error:
            raise UnverifiableError(f"The first model fails only sometimes: {error}.") from None
        restarts = case.request.written and any(r.restarts_after_writes for r in self._runners)
        drifts = not (self._is_program or restarts or self._judge.mismatches(case, actual))
        wrong = (
            self._judge.mismatches(later, self._judge.answer(case, self.runtime)) if drifts else {}
        )
        if wrong:
            self._refuse(case, wrong)
        self._weigh(case, actual)
        self._restart()

    def _weigh(self, case: Case, actual: Values) -> None:
        judge = self._judge
        replay = partial(self._replay, case)
        wrong = judge.beyond_rounding(case, actual, self.runtime, replay)
        if wrong and not judge.is_near_tie(case, replay):
            self._refuse(case, wrong)
        # Where the first model's own rounding swamps an extreme trial, that trial shows nothing.
        is_clear = wrong or case.trial.is_ordinary or not case.noise.by_output
        if is_clear and not case.trial.is_empty:
            judge.evidence.add_run(case.request.outputs, case.expected)

    def _refuse(self, case: Case, wrong: Gaps) -> None:
        if reason := self._judge.unsettled(case, wrong):
            raise UnverifiableError(reason)
        roots = [node for key in wrong for node in self._judge.sources(case, key)]
        found = ""
        if not self._is_program:
            found = first_node_apart(self._sides, self._runners, case.request, roots, case.seconds)
        raise self._judge.difference(
            case, wrong, self.runtime, found or "".join(n.name for n in roots[:1])
        )

    def _replay(self, case: Case, playback: Playback) -> Values | None:
        if self._is_program:
            return None
        try:
            self._tapped.listener = playback
            try:
                return self._tapped.run(case.request, case.seconds)
            finally:
                self._tapped.restart()
        except RunError:
            return None

    @cached_property
    def _tapped(self) -> TappedRunner:
        second = self._runners[1]
        return TappedRunner(second.executable, second.settings)

    def _restart(self) -> None:
        for runner in self._runners:
            runner.restart()
