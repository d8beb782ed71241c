"""Finding where two graphs part, and whether rounding alone made them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphwright_rewriters.analysis.frames import conditional_nodes, loop_depths
from graphwright_rewriters.execution.runtime import RunError
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.interface import unfed_predecessors
from graphwright_rewriters.graph.walk import reach, topological_order
from graphwright_rewriters.verify.compare import Tolerance, is_identical
from graphwright_rewriters.verify.side import Side, Values, is_comparable

# Each round gets past one more near-tie, or one more stretch over which rounding grows.
_MAX_ROUNDS = 6
_TENSORS_A_RUN = 250


class Explanation(NamedTuple):
    first_node: str
    """The earliest node whose value differs. Empty if none was found."""
    is_rounding: bool = False


class Explainer:
    """Compares the tensors that two graphs have under one name, on one set of inputs.

    Rounding explains a difference if the second graph gives the first one's answer when it is
    handed the first one's values of the last tensors on which the two were within tolerance.
    """

    def __init__(
        self, first: Side, second: Side, inputs: Values, outputs: Sequence[str], seconds: float
    ) -> None:
        self._first, self._second = first, second
        self._inputs = inputs
        self._outputs = outputs
        self._seconds = seconds

    def explain(self, roots: list[Node], agrees: Callable[[Values], bool]) -> Explanation:
        """`roots` give the differing value. `agrees` reruns the comparison with some overrides."""
        shared = self._shared_tensors()
        overrides: Values = {}
        first_node = ""
        try:
            for _ in range(_MAX_ROUNDS):
                close, apart, alike = self._classify(shared, overrides)
                parted = _ancestors_until(roots, alike)
                first_node = next((t.node.name for t in apart if t.node in parted), first_node)
                suspect = reach((t.node for t in apart), lambda n: [use.node for use in n.uses])
                last_agreed = {t for node in parted for t in node.inputs} & close
                names = [t.name for t in last_agreed if t.node not in suspect]
                if not names:
                    break
                overrides |= self._fetch(self._first, names, {})
                if agrees(overrides):
                    return Explanation(first_node, is_rounding=True)
        except RunError:
            pass
        return Explanation(first_node)

    def _shared_tensors(self) -> list[Tensor]:
        """The first graph's tensors that both graphs can fetch, in the order that they are made."""
        fetchable = [_fetchable(side, self._outputs) for side in (self._first, self._second)]
        return [
            tensor
            for name, tensor in fetchable[0].items()
            if name in fetchable[1] and fetchable[1][name].dtype == tensor.dtype
        ]

    def _classify(
        self, shared: list[Tensor], overrides: Values
    ) -> tuple[set[Tensor], list[Tensor], set[Tensor]]:
        """The tensors that differ by rounding, those that differ by more, and all that agree."""
        close, apart = set(), []
        for start in range(0, len(shared), _TENSORS_A_RUN):
            batch = shared[start : start + _TENSORS_A_RUN]
            names = [tensor.name for tensor in batch]
            old, new = (
                self._fetch(self._first, names, {}),
                self._fetch(self._second, names, overrides),
            )
            for tensor, name in zip(batch, names, strict=True):
                if is_identical(old[name], new[name]):
                    continue
                if tensor.node.op == "Const" or Tolerance().gap(old[name], new[name]).mismatch:
                    apart.append(tensor)
                else:
                    close.add(tensor)
        # A changed constant counts however little it has changed its users so far.
        changed = reach((t.node for t in apart if t.node.op == "Const"), Node.successors)
        alike = set(shared).difference(apart, (t for t in close if t.node in changed))
        return close, apart, alike

    def _fetch(self, side: Side, names: list[str], overrides: Values) -> Values:
        if side.is_random:
            side.restart()
        values = side.run(
            self._inputs, [*names, *self._outputs], self._seconds, overrides=overrides
        )
        return {name: values[name] for name in names}


def _ancestors_until(roots: list[Node], alike: set[Tensor]) -> dict[Node, None]:
    return reach(roots, lambda node: [t.node for t in node.inputs if t not in alike])


def _fetchable(side: Side, outputs: Sequence[str]) -> dict[str, Tensor]:
    main = side.graph.main
    wanted = side.find_all(outputs)
    needed = reach((tensor.node for tensor in wanted), unfed_predecessors(side.fed.values()))
    hidden = conditional_nodes(main).union(loop_depths(main))
    used = {tensor for node in needed for tensor in node.inputs}.union(wanted)
    return {
        tensor.name: tensor
        for node in topological_order(main)
        if node in needed and node not in hidden
        for port, dtype in enumerate(node.output_dtypes or ())
        if (tensor := Tensor(node, port)) in used and is_comparable(tensor) and dtype < REF_OFFSET
    }
