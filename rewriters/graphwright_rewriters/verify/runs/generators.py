"""Teacher forcing: a generator is measured by each step's scores, given the same tokens before it.

One token that differs changes all that follow, so the tokens themselves say little of how close
two models are. Each op that chooses tokens in the second model is given the first one's scores.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.analysis.loops import loop_of
from graphwright_rewriters.graph import Graph, Node, Use
from graphwright_rewriters.graph.calls import with_callers
from graphwright_rewriters.graph.traits import WHILE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.runtimes.base import Request, Values
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.verify.accuracy import STEP_SCORES
from graphwright_rewriters.verify.policy import distances
from graphwright_rewriters.verify.runs.taps import Listener, Tap, TappedRunner

_CHOOSING_OPS = ("ArgMax", "TopKV2", "Multinomial", "StatelessMultinomial")
# A generator gives a token that it may not choose this score, or a lower one.
_RULED_OUT = -1e8


def is_generator(graph: Graph, needed: Collection[Node]) -> bool:
    """Whether some loop chooses by scores, and its choice bears on the scores that follow."""
    if not graph.has_op(*_CHOOSING_OPS):
        return False
    running = set(graph.with_bodies(needed))
    loops = filter(None, map(loop_of, graph.with_op(*WHILE_OPS)))
    bodies = {loop.body.results: loop.body for loop in loops}

    def onward(node: Node) -> list[Node]:
        again = (bodies[user].arguments[slot] for user, slot in node.uses if user in bodies)
        return [*(user for user, _ in node.uses), *again]

    choices = with_callers(graph, (node for node in _choices(graph) if node in running))
    return any(node in reach(onward(node), onward) for node in choices)


class Lead(NamedTuple):
    """A run of the first model."""

    values: Values
    scores: dict[Hashable, list[Array]]


class ForcedRunner(TappedRunner):
    def __init__(
        self, executable: Executable, settings: ConfigProto, *, generates: bool = True
    ) -> None:
        """Any other model runs as it is, and has no scores."""
        super().__init__(executable, settings, _taps if generates else lambda graph: [])

    def lead(self, request: Request, seconds: float) -> Lead:
        scores: defaultdict[Hashable, list[Array]] = defaultdict(list)

        def record(key: Hashable, values: Sequence[Array]) -> Sequence[Array]:
            scores[key, values[0].shape].append(np.array(values[0]))
            return values

        return Lead(self._run_with(record, request, seconds), scores)

    def follow(self, lead: Lead, request: Request, seconds: float) -> tuple[Values, Values]:
        """The outputs and the scores of the first model, and those of this one."""
        left = {key: iter(steps) for key, steps in lead.scores.items()}
        pairs: defaultdict[int, list[tuple[Array, Array]]] = defaultdict(list)

        def replace(key: Hashable, values: Sequence[Array]) -> Sequence[Array]:
            [own] = values
            if (given := next(left.get((key, own.shape), iter(())), None)) is None or not own.size:
                return values
            is_out, width = (given <= _RULED_OUT) | (own <= _RULED_OUT), own.shape[-1]
            first, second = (np.where(is_out, -np.inf, v).reshape(-1, width) for v in (given, own))
            pairs[width].append((first, second))
            return [given]

        expected, actual = dict(lead.values), self._run_with(replace, request, seconds)
        for width, steps in pairs.items():
            name = f"{STEP_SCORES}, of {width} choices" if len(pairs) > 1 else STEP_SCORES
            expected[name], actual[name] = map(np.concatenate, zip(*steps, strict=True))
        return expected, actual

    def _run_with(self, listener: Listener, request: Request, seconds: float) -> Values:
        if self.executable.is_random:
            self.restart()
        self.listener = listener
        try:
            values = self.run(request, seconds)
        finally:
            self.listener = None
        return {name: values[name] for name in request.outputs if name in values}


def is_clear(expected: Values, actual: Values) -> bool:
    """Whether each choice leads by so much that no error of the size found could change it."""
    for name in (name for name in expected if name.startswith(STEP_SCORES)):
        scores = expected[name]
        if scores.shape[1] > 1:
            second, best = np.partition(scores, -2, axis=1)[:, -2:].T
            if not (best - second > 4 * distances(scores, actual[name]).max(1)).all():
                return False
    return True


def _choices(graph: Graph) -> list[Node]:
    nodes = (node for node in graph.with_op(*_CHOOSING_OPS) if node.is_well_formed)
    return [node for node in nodes if node.inputs[0].dtype == DT_FLOAT]


def _taps(graph: Graph) -> list[Tap]:
    """Names do not survive a rewrite, but a choice stays in its loop, or before it."""
    looped, depths = graph.reachable_functions(graph.with_op(*WHILE_OPS)), LoopDepths.of(graph)
    return [
        Tap((node.op, node.scope.name in looped or depths[node] > 0), [Use(node, 0)])
        for node in _choices(graph)
    ]
