"""Runs the second graph on one trial, and decides what a disagreement means."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphwright_protos.v1.rewriter_pb2 import CheckOptions
from graphwright_rewriters.execution.runtime import RunError
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.verify.compare import Gap, Tolerance
from graphwright_rewriters.verify.evidence import Evidence
from graphwright_rewriters.verify.explain import Explainer
from graphwright_rewriters.verify.races import find_races
from graphwright_rewriters.verify.side import Side, Values
from graphwright_rewriters.verify.state import state_owner
from graphwright_rewriters.verify.trials import Trial
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError


class Judge:
    def __init__(self, first: Side, second: Side, options: CheckOptions, doubts: list[str]) -> None:
        self.evidence = Evidence()
        self.usual_scales: defaultdict[str, float] = defaultdict(float)
        """The scale of each output on ordinary inputs."""
        self._first, self._second = first, second
        self._tolerance = Tolerance.of(options)
        self._doubts = doubts
        """Why the two may not have started alike, so that a difference shows nothing."""

    def needs_state(self, outputs: Sequence[str]) -> bool:
        return self._second.is_opaque or self._first.writes(outputs) or self._second.writes(outputs)

    def compare(
        self, trial: Trial, outputs: Sequence[str], expected: Values, seconds: float
    ) -> None:
        """Add to the evidence, or raise if the models differ or nothing can be said."""
        try:
            actual = self._run(self._second, trial, outputs, seconds)
        except RunError as error:
            if error.is_limitation:
                raise UnverifiableError(f"The second model cannot be run here: {error}.") from None
            raise DifferentError(
                output=outputs[0],
                detail=f"only the second model fails: {error}",
                input=trial.describe(),
                first_node=error.node_name or "",
            ) from None
        gaps = self._gaps(expected, actual)
        wrong = {name: gap for name, gap in gaps.items() if gap.mismatch}
        if wrong:
            self._raise_unless_rounding(trial, outputs, wrong, seconds)
            self.evidence.result.near_ties += 1
            if self._first.is_random:
                self._first.restart()
                self._second.restart()
        for name in gaps.keys() - wrong.keys():
            self.evidence.add_gap(gaps[name])
        self.evidence.add_run(outputs, expected)

    def lost_order(self, outputs: Sequence[str]) -> list[str]:
        """A run may be right by luck, if only the first graph orders a write."""
        races = find_races(self._second, outputs)
        if not races:
            return []
        known = {(writer.name, other.name) for writer, other in find_races(self._first, outputs)}
        present = {node.name for node in self._first.needed(outputs)}
        return [
            f"Only the first model orders {other.name!r} against the write {writer.name!r}, so the "
            "second may give other answers on another run. Restore the control edge."
            for writer, other in races
            if {writer.name, other.name} <= present and (writer.name, other.name) not in known
        ][:1]

    def _run(
        self,
        side: Side,
        trial: Trial,
        outputs: Sequence[str],
        seconds: float,
        overrides: Values | None = None,
    ) -> Values:
        read_state = self.needs_state(outputs)
        return side.run(trial.inputs, outputs, seconds, read_state=read_state, overrides=overrides)

    def _gaps(self, expected: Values, actual: Values) -> dict[str, Gap]:
        # A variable that only one graph has must end as it began.
        old, new = self._first.state.starting_values(), self._second.state.starting_values()
        expected = {key: value for key, value in new.items() if key in actual} | expected
        actual = {key: value for key, value in old.items() if key in expected} | actual
        return {
            name: self._tolerance.gap(value, actual[name], self.usual_scales[name], old.get(name))
            if name in actual
            else Gap("the second model gives no such value", rounding_could_explain=False)
            for name, value in expected.items()
            if name in actual or not state_owner(name)
        }

    def _raise_unless_rounding(
        self, trial: Trial, outputs: Sequence[str], wrong: dict[str, Gap], seconds: float
    ) -> None:
        def afresh(side: Side, overrides: Values | None = None) -> Values:
            side.restart()
            return self._run(side, trial, outputs, seconds, overrides)

        def agree(expected: Values, actual: Values) -> bool:
            return not any(gap.mismatch for gap in self._gaps(expected, actual).values())

        name = next(state_owner(key) or key for key in wrong)
        try:
            expected = afresh(self._first)
            if not agree(expected, afresh(self._first)):
                raise UnverifiableError(
                    f"The first model gives another {name!r} each time that it runs. "
                    "Choose --outputs that are deterministic."
                )
        except RunError as error:
            raise UnverifiableError(f"The first model fails only sometimes: {error}.") from None
        roots = {key: self._sources(key, outputs) for key in wrong}
        explanation = Explainer(
            self._first, self._second, trial.inputs, outputs, seconds, self._tolerance
        ).explain(
            [node for nodes in roots.values() for node in nodes],
            lambda overrides: agree(expected, afresh(self._second, overrides)),
        )
        if explanation.is_rounding and all(g.rounding_could_explain for g in wrong.values()):
            return
        races = find_races(self._first, outputs)
        racing = reach((race.other for race in races), Node.successors)
        settled = [key for key in wrong if not any(node in racing for node in roots[key])]
        if not settled:
            raise UnverifiableError(
                f"{name!r} differs, but the first model does not order {races[0].other.name!r} "
                f"against the write {races[0].writer.name!r}, so it has no one right answer. "
                "Order them with a control edge."
            )
        if self._doubts:
            raise UnverifiableError(f"{name!r} differs, but {self._doubts[0]}")
        name, gap = settled[0], wrong[settled[0]]
        raise DifferentError(
            output=state_owner(name) or name,
            detail=f"after the run, {gap.mismatch}" if state_owner(name) else gap.mismatch,
            input=trial.describe(),
            first_node=explanation.first_node or next((node.name for node in roots[name]), ""),
        )

    def _sources(self, key: str, outputs: Sequence[str]) -> list[Node]:
        """The first graph's nodes that give an output, or that write a variable."""
        first, owner = self._first, state_owner(key)
        nodes = [node for node, _ in first.find_all([owner or key])]
        if not owner or not nodes:
            return nodes
        resources = first.effects.resources(Tensor(nodes[0]))
        needed = first.needed(outputs)
        return [n for n in first.writers if n in needed and first.effects.of(n).writes & resources]
