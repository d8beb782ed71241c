"""For `pin_loops`: the two halves of a large batch run side by side."""

from __future__ import annotations

import functools
from collections.abc import Collection

from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.calls import with_callers
from graphwright_rewriters.graph.walk import ancestors, reach
from graphwright_rewriters.passes.loops._base import RARE_ATTR, used_outputs
from graphwright_rewriters.passes.loops._light import weight_count
from graphwright_rewriters.passes.loops._rows import Batch
from graphwright_rewriters.passes.loops._versions import Guard, choose
from graphwright_rewriters.rewriting import Builder, Facts, New, Rewriter, Value
from graphwright_rewriters.rewriting.loops import add_variables, replace_loop
from graphwright_rewriters.rewriting.preheader import Preheader

# With less work in a step, a second thread would mostly repeat the cost of starting each op.
_LEAST_WEIGHTS, _LEAST_ROWS, _LEAST_MULTIPLICATIONS = 1 << 14, 8, 1 << 20
_ALL_ROWS = 0, 2**31 - 1


def may_gain_by_halves(loop: Loop, loops: Collection[Loop], facts: Facts) -> bool:
    """In a graph with these recurrences."""
    return (weight_count(loop, facts) or 0) >= _LEAST_WEIGHTS and not _runs_beside(loop, loops)


def _runs_beside(loop: Loop, loops: Collection[Loop]) -> bool:
    """Whether another keeps a second thread busy, as the other direction of a layer does."""
    graph = loop.node.scope.graph
    others = with_callers(graph, (other.node for other in loops if other != loop))
    for node in with_callers(graph, [loop.node]) if others else ():
        later = reach([node], Node.successors)
        if not others.keys().isdisjoint(ancestors(later) - ancestors([node]) - set(later)):
            return True
    return False


class Halves:
    """Has a loop keep to the rows between two new variables, so that no sequence is copied."""

    def __init__(self, batch: Batch, before: Preheader, rewriter: Rewriter) -> None:
        loop, build = before.loop, before.build
        self._loop, self._rewriter, self._slots = loop, rewriter, batch.slots
        self._stackers = {stack.slot: before.stackers(stack) or [] for stack in before.stacks}
        axes = [*((slot, 0) for slot in batch.slots), *batch.scans.values()]
        self._batches = dict.fromkeys((before.start(slot), axis) for slot, axis in axes)
        weights = weight_count(loop, before.facts) or 1
        self._is_rare = RARE_ATTR in loop.node.proto.attr
        least = 0 if self._is_rare else _LEAST_MULTIPLICATIONS // weights
        self._least_rows = max(least, _LEAST_ROWS)
        loop.node.edit_attrs()[RARE_ATTR].b = True  # Unrolling would gain little at this width.
        bounds = add_variables(loop, [build.integers([n], "bound") for n in _ALL_ROWS], rewriter)
        for element in batch.scans:
            rewriter.reroute(element.uses, _rows(Builder(element.node), element, *bounds))
        self.starts = [
            _rows(build, start, *loop.node.inputs[-2:]) if slot in batch.slots else start
            for slot, start in enumerate(loop.node.inputs)
        ]
        """What the loop has to start from."""

    def split_call(self) -> None:
        """Once the loop's node has become a call, whose last inputs are the bounds."""
        node, build = self._loop.node, Builder(self._loop.node)
        rows, *others = (build.size(*batch) for batch in self._batches)
        # The loop would broadcast a batch of 1.
        tests = [build.op("Equal", rows, other) for other in others]
        tests.append(build.op("GreaterEqual", rows, build.integers(self._least_rows, "least")))
        all_hold = functools.reduce(lambda a, b: build.op("LogicalAnd", a, b), tests)
        fits = self._rewriter.tensor(node.scope, all_hold)
        first, second = self._halves(fits, self._rewriter.tensor(node.scope, rows))
        values = {result: self._joined(result, first[result], second[result]) for result in first}
        if not self._is_rare:  # Small requests are spared the empty half.
            whole = list(self._results(*node.inputs[-2:]).values())
            values = choose(node, Guard(fits, self._least_rows), values, whole, self._rewriter)
        replace_loop(self._loop, values, self._rewriter)

    def _halves(self, fits: Tensor, rows: Tensor) -> list[dict[Tensor, Value]]:
        """Unless it fits, the first has all the rows."""
        build, (start, stop) = Builder(self._loop.node), _ALL_ROWS
        half = build.op("FloorDiv", rows, build.integers(2, "halves"))
        middle = build.op("SelectV2", fits, half, build.integers(stop, "all"))
        # Constant bounds would have the loader optimize the function once for each half.
        edges = build.op("Unpack", build.reshape(build.sizes(start, middle, stop), [3, 1]), num=3)
        return [self._results(edges.output(n), edges.output(n + 1)) for n in range(2)]

    def _results(self, *bounds: Value) -> dict[Tensor, Value]:
        node, found = self._loop.node, dict[Tensor, Value]()
        call = Builder.like(node, *node.inputs[:-2], *bounds, role="rows")
        for output in used_outputs(node):
            value = call.output(output.port)
            if readers := self._stackers.get(output.port):
                found |= {Tensor(n): Builder.like(n, value, *n.inputs[1:]) for n in readers}
            else:
                found[output] = value
        return found

    def _joined(self, result: Tensor, first: Value, second: Value) -> Value:
        build, is_stacked = Builder(result.node), result.node is not self._loop.node
        if not is_stacked and result.port not in self._slots:
            return first
        return build.op("ConcatV2", first, second, build.integers(int(is_stacked), "axis"))


def _rows(build: Builder, data: Tensor, start: Tensor, stop: Tensor) -> New:
    return build.op("StridedSlice", data, start, stop, build.integers([1], "stride"), role="rows")
