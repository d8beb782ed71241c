"""Greedy search: each candidate is built, and takes a few turns beside the best so far.

A check can cost as much as the rest of the search, so with a large model only the winner gets one.
If a leader then turns out to be wrong, what was built on it or dropped beside it says nothing. The
search is then run again, and verifies each candidate as it takes the lead.

With a budget, lossy candidates follow the exact ones. They share one exact base, which is verified
once, and each is measured as it is built.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator

from graphwright_protos.errors import (
    GraphwrightError,
    ModelsDifferError,
    NotVerifiedError,
    VerificationError,
)
from graphwright_protos.v1.report_pb2 import Candidate, Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters import engine
from graphwright_rewriters.formats import Files, IRKind, size_of
from graphwright_rewriters.isolation.supervisor import StoppedError, keep_waiting
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline import Progress
from graphwright_rewriters.tune import candidates, search_space
from graphwright_rewriters.tune.candidates import Build, Built, Finalist
from graphwright_rewriters.tune.schedule import Schedule
from graphwright_rewriters.tune.search_space import XLA_PASS, PresetConfig, Proposal, SearchState
from graphwright_rewriters.tune.standings import AHEAD, BEHIND, ORIGINAL, Standings
from graphwright_rewriters.tune.task import TimingTask
from graphwright_rewriters.tune.timing import stats
from graphwright_rewriters.tune.timing.deployments import Deployment
from graphwright_rewriters.tune.timing.harness import Harness, RunFailedError, TimedModel, Timer
from graphwright_rewriters.verify.verdicts import not_verified

# After one turn beside the best, a candidate is dropped under this gain.
_HOPELESS = 0.5
_TURNS = 6
_SMALL_MODEL_BYTES = 4 << 20


class GreedySearch:
    def __init__(
        self,
        files: Files,
        options: Options,
        task: TimingTask,
        harness: Harness,
        unchanged: Build | None,
        progress: Progress,
    ) -> None:
        """Without `unchanged`, the original is only a baseline, and the first candidate leads."""
        self._files, self._options, self._tell = files, options, progress
        self.task, self.harness, self.unchanged, self.aim = task, harness, unchanged, options.aim
        self.original = TimedModel(ORIGINAL, task.deployment)
        self.schedule = Schedule(harness, Standings(self.aim, stats.Record("")))
        self.errors: list[GraphwrightError] = []
        """Why candidates were no result."""
        self._timers: dict[str, Timer] = {}
        self._verdicts: dict[str, Verification] = {}
        self._verifies_at_once = not unchanged or size_of(files) < _SMALL_MODEL_BYTES
        has_lossy = options.check.has_budget and task.ir_kind is IRKind.GRAPH
        self._lossy_steps = search_space.lossy_steps(options) if has_lossy else []
        self._reset()

    def _reset(self) -> None:
        self.rows = [Candidate(name=ORIGINAL, status=Candidate.STATUS_LOST, gain=1)]
        self.standings = Standings(self.aim, self.schedule.standings.original)
        self.schedule.standings = self.standings
        self.had_time = False
        """Whether the budget was enough to try every proposal, and to confirm the best."""
        self.should_repeat = False
        """Whether a finalist has been rejected, and there is time for a search that knows it."""
        self._names = {self.unchanged.digest: ORIGINAL} if self.unchanged else {}
        self._best_config_gain = 0.0
        self._base: tuple[PresetConfig, Built] | None = None
        """The best exact candidate that lossy passes can follow."""
        leading = (next(iter(w.inputs.values())).shape for w in self.task.workloads if w.inputs)
        largest = {max(v.size for v in w.inputs.values()) for w in self.task.workloads if w.inputs}
        self._state = SearchState(
            self.aim,
            rows=sorted({size for shape in leading for size in shape[:1]}),
            model_bytes=size_of(self._files),
            target=self._options.target,
            input_elements=sorted(largest),
        )

    def run(self) -> None:
        """Once its time is up, the proposals that are left still get their rows."""
        self._verifies_at_once |= self.should_repeat
        self._reset()
        harness = self.harness
        harness.deadline = harness.end
        try:
            self._time_original()
            if self._lossy_steps:
                self._enter_with_lossy()
            else:
                for proposal in self._proposals():
                    self._enter(proposal, self.schedule.for_exact())
            self.had_time = harness.until_deadline > 0
        finally:
            self._close_timers()

    def verify(self, finalist: Built, meanwhile: Callable[[], None] = keep_waiting) -> bool:
        row, harness, start = finalist.row, self.harness, time.monotonic()
        allowed = max(0.9 * harness.until_deadline, 0.1)
        if (verdict := self._verdicts.get(finalist.build.digest)) is None:
            self._progress(f"{row.name}: verifying")
            asked = candidates.verify_options(self._options, self.task, allowed)
            models = self._files, finalist.build.files
            try:
                verdict = harness.call(
                    engine.verify, *models, asked, may_hang=False, meanwhile=meanwhile
                )
            except (StoppedError, GraphwrightError) as error:
                verdict = not_verified(f"The check ended early: {error}")
            self.schedule.slowest_check = max(self.schedule.slowest_check, time.monotonic() - start)
            self._verdicts[finalist.build.digest] = verdict
        row.verification.CopyFrom(verdict)
        if verdict.interrupted and verdict.seconds > allowed / 2:
            row.status = Candidate.STATUS_SKIPPED
            row.detail = "Time ran out while it was verified. Raise `max_seconds`."
        elif not finalist.is_verified:
            row.status, row.detail = Candidate.STATUS_REJECTED, verdict.reason
            self.errors.append(_refusal(row))
            has_time = harness.until_end > harness.seconds / 2
            self.should_repeat = has_time and not self._verifies_at_once
        return finalist.is_verified

    def best_so_far(self) -> Finalist | None:
        """For a search that is ended early: the best finalist that passes its check."""
        standings = self.standings
        ahead = [f for f in standings.finalists if f.row.gain > AHEAD or not self.unchanged]
        ahead = [finalist for finalist in ahead if not standings.rival_of(finalist)]
        ahead.sort(key=lambda finalist: (finalist is not standings.leader, -finalist.row.gain))
        with self.harness.within(self.harness.until_end):
            return next(filter(self.verify, ahead), None)
        return None

    def _proposals(self) -> Iterator[Proposal]:
        if self.task.ir_kind is IRKind.HLO:
            yield from search_space.for_hlo()
        elif self._options.form == Form.FORM_TFLITE:
            yield from search_space.for_litert(self._state)
        else:
            yield from [] if self.unchanged else [Proposal("frozen, and no more", "")]
            yield from search_space.for_tensorflow(self._state)

    def _time_original(self) -> None:
        self._progress("timing the original")
        timer = self._timers[ORIGINAL] = Timer(self.harness, self.original)
        self.standings.original = record = timer.record
        try:
            timer.load()
            timer.trace()
            for _ in range(2):
                timer.take_turn()
        finally:
            _add_timing(self.rows[0], record)
        self._learn_from(self.rows[0])
        self.harness.patience = self.schedule.patience()
        self._verifies_at_once |= self.schedule.has_costly_checks

    def _enter_with_lossy(self) -> None:
        """The exact candidates past their share of the time wait until no lossy one has gained."""
        waiting, slowest = list[Proposal](), 0.0
        for proposal in self._proposals():
            if self._base and self.schedule.would_delay_lossy(slowest) and not proposal.skip_reason:
                waiting.append(proposal)
            else:
                slowest = max(slowest, self._enter(proposal, self.schedule.for_exact()))
        self._enter_lossy()
        has_gained = (leader := self.standings.leader) and leader.is_lossy
        skip_reason = "Its time went to the lossy candidates." if has_gained else ""
        for proposal in waiting:
            self._enter(proposal._replace(skip_reason=skip_reason), self.schedule.for_exact())

    def _enter_lossy(self) -> None:
        """A measured error would hide a fault of another pass, so the base is verified first."""
        if not self._base:
            return
        config, base = self._base
        with self.harness.within(self.schedule.for_lossy()):
            self.verify(base)
        if base.row.status == Candidate.STATUS_REJECTED:
            self.standings.remove(base)
        slowest = 0.0
        for step in self._lossy_steps:
            seconds, skip_reason = self.schedule.for_lossy(), ""
            if not base.is_verified:
                skip_reason = f"Its exact base, {base.row.name}, was not shown to be equivalent."
            elif step.needs_samples and not self._options.check.samples:
                skip_reason = "It is calibrated on real inputs. Give some with `check.samples`."
            elif seconds < slowest:
                skip_reason = "There was no time left for it. Raise `max_seconds`."
            proposal = search_space.with_lossy(config, step, skip_reason)
            slowest = max(slowest, self._enter(proposal, seconds))

    def _enter(self, proposal: Proposal, seconds: float) -> float:
        """Give it a row, whatever becomes of it in that time. This says how long it took."""
        start = time.monotonic()
        with self.harness.within(seconds):
            self._add_row(proposal)
        return time.monotonic() - start

    def _add_row(self, proposal: Proposal) -> None:
        row = Candidate(name=proposal.name, pipeline=proposal.pipeline)
        row.status = Candidate.STATUS_SKIPPED
        row.detail = proposal.skip_reason or "The search ended before it was done."
        self.rows.append(row)
        try:
            if not proposal.skip_reason:
                self.harness.watch()
                self._try(proposal, row)
        except VerificationError as error:
            self.errors.append(error)
            row.status, row.detail = Candidate.STATUS_REJECTED, error.verification.reason
            row.verification.CopyFrom(error.verification)
        except GraphwrightError as error:
            self.errors.append(error)
            row.status, row.detail = Candidate.STATUS_FAILED, str(error)
        except StoppedError as error:
            row.status, row.detail = Candidate.STATUS_FAILED, f"Building it {error}."
        except RunFailedError as error:
            culprit = "It" if error.name == row.name else "The model beside it"
            row.status, row.detail = Candidate.STATUS_FAILED, f"{culprit} {error}."
            self._close_timers()
        except BaseException:
            self._close_timers()  # Any of them may be in the middle of a call.
            raise
        leader = self.standings.leader
        self._close_timers(ORIGINAL, leader.row.name if leader else "")

    def _try(self, proposal: Proposal, row: Candidate) -> None:
        build, deployment = self._build(proposal, row)
        fired = {step.name for step in build.report.passes if step.changes}
        self._state.fired |= fired
        if proposal.required_pass and proposal.required_pass not in fired:
            row.detail = f"The pass {proposal.required_pass} changed nothing."
            return
        if (twin := self._names.setdefault(build.digest, row.name)) != row.name:
            row.detail = f"It is the same as {twin}."
            self._offer_base(proposal.config, Built(row, build))
            return
        notes = (note for p in build.report.passes if p.name == XLA_PASS for note in p.notes)
        row.compiles_for_each_shape = any("each new shape" in note for note in notes)
        self._progress(f"{row.name}: timing")
        timer = self._timer_of(model := TimedModel(row.name, deployment))
        if proposal.config and self._state.has_xla:  # Only XLA's proposals ask where time goes.
            timer.trace()
        lead, finalist = self._take_turns(timer, row), Finalist(row, build, model, timer.record)
        if not finalist.is_lossy:
            row.verification.CopyFrom(not_verified("It did not win, so it was not checked."))
        if lead < BEHIND:
            row.status, row.detail = Candidate.STATUS_DROPPED, ""
        elif not self._admit(finalist, leads=lead > AHEAD):
            return
        self._offer_base(proposal.config, finalist)
        if proposal.config and row.gain > AHEAD * self._best_config_gain:
            self._best_config_gain, self._state.best = row.gain, proposal.config
            self._state.model_bytes = size_of(build.files)
            self._learn_from(row)

    def _build(self, proposal: Proposal, row: Candidate) -> tuple[Build, Deployment]:
        harness, given = self.harness, (self._files, self._options, proposal.pipeline, self.task)
        if not (proposal.base and self._base):
            self._progress(f"{row.name}: building")
            return harness.call(candidates.build, *given)
        self._progress(f"{row.name}: building and measuring")
        verdict, seconds = self._base[1].row.verification, self.schedule.for_lossy_check()
        build, deployment = harness.call(
            candidates.build_lossy, *given, verdict, seconds, may_hang=False
        )
        row.pipeline = f"{proposal.base.pipeline} {candidates.lossy_passes(build)}"
        if build.report.verification.verdict == Verification.VERDICT_APPROXIMATE:
            row.verification.CopyFrom(build.report.verification)
            self._verdicts[build.digest] = build.report.verification
        return build, deployment

    def _offer_base(self, config: PresetConfig | None, built: Built) -> None:
        is_better = not self._base or built.row.gain > AHEAD * self._base[1].row.gain
        if self._lossy_steps and config and config.takes_lossy_passes and is_better:
            self._base = config, built

    def _take_turns(self, timer: Timer, row: Candidate) -> float:
        """Fill in its figures, and give its gain over the best."""
        original, leader = self._timer_of(self.original), self.standings.leader
        best = self._timer_of(leader.model) if leader else original
        may_lose = bool(leader or self.unchanged)
        try:
            for turn in range(_TURNS):
                for each in dict.fromkeys([timer, best, original]):
                    each.take_turn()
                row.gain = self._gain(original, timer)
                lead = self._gain(best, timer) if may_lose else math.inf
                if lead < (BEHIND if turn else _HOPELESS):
                    break
        finally:
            _add_timing(row, timer.record)
        return lead

    def _admit(self, finalist: Finalist, *, leads: bool) -> bool:
        """False if it fails a check."""
        is_known = finalist.build.digest in self._verdicts
        is_checked = is_known or leads or self.schedule.has_cheap_checks
        if self._verifies_at_once and is_checked and not self.verify(finalist):
            return False
        finalist.row.status, finalist.row.detail = Candidate.STATUS_LOST, ""
        self.standings.admit(finalist, leads=leads)
        return True

    def _learn_from(self, row: Candidate) -> None:
        self._state.ops = row.timing.ops
        self._state.call_seconds = max(latency.seconds.median for latency in row.timing.latencies)

    def _gain(self, old: Timer, new: Timer) -> float:
        return stats.ratios(self.aim, [(old.record, new.record)])[0]

    def _progress(self, stage: str) -> None:
        best = leader.row if (leader := self.standings.leader) else None
        self._tell(f"{stage} (best so far: {best.name}, {best.gain:.2f})" if best else stage)

    def _timer_of(self, model: TimedModel) -> Timer:
        if model.name not in self._timers:
            self._timers[model.name] = Timer(self.harness, model)
            self._timers[model.name].load()
        return self._timers[model.name]

    def _close_timers(self, *kept: str) -> None:
        for name in self._timers.keys() - kept:
            self._timers.pop(name).close()


def _add_timing(row: Candidate, record: stats.Record) -> None:
    if record.start.first_calls:
        row.timing.CopyFrom(stats.timing(row.name, [record]))


def _refusal(row: Candidate) -> GraphwrightError:
    message = f"No candidate was verified, so there is no result. Of {row.name}: {row.detail}"
    if row.verification.verdict == Verification.VERDICT_DIFFERENT:
        return ModelsDifferError(ErrorReason.MODELS_DIFFER, message, row.verification)
    return NotVerifiedError(ErrorReason.NOT_VERIFIED, message, row.verification)
