"""What the trials that agreed have shown, and the verdict that it supports."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from graphwright_protos.v1.report_pb2 import RuntimeResult, Verification
from graphwright_rewriters.graph.arrays import is_informative
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.policy import Gap, Tolerance
from graphwright_rewriters.verify.verdicts import MAX_UNMOVED, agreement


class Evidence:
    def __init__(self) -> None:
        self.result = Verification(verdict=Verification.VERDICT_EQUIVALENT)
        self.shown: set[str] = set()
        """The outputs that were compared on values that show something."""
        self.empty: set[str] = set()
        """The outputs that were empty or all NaN in some trial."""
        self.fixed: Collection[str] = ()
        """The outputs that depend on no input, so that an empty one is the whole answer."""
        self._first_values: dict[tuple[str, tuple[int, ...]], Array] = {}
        self._moved: dict[str, bool] = {}

    def runtime(self, name: str) -> RuntimeResult:
        """The entry of a runtime, which is added on first use."""
        runtimes = self.result.runtimes
        found = next((entry for entry in runtimes if entry.name == name), None)
        return found or runtimes.add(name=name, outcome=RuntimeResult.OUTCOME_AGREED)

    def add_loader(self, runtime: str, title: str) -> None:
        if title not in (loaders := self.runtime(runtime).loaders):
            loaders.append(title)

    def excuse(self, runtime: str, outcome: RuntimeResult.Outcome.ValueType, text: str) -> None:
        """A disagreement in a runtime is no fault of the second model. The first gets a note."""
        entry = self.runtime(runtime)
        if entry.outcome == RuntimeResult.OUTCOME_AGREED:
            self.result.notes.append(f"With {runtime}, {text}")
        entry.outcome = outcome

    def add_trial(self, runtime: str, trial: Trial) -> None:
        """Count a trial of the runtime that tries them all."""
        self.result.trials += 1
        self.result.sample_trials += trial.is_sample
        self.runtime(runtime).trials += 1

    def add_run(self, outputs: Sequence[str], values: Mapping[str, Array]) -> None:
        """Record a run in which the models agreed. An op without a value only has to have run."""
        has_state = any(name not in outputs for name in values)
        state_shows = any(is_informative(v) for name, v in values.items() if name not in outputs)
        for name in outputs:
            value = values.get(name)
            shows = (state_shows or not has_state) if value is None else is_informative(value)
            shows |= value is not None and not value.size and name in self.fixed
            (self.shown if shows else self.empty).add(name)
            if value is not None and shows and not self._moved.get(name):
                first = self._first_values.setdefault((name, value.shape), value)
                if first is not value:
                    self._moved[name] = bool(Tolerance().gap(first, value).mismatch)

    def add_gaps(self, runtime: str, trial: Trial, gaps: Iterable[Gap]) -> None:
        """Record accepted errors. Those at extreme inputs would tell a user nothing."""
        result, entry = self.result, self.runtime(runtime)
        for gap in gaps if trial.is_ordinary else ():
            entry.max_error = max(entry.max_error, gap.error)
            result.max_error = max(result.max_error, gap.error)
            result.max_relative_error = max(result.max_relative_error, gap.relative_error)

    def conclude(self, outputs: Sequence[str], *, has_inputs: bool) -> Verification:
        result = self.result
        result.reason = agreement(result)
        if unmoved := [name for name in outputs if has_inputs and self._moved.get(name) is False]:
            result.unmoved_outputs.extend(unmoved[:MAX_UNMOVED])
            result.notes.append(
                f"{quoted(unmoved)} never moved with the inputs, so agreement there shows little."
            )
        if result.near_ties:
            result.notes.append(
                f"In {result.near_ties} runs an output differed only because rounding tipped a "
                "near-tie."
            )
        return result
