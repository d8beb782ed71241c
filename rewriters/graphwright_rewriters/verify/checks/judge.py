"""Holds the second model's answers against the reference, and decides what a disagreement means."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Check
from graphwright_rewriters.runtimes.base import Request, Values
from graphwright_rewriters.runtimes.executable import state_owner
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.checks.evidence import Evidence
from graphwright_rewriters.verify.checks.noise import Noise, NoiseMeter
from graphwright_rewriters.verify.checks.races import find_races
from graphwright_rewriters.verify.checks.ties import Playback, Tape
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.policy import (
    Gap,
    Tolerance,
    distance,
    is_rounding,
    magnitudes,
    update_scales,
)
from graphwright_rewriters.verify.runs.cost import Cost
from graphwright_rewriters.verify.slices import SliceScales
from graphwright_rewriters.verify.verdicts import (
    DifferentError,
    FatalFailure,
    UnverifiableError,
    second_fails,
)

Answer = Values | RunError
Gaps = dict[str, Gap]
Replay = Callable[[Playback], Values | None]
"""Runs the second model again, with its near-ties falling as on a tape."""


@dataclass
class Case:
    """One request, with the reference's answer to it."""

    trial: Trial
    request: Request
    expected: Values
    seconds: float
    """How long another run of it may take."""
    cost: Cost = field(default_factory=Cost)
    noise: Noise = field(default_factory=Noise)
    measuring: Iterator[None] | None = None
    computed_in: np.dtype[Any] | None = None
    step_tape: Tape | None = None
    update_scales: dict[str, float] | None = None

    def answered(self, expected: Values) -> Case:
        """With another answer of the reference, about which nothing has been measured."""
        given = self.trial, self.request, expected, self.seconds, self.cost
        return Case(*given, computed_in=self.computed_in)

    @property
    def is_usual(self) -> bool:
        """Whether it counts among the trials, as those with one NaN or an empty input do not."""
        return not (self.trial.is_empty or self.trial.has_nan)


class Judge:
    def __init__(self, pair: Pair, check: Check, precision: np.dtype[Any] | None) -> None:
        self.pair, self.evidence = pair, Evidence()
        self.usual_scales: defaultdict[str, float] = defaultdict(float)
        """The scale of each output on ordinary inputs."""
        self.meter = NoiseMeter(pair.runners[0], precision)
        self._first = pair.sides[0]
        self._tolerance, self._keeps_difference = Tolerance.of(check), check.keep_difference
        self._slices: defaultdict[str, SliceScales] = defaultdict(SliceScales)

    def run_second(self, case: Case) -> Values:
        """Its answer, or a `RunError`. If it alone crashes or hangs, the check ends here."""
        pair = self.pair
        error = second_fails("", case.trial, output=case.request.outputs[0], runtime=pair.runtime)
        failure = FatalFailure.of(error, pair.title, keep_difference=self._keeps_difference)
        cost = Cost() if pair.entry.may_fail_elsewhere else case.cost
        with cost.watching(failure, case.seconds):
            return pair.second.run(case.request, case.seconds)

    def answer(self, case: Case) -> Values:
        """The second model's, where nothing can excuse a failure."""
        try:
            return self.run_second(case)
        except RunError as error:
            raise self.failure(case, error, self.pair.runtime) from None

    def mismatches(self, case: Case, actual: Values) -> Gaps:
        """What differs by more than the tolerance, and than the noise that is known so far."""
        return {name: gap for name, gap in self._gaps(case, actual).items() if gap.mismatch}

    def beyond_rounding(
        self, case: Case, actual: Values, runtime: str, replay: Replay | None = None
    ) -> Gaps:
        """What differs by more than the reference's own rounding. The rest becomes evidence.

        Among a step's millions of activations one is often tipped past zero. So with `replay`,
        that is looked into before the slower search for noise.
        """
        gaps = self._gaps(case, actual)
        if replay and self._tolerance.is_step and any(gap.mismatch for gap in gaps.values()):
            case.step_tape = case.step_tape or self.meter.tape_of_step(case.request, case.seconds)
            if self._agrees_on_replay(case, case.step_tape, replay):
                return {}
        for _ in self._measuring(case) if any(gap.mismatch for gap in gaps.values()) else ():
            gaps = self._gaps(case, actual)
            if not any(gap.mismatch for gap in gaps.values()):
                break
        self.evidence.add_gaps(runtime, case.trial, (g for g in gaps.values() if not g.mismatch))
        return {name: gap for name, gap in gaps.items() if gap.mismatch}

    def allowing_for(self, case: Case, original: Values) -> Case:
        """The case in a runtime that rounds in its own way, as it did in the first's `original`."""
        noise = Noise(dict(case.noise.by_output), dict(case.noise.by_value), case.noise.tape)
        for name in case.expected.keys() & original.keys():
            if is_rounding(case.expected[name], distance(case.expected[name], original[name])):
                noise.add(name, case.expected[name], original[name])
        return replace(case, noise=noise)

    def is_near_tie(self, case: Case, replay: Replay) -> bool:
        """Whether the second model agrees once its near-ties fall as the reference's did."""
        return self._agrees_on_replay(case, case.noise.tape, replay)

    def fails_by_rounding(self, case: Case, error: RunError, replay: Replay) -> bool:
        """Rounding may send the second model down a branch that fails, or lacks an output."""
        if error.is_exhausted or error.is_crash:
            return False
        for _ in self._measuring(case):
            pass
        is_swamped = case.noise.may_fail and not case.trial.is_ordinary
        return is_swamped or self.is_near_tie(case, replay)

    def _measuring(self, case: Case) -> Iterator[None]:
        """Each step learns more of the reference's noise, and of its near-ties."""
        if case.measuring is None:
            case.measuring = self.meter.measure(
                case.request, case.expected, case.noise, case.seconds, case.trial.is_ordinary
            )
        return case.measuring

    def _agrees_on_replay(self, case: Case, tape: Tape, replay: Replay) -> bool:
        answer = replay(Playback(tape)) if tape.records else None
        is_tie = answer is not None and not self.mismatches(case, answer)
        self.evidence.result.near_ties += is_tie
        return is_tie

    def failure(self, case: Case, error: RunError, runtime: str) -> Exception:
        """What it means that only the second model fails."""
        symptom = case.cost.symptom(error, error.waited or case.seconds)
        if not symptom:
            flag = "`check.max_seconds`" if error.timed_out else "`check.max_memory_bytes`"
            reason = f"The second model cannot be run within the budget: {error}. Raise {flag}."
            return UnverifiableError(reason, interrupted=True)
        if error.lacks_kernel and self.pair.is_lowered:
            return UnverifiableError(f"The program cannot be run here: {error}.")
        if self.pair.entry.may_fail_elsewhere:
            return UnverifiableError(f"The second model fails: {error}.")
        unset = self.pair.sides[1].unset
        cause = f". Nothing in its files gives a value to {quoted(unset)}" if unset else ""
        return second_fails(
            symptom + cause,
            case.trial,
            output=case.request.outputs[0],
            first_node=error.node_name or "",
            runtime=runtime,
        )

    def unsettled(self, case: Case, wrong: Gaps) -> str | None:
        """Why the first model has no one right answer for what differs, if that is so."""
        name = next(state_owner(key) or key for key in wrong)
        first = self.pair.runners[0]
        try:
            for _ in range(2):
                first.restart()
                if self.mismatches(case, first.run(case.request, case.seconds)):
                    return (
                        f"The first model gives another {name!r} each time that it runs. "
                        "Choose `outputs` that are deterministic."
                    )
        except RunError as error:
            return f"The first model fails only sometimes: {error}."
        if not self._settled(case, wrong):
            race = find_races(self._first, case.request.outputs)[0]
            return (
                f"{name!r} differs, but the first model does not order {race.other.name!r} against "
                f"the write {race.writer.name!r}, so it has no one right answer. Order them with a "
                "control edge."
            )
        return f"{name!r} differs, but {self.pair.doubts[0]}" if self.pair.doubts else None

    def difference(
        self, case: Case, wrong: Gaps, runtime: str, first_node: str = ""
    ) -> DifferentError:
        name = self._settled(case, wrong)[0]
        detail = wrong[name].mismatch
        return DifferentError(
            case.trial,
            output=state_owner(name) or name,
            detail=f"after the run, {detail}" if state_owner(name) else detail,
            first_node=first_node,
            runtime=runtime,
        )

    def sources(self, case: Case, key: str) -> list[Node]:
        """The first graph's nodes that give an output, or that write a variable."""
        first, owner = self._first, state_owner(key)
        if not owner:
            return [first.results[key].node]
        variable, loaded = first.graph.main.get(owner), first.loaded
        resources = loaded.effects.resources(Tensor(variable)) if variable else frozenset()
        needed = first.needed(case.request.outputs)
        return [
            n for n in loaded.writers if n in needed and loaded.effects.of(n).writes & resources
        ]

    def _settled(self, case: Case, wrong: Gaps) -> list[str]:
        """Of what differs, that which no race of the first model bears on."""
        races = find_races(self._first, case.request.outputs)
        racing = reach((race.other for race in races), Node.successors)
        return [key for key in wrong if not any(node in racing for node in self.sources(case, key))]

    def _slices_of(self, name: str) -> SliceScales | None:
        """In a step, a part of a gradient may be nothing but the rounding of a sum that cancels."""
        return None if self._tolerance.is_step and state_owner(name) else self._slices[name]

    def _gaps(self, case: Case, actual: Values) -> Gaps:
        has_writes = bool(case.request.written)
        runners = self.pair.runners[0], self.pair.second
        old, new = (runner.starting_values() if has_writes else {} for runner in runners)
        old = old | dict(case.request.state)
        # A variable that only one graph has must end as it began.
        expected = {key: value for key, value in new.items() if key in actual} | case.expected
        actual = {key: value for key, value in old.items() if key in expected} | actual
        if case.update_scales is None:
            kinds = self._first.loaded.variable_kinds
            of_keys = {key: kinds[o] for key in case.expected if (o := state_owner(key)) in kinds}
            case.update_scales = update_scales(of_keys, old, case.expected)
            for name, value in case.expected.items() if case.trial.is_ordinary else ():
                if is_float(value.dtype) and (slices := self._slices_of(name)):
                    slices.add(magnitudes(value, old.get(name)))
        gaps = {}
        for name, value in expected.items():
            if name in actual:
                slack = case.noise.slack(
                    name,
                    is_ordinary=case.trial.is_ordinary,
                    computed_in=case.computed_in,
                    slices=self._slices_of(name),
                )
                scale, start = self.usual_scales[name], old.get(name)
                scale = scale if start is None else case.update_scales.get(name, 0)
                gaps[name] = self._tolerance.gap(value, actual[name], scale, start, slack)
            elif not state_owner(name):
                gaps[name] = Gap("the second model gives no such value")
        return gaps
