"""The comparison that every trial gets: the second model as it is written, or its program."""

from __future__ import annotations

from functools import cached_property, partial

from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Values
from graphwright_rewriters.verify.checks.first_difference import first_node_apart
from graphwright_rewriters.verify.checks.judge import Case, Gaps, Judge
from graphwright_rewriters.verify.checks.ties import Playback
from graphwright_rewriters.verify.runs.taps import TappedRunner
from graphwright_rewriters.verify.verdicts import UnverifiableError


class PlainCheck:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._pair = judge, judge.pair

    def compare(self, case: Case) -> None:
        """Add to the evidence, or raise if the models differ or nothing can be said."""
        try:
            actual = self._judge.run_second(case)
        except RunError as error:
            if self._judge.fails_by_rounding(case, error, partial(self._replay, case)):
                return
            raise self._judge.failure(case, error, self._pair.runtime) from None
        if self._pair.is_random and self._judge.mismatches(case, actual):
            self._compare_from_first_draws(case)
        else:
            self._weigh(case, actual)

    def _compare_from_first_draws(self, case: Case) -> None:
        """Only a new session's draws can be had again, as weighing a difference needs."""
        first = self._pair.runners[0]
        try:
            self._pair.restart()
            case.expected, actual = (
                first.run(case.request, case.seconds),
                self._judge.answer(case),
            )
            later = case.answered(first.run(case.request, case.seconds))
        except RunError as error:
            raise UnverifiableError(f"The first model fails only sometimes: {error}.") from None
        restarts = case.request.written and any(r.restarts_after_writes for r in self._pair.runners)
        drifts = not (self._pair.is_lowered or restarts or self._judge.mismatches(case, actual))
        wrong = self._judge.mismatches(later, self._judge.answer(case)) if drifts else {}
        if wrong:
            self._refuse(case, wrong)
        self._weigh(case, actual)
        self._pair.restart()

    def _weigh(self, case: Case, actual: Values) -> None:
        judge = self._judge
        replay = partial(self._replay, case)
        wrong = judge.beyond_rounding(case, actual, self._pair.runtime, replay)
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
        if not self._pair.is_lowered:
            found = first_node_apart(self._pair, case.request, roots, case.seconds)
        raise self._judge.difference(
            case, wrong, self._pair.runtime, found or "".join(n.name for n in roots[:1])
        )

    def _replay(self, case: Case, playback: Playback) -> Values | None:
        if self._pair.is_lowered:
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
        second = self._pair.runners[1]
        return TappedRunner(second.executable, second.settings)
