"""Finding where two graphs part, and whether rounding alone made them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from graphwright_rewriters.analysis.frames import conditional_nodes, loop_depths
from graphwright_rewriters.execution.runtime import RunError
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.walk import reach, topological_order
from graphwright_rewriters.verify.compare import Tolerance, is_identical, scale_of
from graphwright_rewriters.verify.side import Side, Values, is_comparable

_EPSILON = 1e-2
# Each round gets past one more near-tie, or one more stretch over which rounding grows.
_MAX_ROUNDS = 6
_TENSORS_A_RUN = 250


class Explanation(NamedTuple):
    first_node: str
    """The earliest node whose value differs. Empty if none was found."""
    is_rounding: bool = False


class _Pair(NamedTuple):
    """A tensor of the first graph, and the one that has its place in the second."""

    old: Tensor
    new: Tensor
    by_name: bool


class _Findings(NamedTuple):
    identical: list[_Pair]
    close: list[_Pair]
    """Within tolerance, but not identical."""
    apart: list[Node]
    epsilons: list[Node]
    """The small scalar constants among those that differ."""


class Explainer:
    """Compares the insides of two graphs on one set of inputs.

    Rounding explains a difference if the second graph gives the first one's answer when it is
    handed the first one's values of the last tensors on which the two were within tolerance.
    """

    def __init__(
        self,
        first: Side,
        second: Side,
        inputs: Values,
        outputs: Sequence[str],
        seconds: float,
        tolerance: Tolerance,
    ) -> None:
        self._first, self._second = first, second
        self._inputs = inputs
        self._outputs = outputs
        self._seconds = seconds
        self._tolerance = tolerance

    def explain(self, roots: list[Node], agrees: Callable[[Values], bool]) -> Explanation:
        """`roots` give the differing value. `agrees` reruns the comparison with some overrides."""
        pairs = [] if self._second.is_opaque else self._pairs()
        overrides: Values = {}
        first_node = ""
        try:
            for _ in range(_MAX_ROUNDS):
                identical, close, apart, epsilons = self._classify(pairs, overrides)
                # Behind a changed epsilon, a small gap is not rounding.
                suspect = reach(epsilons, Node.successors)
                rounded = [pair for pair in close if pair.old.node not in suspect]
                parted = _ancestors_until(roots, {pair.old for pair in (*identical, *rounded)})
                first_node = next((node.name for node in apart if node in parted), first_node)
                read = {tensor for node in parted for tensor in node.inputs}
                last = [pair for pair in rounded if pair.old in read]
                if not last:
                    break
                values = self._fetch(self._first, (pair.old for pair in last), {})
                overrides |= {pair.new.name: values[pair.old.name] for pair in last}
                if agrees(overrides):
                    return Explanation(first_node, is_rounding=True)
        except RunError:
            pass
        return Explanation(first_node)

    def _pairs(self) -> list[_Pair]:
        """Tensors of one name, in the order that they are made, then the inputs of like nodes."""
        old, new = (_fetchable(side, self._outputs) for side in (self._first, self._second))
        named = [_Pair(tensor, new[name], True) for name, tensor in old.items() if name in new]
        placed = dict.fromkeys(
            _Pair(a, b, False)
            for first, second in _like_nodes((pair.old.node, pair.new.node) for pair in named)
            for a, b in zip(first.inputs, second.inputs, strict=True)
            if a.name in old and b.name in new and a.name != b.name
        )
        return [pair for pair in (*named, *placed) if pair.old.dtype == pair.new.dtype]

    def _classify(self, pairs: list[_Pair], overrides: Values) -> _Findings:
        found = _Findings([], [], [], [])
        for start in range(0, len(pairs), _TENSORS_A_RUN):
            batch = pairs[start : start + _TENSORS_A_RUN]
            old = self._fetch(self._first, (pair.old for pair in batch), {})
            new = self._fetch(self._second, (pair.new for pair in batch), overrides)
            for pair in batch:
                values = old[pair.old.name], new[pair.new.name]
                is_constant = pair.old.node.op == "Const"
                if is_identical(*values):
                    found.identical.append(pair)
                elif not is_constant and not self._tolerance.gap(*values).mismatch:
                    found.close.append(pair)
                else:
                    if pair.by_name:
                        found.apart.append(pair.old.node)
                    if is_constant and values[0].size == 1 and 0 < scale_of(values[0]) < _EPSILON:
                        found.epsilons.append(pair.old.node)
        return found

    def _fetch(self, side: Side, tensors: Iterable[Tensor], overrides: Values) -> Values:
        if side.is_random:
            side.restart()
        names = list(dict.fromkeys([*(tensor.name for tensor in tensors), *self._outputs]))
        return side.run(self._inputs, names, self._seconds, overrides=overrides)


def _like_nodes(start: Iterable[tuple[Node, Node]]) -> Iterator[tuple[Node, Node]]:
    """Of these pairs and the pairs of their inputs, at any depth, those that have one op."""
    pending = list(start)
    seen = set(pending)
    for first, second in pending:
        if first.op == second.op and len(first.inputs) == len(second.inputs):
            yield first, second
            sources = zip(first.inputs, second.inputs, strict=True)
            found = [(a.node, b.node) for a, b in sources if (a.node, b.node) not in seen]
            seen.update(found)
            pending += found


def _ancestors_until(roots: list[Node], alike: set[Tensor]) -> dict[Node, None]:
    return reach(roots, lambda node: [t.node for t in node.inputs if t not in alike])


def _fetchable(side: Side, outputs: Sequence[str]) -> dict[str, Tensor]:
    main = side.graph.main
    needed = side.needed(outputs)
    hidden = conditional_nodes(main).union(loop_depths(main))
    used = {tensor for node in needed for tensor in node.inputs}.union(side.find_all(outputs))
    return {
        tensor.name: tensor
        for node in topological_order(main)
        if node not in hidden
        for port, dtype in enumerate(node.output_dtypes or ())
        if (tensor := Tensor(node, port)) in used and is_comparable(tensor) and dtype < REF_OFFSET
    }
