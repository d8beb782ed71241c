"""The comparison of a graph with a TFLite file. A copy of the graph stands in for its names."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from graphwright_rewriters.formats.tflite.model import LiteModel
from graphwright_rewriters.inputs.supplied import label_for
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.inputs.values import ValueMaker
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Check
from graphwright_rewriters.runtimes.base import Binding, Values
from graphwright_rewriters.runtimes.executable import state_owner
from graphwright_rewriters.runtimes.litert import LiteRT
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.checks.judge import Case
from graphwright_rewriters.verify.checks.litert import LiteCheck
from graphwright_rewriters.verify.checks.nans import lost_nans
from graphwright_rewriters.verify.comparisons.comparison import UNBOUNDED_STYLES, Comparison, Effort
from graphwright_rewriters.verify.comparisons.measured import outputs_of
from graphwright_rewriters.verify.interface.lite_ports import input_ports, output_ports
from graphwright_rewriters.verify.interface.plan import Group
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.policy import has_nan
from graphwright_rewriters.verify.runs.lite import LiteRunner
from graphwright_rewriters.verify.verdicts import UnverifiableError

_CALLS = 3


def check_runnable(model: LiteModel) -> None:
    if obstacle := model.outline.obstacle:
        raise UnverifiableError(
            f"The TFLite file is never run, since {obstacle}. Convert it to built-in ops alone."
        )


class LiteComparison(Comparison):
    def __init__(self, pair: Pair, values: ValueMaker, check: Check, effort: Effort) -> None:
        assert isinstance(pair.second, LiteRunner)
        self._lite = pair.second
        effort = replace(effort, terms=effort.terms._replace(may_widen=True))
        super().__init__(pair, values, check, effort)
        self._state: Values = {}
        """Where the reference's last run left its variables."""
        self._written = sorted(pair.sides[0].written(pair.plan.required))
        if self._written:
            self._plan.notes.append(
                f"The model keeps state in {quoted(self._written)}, so each trial compared "
                f"{_CALLS} calls in a row."
            )
        self._compare_case = LiteCheck(self._judge, self._lite.model.outline).compare
        # Some of LiteRT's kernels clamp their results, and pass on neither NaN nor infinity.
        self._resizable, self._untried = [], (*self._untried, *UNBOUNDED_STYLES)

    def _compare(self, trial: Trial, groups: Sequence[Group]) -> list[tuple[Group, Case]]:
        """LiteRT does not show its variables, but the answers of later calls do."""
        done = super()._compare(trial, groups)
        try:
            for calls in range(1, _CALLS) if done and self._written else ():
                self._lite.earlier_calls, self._pair.state = calls, self._state
                super()._compare(trial, groups)
        finally:
            self._lite.earlier_calls, self._pair.state = 0, {}
        return done

    def _case(self, trial: Trial, group: Group, *, is_doubtful: bool = False) -> Case | None:
        if not (case := super()._case(trial, group, is_doubtful=is_doubtful)):
            return None
        self._state = {key: value for key, value in case.expected.items() if state_owner(key)}
        return replace(case, expected=outputs_of(case))

    def _run_trials(self) -> None:
        """A NaN that is lost gets a note, since only another file can show whose fault that is."""
        super()._run_trials()
        for case in self._cases_with_nan(self._effort.trials):
            with contextlib.suppress(RunError):
                answer = self._judge.run_second(case)
                fed = [name for name, value in case.trial.inputs.items() if has_nan(value)]
                place = self._pair.title and f" in {self._pair.title}"
                for name in lost_nans(case, answer):
                    note = f"a NaN in {quoted(fed)} does not reach all of {name!r}{place}."
                    self._plan.notes.append(note := f"Under LiteRT, {note}")
                    self._evidence.runtime(LiteRT.name).lost_nans.append(note)


def hand_over(pair: Pair, model: LiteModel, check: Check) -> None:
    """Have the file answer for the second side, in one call that is given all its inputs."""
    plan, first = pair.plan, pair.sides[0]
    written = sorted(first.written(plan.required))
    has_table = any(table.name in written for table in first.tables)
    if has_table or (written and model.outline.routines > 1):
        raise UnverifiableError(
            f"The model writes {quoted(written)}, which LiteRT does not show."
            + " With just one in `signatures`, its answers show that state." * (not has_table)
        )
    if pair.is_random:
        pair.doubts = ["the model has random ops, for which LiteRT has other draws."]
    key = model.signature_for(pair.entry.key) or ""
    entrance = model.outline.signatures[key]
    narrowed = {label_for(plan.inputs, name) for name in (*check.shapes, *check.hold)}
    inputs = input_ports(entrance.inputs, plan.inputs, narrowed)
    labels = [label for label in plan.required if label in pair.runners[0].executable.outputs]
    tensors = {label: first.results[label].name for label in labels}
    outputs = output_ports(entrance.outputs, tensors, has_keys=bool(pair.entry.key))
    plan.groups = [Group(labels, required=True)]
    plan.inputs = {
        label: replace(target, has_default=False)
        for label, target in plan.inputs.items()
        if label in inputs or not target.has_default or label in narrowed
    }
    pair.second, pair.runtime = LiteRunner(model, Binding(key, inputs, outputs)), LiteRT.name
