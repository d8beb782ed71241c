"""The course of one comparison: find inputs on which the first model runs, then try both."""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters.analysis.precision import half_precision
from graphwright_rewriters.graph.marks import large_batch
from graphwright_rewriters.graph.tensors import numpy_dtype
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.edge_cases import emptied, enlarged, with_nan
from graphwright_rewriters.inputs.layout_search import PROBE_RESTRICTIONS, LayoutSearch
from graphwright_rewriters.inputs.layouts import Layout
from graphwright_rewriters.inputs.trials import (
    FEW_TRIALS,
    LONG_RUN,
    MILD_RUN,
    SHORT_RUN,
    Trial,
    TrialMaker,
    style_of,
)
from graphwright_rewriters.inputs.values import Restriction, Style, ValueMaker
from graphwright_rewriters.inputs.warm_up import carried_feeds
from graphwright_rewriters.isolation.sandbox import Budget
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.phrases import counted, quoted
from graphwright_rewriters.verify.checks.judge import Case, Judge
from graphwright_rewriters.verify.checks.nans import NanRule
from graphwright_rewriters.verify.checks.plain import PlainCheck
from graphwright_rewriters.verify.checks.races import lost_order
from graphwright_rewriters.verify.comparisons.variants import Search
from graphwright_rewriters.verify.deployed.blame import Measure
from graphwright_rewriters.verify.deployed.check import DeployedCheck
from graphwright_rewriters.verify.deployed.models import DeployedPair, Setting
from graphwright_rewriters.verify.deployed.staging import Staging
from graphwright_rewriters.verify.interface.plan import Group
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.terms import Terms
from graphwright_rewriters.verify.verdicts import (
    DifferentError,
    UnverifiableError,
    verdict_of,
)

UNBOUNDED_STYLES: Sequence[Style] = (Style.NON_FINITE, Style.HUGE)
_MIN_TRIALS = 3
_GROUPS_PROBED = 4
_GROUPS_EMPTIED = 4
# Given an empty input, some of these hand back memory that they never wrote.
_GRADIENTS_OF_WINDOWS = r"BackpropFilter|(Pool|Resize|LRN)\w*Grad"
_SHARE_FOR_SPARES = 0.15
"""Of the time. Each such run is repeated in the other runtimes."""
# The later styles seldom find what the first have not. By this many trials, this much CPU will do.
_ENOUGH = ((SHORT_RUN, 2.0), (8, 3.0))
_SLOW_TRIAL_SECONDS = 0.1
_WIDENED = (
    "The first model computes in {0}, so the tolerances are those of {0}, and large inputs were "
    "not tried."
)
_MAY_DROP_NAN = (
    "As asked, the result may give a number where the original gives NaN. NaN was compared only "
    "with the optimizers off."
)


@dataclass(frozen=True)
class Effort:
    """How much a comparison tries, and where."""

    trials: int
    settings: Sequence[Setting]
    staging: Staging
    budget: Budget
    terms: Terms
    search: Search | None


class Comparison:
    def __init__(self, pair: Pair, values: ValueMaker, check: Check, effort: Effort) -> None:
        self._pair, self._plan, self._check, self._effort = pair, pair.plan, check, effort
        self._seconds = effort.budget.seconds
        self._deadline = time.monotonic() + self._seconds
        self._maker = maker = TrialMaker(pair.plan.inputs, check, values, pair.entry.composites)
        self._inputs = inputs = maker.inputs
        self._has_inputs = bool(maker.free)
        self._samples = supplied.read_samples(inputs, check)
        # Given samples, the second model's warm-up requests may just have been made of them.
        sides = pair.sides[:1] if self._samples else pair.sides
        calls = [call for side in sides for call in side.loaded.warm_up_calls]
        self._carried = carried_feeds(calls, inputs)
        self._known_good = self._samples[0].values if self._samples else {}
        self.failed_samples: dict[str, str] = {}
        """By name, what to say of each that the first model fails on."""
        # A resized part of a sparse or ragged tensor would not make a sound whole.
        self._resizable = [] if maker.composites else maker.free
        self._untried = UNBOUNDED_STYLES if check.finite_only else ()
        self._computed_in = _half_precision(pair) if effort.terms.may_widen else None
        if self._computed_in is not None:
            self._untried = (*UNBOUNDED_STYLES, Style.LARGE)
            self._plan.notes.append(_WIDENED.format(self._computed_in.name))
        self._judge = Judge(pair, check, self._computed_in)
        self._compare_case: Callable[[Case], None] = PlainCheck(self._judge).compare
        self._evidence = self._judge.evidence
        self._evidence.fixed = pair.sides[0].fixed_outputs()
        self._cases: list[Case] = []
        """Those that are to be run as deployed."""
        self._deployed: DeployedCheck | None = None
        self._is_cut_short = False
        self.compared: set[str] = set()
        """The outputs that went through all the trials, once it has run."""
        self._nan_rule: NanRule | None = None
        if effort.terms.may_drop_nan:
            self._plan.notes.append(_MAY_DROP_NAN)
        else:
            pools_by_max = any(target.usage.is_max_pooled for target in inputs.values())
            self._nan_rule = NanRule(self._judge, pools_by_max=pools_by_max)

    def run(self) -> Verification:
        try:
            self._run_trials()
            self.compared = self._evidence.shown | self._evidence.empty
            return self._conclude()
        except (UnverifiableError, DifferentError) as error:
            runtimes = self._evidence.result.runtimes
            return verdict_of(error, runtimes, keep_difference=self._check.keep_difference)
        finally:
            if self._deployed:
                self._deployed.abandon()
            self._judge.meter.close()

    def _run_trials(self) -> None:
        layouts = self._find_layouts()
        if not layouts:
            return
        self._run_samples(layouts[0])
        made_up = self._run_made_up(layouts)
        wanted = 2 if self._pair.is_random else FEW_TRIALS
        self._keep(itertools.islice(made_up, wanted))
        if self._unshown():
            self._keep(self._run_mild(layouts))
        empties = emptied([case.trial for case in self._cases], self._resizable)
        self._add_cases_with_nan(self._effort.trials)
        self._cases += self._compare_on_empties(empties)
        self._keep(self._run_large_batches())
        # With oneDNN the runs are in another process, so the other trials go on meanwhile.
        self._start_deployed()
        try:
            for _ in made_up:
                pass
        except UnverifiableError:
            self._finish_deployed()  # A difference there would outrank this.
            raise
        self._finish_deployed()

    def _finish_deployed(self) -> None:
        if self._deployed:
            self._deployed.finish()

    def _find_layouts(self) -> list[Layout]:
        pair = self._pair
        groups = [group for group in self._plan.groups if group.required] or self._plan.groups
        probes = [functools.partial(pair.probe, group) for group in groups[:_GROUPS_PROBED]]
        if not self._known_good:
            carried = (Trial(feed.label, feed.values) for feed in self._carried[:_MIN_TRIALS])
            running = (t.inputs for t in carried if any(probe(t) is not None for probe in probes))
            self._known_good = next(running, {})
        search = LayoutSearch(self._maker, self._known_good, probes)
        layouts = search.best(
            pair.sides[0].graph,
            lambda: not pair.reference.keeps_timing_out and self._time_left() > self._seconds / 2,
            lambda: pair.reference.last_error,
        )
        self._judge.usual_scales = search.usual_scales
        if pair.is_random:
            pair.restart()
        return layouts

    def _run_samples(self, layout: Layout) -> None:
        feeds = sorted([*self._samples, *self._carried], key=lambda feed: feed.sample.is_spare)
        deadline = time.monotonic() + _SHARE_FOR_SPARES * self._seconds
        for number, feed in enumerate(feeds):
            label, values, sample = feed
            if sample.is_spare and time.monotonic() > deadline:
                self._plan.notes.append(
                    f"There was time for {number:,} of the samples' {len(feeds):,} runs. For more, "
                    "raise `check.max_seconds`."
                )
                return
            restrictions = (
                PROBE_RESTRICTIONS if len(values) < len(self._inputs) else PROBE_RESTRICTIONS[:1]
            )
            trials = (self._maker.completed(label, values, layout, c) for c in restrictions)
            trials = (replace(trial, is_sample=not sample.made_up) for trial in trials)
            compared = (self._compare(trial, self._plan.groups) for trial in trials)
            if done := next(filter(self._has_answer, compared), None):
                self._keep([self._counted(done)])
            else:
                error = self._pair.reference.last_error
                self.failed_samples[sample.name] = feed.refusal(error, self._inputs)
                place = self._pair.title and f" for {self._pair.title}"
                self._plan.notes.append(f"{label} was not used{place}: {error}.")

    def _has_answer(self, done: list[tuple[Group, Case]]) -> bool:
        """Whether the first model gave any of what its callers fetch."""
        return any(group.required or not self._plan.required for group, _ in done)

    def _run_made_up(self, layouts: list[Layout]) -> Iterator[list[Case]]:
        """Compares the models on one trial after another, and gives the cases of each."""
        # Without inputs, trials differ only in what random ops draw.
        count = (
            self._effort.trials if self._has_inputs else _MIN_TRIALS if self._pair.is_random else 1
        )
        failures: Counter[Restriction] = Counter()
        took: dict[int, float] = {}
        cpu_seconds = 0.0
        for index in range(count):
            if self._has_enough(cpu_seconds) or self._is_out_of_time(max(took.values(), default=0)):
                return
            number = index if index < len(layouts) else _next_layout(index, took)
            start, cpu_start = time.monotonic(), time.process_time()
            done = self._try_restrictions(index, layouts[number], failures)
            took[number] = time.monotonic() - start
            cpu_seconds += time.process_time() - cpu_start
            if done:
                yield self._counted(done)

    def _has_enough(self, cpu_seconds: float) -> bool:
        trials = self._evidence.result.trials
        is_spent = any(trials >= count and cpu_seconds > most for count, most in _ENOUGH)
        return is_spent and not self._unshown()

    def _try_restrictions(
        self, index: int, layout: Layout, failures: Counter[Restriction]
    ) -> list[tuple[Group, Case]]:
        """Make up one trial with more and more restriction, until each required group has run."""
        pending, done = self._plan.groups, list[tuple[Group, Case]]()
        if style_of(index) in self._untried:
            return done
        for restriction in Restriction if self._has_inputs else [Restriction.NONE]:
            if failures[restriction] >= 4 or (
                self._pair.reference.keeps_timing_out and not restriction
            ):
                continue
            trial = self._maker.made_up(index, layout, restriction, self._known_good)
            done += (compared := self._compare(trial, pending))
            # A restriction that has ever worked stays in use.
            failures[restriction] += -LONG_RUN if compared else 1
            finished = [group for group, _ in compared]
            pending = [group for group in pending if group.required and group not in finished]
            if not pending:
                break
        return done

    def _run_mild(self, layouts: list[Layout]) -> Iterator[list[Case]]:
        """Gives the cases of the few mild trials that show what the others have not."""
        for index in range(MILD_RUN if self._has_inputs else 0):
            missing = set(self._unshown()) & self._evidence.empty
            if not missing or self._time_left() < self._seconds / 2:
                return
            trial = self._maker.mild(index, layouts[index % len(layouts)], self._known_good)
            groups = [group for group in self._plan.groups if missing.intersection(group.outputs)]
            if done := self._compare(trial, groups):
                cases = self._counted(done)
                if not missing.isdisjoint(self._evidence.shown):
                    yield cases

    def _run_large_batches(self) -> Iterator[list[Case]]:
        """No other made-up trial reaches the form that a recurrent layer keeps for them."""
        rows, trials = large_batch(self._pair.sides[1].graph), [case.trial for case in self._cases]
        for trial in enlarged(trials, self._resizable, rows) if rows else ():
            has_time = self._time_left() > self._seconds / 2
            if has_time and (done := self._compare(trial, self._plan.groups)):
                yield self._counted(done)

    def _add_cases_with_nan(self, most: int) -> None:
        """They are for default settings, under which kernels are fused."""
        if self._pair.sides[1].loaded.is_written:
            self._cases += self._cases_with_nan(most)

    def _cases_with_nan(self, most: int) -> list[Case]:
        if not self._nan_rule or self._check.finite_only:
            return []
        trials, cases = [case.trial for case in self._cases], list[Case]()
        groups = [group for group in self._plan.groups if group.required]
        for choices in with_nan(
            trials, self._maker.free, most, may_add_rows=not self._maker.composites
        ):
            for group in groups:
                found = (self._case(trial, group, is_doubtful=True) for trial in choices)
                cases += itertools.islice(filter(None, found), 1)
        return cases

    def _compare_on_empties(self, trials: Iterable[Trial]) -> Iterator[Case]:
        """Gives the cases that the first model answers. Many kernels fail, hang or crash here."""
        pair, reference = self._pair, self._pair.reference
        if pair.runners[0].executable.has_op(_GRADIENTS_OF_WINDOWS):
            return
        groups = [group for group in self._plan.groups if group.required][:_GROUPS_EMPTIED]
        reference.has_crashed = False
        for trial, group in itertools.product(trials, groups):
            case = self._case(trial, group, is_doubtful=True)
            if reference.has_crashed:
                self._plan.notes.append("The first model crashes TensorFlow on an empty input.")
                return
            try:
                if case:
                    self._compare_case(case)
                    yield case
            except UnverifiableError:
                pair.restart()  # The first model has no one answer to it.

    def _compare(self, trial: Trial, groups: Sequence[Group]) -> list[tuple[Group, Case]]:
        """Compare the groups on which the first model runs, and return those."""
        done = []
        for group in groups:
            if case := self._case(trial, group):
                self._compare_case(case)
                done.append((group, case))
        return done

    def _case(self, trial: Trial, group: Group, *, is_doubtful: bool = False) -> Case | None:
        request = self._pair.request(group, trial)
        expected = self._pair.expect(group, request, is_doubtful=is_doubtful)
        if expected is None:
            return None
        reference = self._pair.reference
        seconds = max(min(self._time_left(), reference.patience), 0.1)
        cost = reference.cost()
        return Case(trial, request, expected, seconds, cost, computed_in=self._computed_in)

    def _counted(self, done: list[tuple[Group, Case]]) -> list[Case]:
        """Count a trial, and give its cases for the outputs that callers fetch."""
        self._evidence.add_trial(self._pair.runtime, done[0][1].trial)
        return [case for group, case in done if group.required]

    def _keep(self, trials: Iterator[list[Case]] | list[list[Case]]) -> None:
        self._cases += (case for cases in trials for case in cases)

    def _from_first_draws(self, cases: list[Case]) -> list[Case]:
        """The cases as a new session answers each."""
        pair, fresh = self._pair, []
        for case in cases if pair.is_random else ():
            pair.restart()
            expected = pair.reference.answer(case.request, is_required=False)
            pair.restart()
            fresh.append(case if expected is None else case.answered(expected))
        return fresh or cases

    def _start_deployed(self, measure: Measure | None = None) -> None:
        pair, effort, cases = self._pair, self._effort, self._cases
        if not pair.sides[1].loaded.is_written or not cases:
            return
        cases = self._from_first_draws(cases)
        models = DeployedPair(
            pair,
            effort.staging,
            lambda: effort.budget._replace(seconds=max(self._time_left(), 0.1)),
        )
        self._deployed = DeployedCheck(
            self._judge, models, cases, effort.settings, nan_rule=self._nan_rule, measure=measure
        )

    def _is_out_of_time(self, slowest_trial: float) -> bool:
        # Once they have started, half of the time is kept for the runs as deployed.
        reserve = self._seconds / 2 if self._deployed else 0
        if self._time_left() - reserve > 1.5 * slowest_trial:
            return False
        trials = self._evidence.result.trials
        note = f"The budget of time ran out after {counted(trials, 'trial')}."
        if trials >= _MIN_TRIALS or (self._deployed and trials):
            self._plan.notes.append(note)
        else:
            self._plan.gaps.append(f"{note} Raise it with `check.max_seconds`.")
            self._is_cut_short = True
        return True

    def _conclude(self) -> Verification:
        plan, result = self._plan, self._evidence.result
        # Outputs that ran apart here may be fetched together, as a loss and its training step are.
        for outputs in dict.fromkeys(
            map(tuple, [*(g.outputs for g in plan.groups), plan.required])
        ):
            plan.gaps += lost_order(*self._pair.sides, outputs)
        result.notes.extend(plan.notes)
        if self._check.finite_only:
            result.notes.append("Inputs that are huge or not finite were not tried.")
        if not plan.gaps and not self._unshown():
            return self._evidence.conclude(plan.required, has_inputs=self._has_inputs)
        failure = self._pair.reference.failure
        result.verdict = Verification.VERDICT_NOT_VERIFIED
        result.reason = plan.gaps[0] if plan.gaps else self._why_unshown()
        result.interrupted = self._is_cut_short or (
            not plan.gaps
            and (failure.is_exhausted or failure.is_crash if failure else not result.trials)
        )
        return result

    def _unshown(self) -> list[str]:
        """The outputs about which the trials so far prove nothing."""
        shown = self._evidence.shown
        missing = [name for name in self._plan.required if name not in shown]
        return missing or ([] if shown else self._plan.outputs)

    def _why_unshown(self) -> str:
        missing, failure = self._unshown(), self._pair.reference.failure
        advice = "Supply a real sample with `check.samples`, or shapes with `check.shapes`."
        if empty := [name for name in missing if name in self._evidence.empty]:
            return f"{quoted(empty)} was all NaN or empty in every trial. {advice}"
        if failure is None or failure.timed_out:
            advice += " For a slow model, raise `check.max_seconds`."
        elif failure.is_exhausted or failure.lacks_kernel:
            advice = "It needs more than `check.max_memory_bytes`, or a kernel that the CPU lacks."
        cause = f": {failure}" if failure else ""
        return f"The first model gave no {quoted(missing)} in any trial{cause}. {advice}"

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()


def _half_precision(pair: Pair) -> np.dtype[Any] | None:
    first = pair.sides[0]
    return numpy_dtype(half_precision(first.graph.with_bodies(first.needed(pair.plan.outputs))))


def _next_layout(index: int, took: dict[int, float]) -> int:
    """Once each has been tried, the quick layouts take turns."""
    quick = [number for number, seconds in took.items() if seconds < _SLOW_TRIAL_SECONDS]
    return quick[index % len(quick)] if quick else min(took, key=took.__getitem__)
