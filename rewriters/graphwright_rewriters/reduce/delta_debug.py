"""Delta debugging of a graph: near where the problem points first, and then by halves."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats import Files
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph import Graph, Node, Scope
from graphwright_rewriters.graph.traits import FLOW_OPS
from graphwright_rewriters.isolation.supervisor import child
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.reduce.interestingness import InterestingnessTest, Reproducer, node_count
from graphwright_rewriters.reduce.subgraphs import subgraph_of, units_of, without_handles
from graphwright_rewriters.support.phrases import counted
from graphwright_rewriters.verify.inner_values import InnerValues, inner_values

_FLATTEN = "repeat(prune inline_functions freeze remove_identities)"
_TIDY = "repeat(remove_identities fold_constants prune)"
_NEIGHBOURS = (6, 24, 96)
_FEW_UNITS = 4


def as_one_graph(files: Files, model: GraphModel, test: InterestingnessTest) -> Reproducer:
    """The whole model as a GraphDef whose ends are its inputs and outputs."""
    failure, options = test.learn(files), test.options
    is_plain = type(model) is GraphModel
    if is_plain and not options.inputs and not options.outputs:
        return Reproducer(model, failure)
    for pipeline in ("prune", "") if is_plain else (_FLATTEN, "freeze"):
        if not (graph := test.rewritten(files, replace(options, check=Check()), pipeline)):
            continue
        # A signature's sample may not suit the graph, whose inputs have no keys.
        for sample in dict.fromkeys([failure.sample, b""]):
            if reproducer := test.reproduce(graph, sample):
                return reproducer
    raise InvalidInputError(
        ErrorReason.INVALID_OPTION,
        "The problem does not show once the model is one frozen graph, so it cannot be reduced. "
        f"It is: {failure.problem}",
    )


class Reducer:
    def __init__(self, test: InterestingnessTest, start: Reproducer, deadline: float) -> None:
        self._test, self._best, self._deadline = test, start, deadline
        self.is_late = False

    def run(self) -> Reproducer:
        size = None
        while size != node_count(self._best.model) and not self.is_late:
            size = node_count(self._best.model)
            self._shrink_top_level()
            self._enter_function()
            self._tidy()
        return self._best

    def _shrink_top_level(self) -> None:
        model, failure = self._best
        with model.open() as graph, inner_values(model, failure.sample) as values:
            units, shows = units_of(graph.main), functools.partial(self._shows, model, values)
            guesses = itertools.chain(
                _near(failure.suspects, graph.main, units),
                [[node for node in units if node.op not in FLOW_OPS and node.op != "LoopCond"]],
                [without_handles(units)],
            )
            units = next((g for g in guesses if 0 < len(g) < len(units) and shows(g)), units)
            units = _minimal(units, shows)
            if len(units) > _FEW_UNITS:
                _minimal(units, functools.partial(shows, bridges=True))

    def _enter_function(self) -> None:
        """A body may show the problem by itself, with its arguments as inputs."""
        model, failure = self._best
        with model.open() as graph:
            for body in map(units_of, _likely_functions(graph, failure.suspects)):
                choices = dict.fromkeys(map(tuple, (body, *_parts(without_handles(body)))))
                if any(units and self._shows(model, None, units) for units in choices):
                    return

    def _tidy(self) -> None:
        model = self._best.model
        for pipeline in (_TIDY, "remove_identities", _FLATTEN) if not self.is_late else ():
            tidy = self._test.rewritten(model.save(Form.FORM_BINARY), Options(), pipeline)
            if tidy and self._try(tidy, self._best.failure.sample):
                return

    def _shows(
        self,
        model: GraphModel,
        values: InnerValues | None,
        units: Sequence[Node],
        *,
        bridges: bool = False,
    ) -> bool:
        self.is_late = time.monotonic() > self._deadline
        if self.is_late:
            return False
        subgraph = subgraph_of(model, units, bridges=bridges)
        tensors = {name: tensor.name for name, tensor in subgraph.inputs.items()}
        sample = values.as_sample(tensors) if values else b""
        return self._try(subgraph.model, sample, may_grow=values is not None)

    def _try(self, model: GraphModel, sample: bytes, *, may_grow: bool = False) -> bool:
        """A subgraph with fewer ops may have more inputs, and still leads on to smaller ones."""
        is_smaller = node_count(model) < node_count(self._best.model)
        reproducer = self._test.reproduce(model, sample) if is_smaller or may_grow else None
        if reproducer and is_smaller:
            self._best = reproducer
            child.tell(counted(node_count(model), "node"))
        return reproducer is not None


def _minimal(units: list[Node], shows: Callable[[Sequence[Node]], bool]) -> list[Node]:
    """Leave out halves, then quarters, and so on down to single nodes."""
    size = len(units)
    while size > 1:
        size = (min(size, len(units)) + 1) // 2
        for start in reversed(range(0, len(units), size)):
            rest = units[:start] + units[start + size :]
            if rest and shows(rest):
                units = rest
    return units


def _parts(units: list[Node]) -> Iterator[list[Node]]:
    """The whole, and then overlapping halves, which may need no argument of an unknown shape."""
    yield units
    quarter = math.ceil(len(units) / 4)
    for start in range(3):
        yield units[start * quarter : (start + 2) * quarter]


def _near(suspects: Sequence[str], scope: Scope, units: list[Node]) -> Iterator[list[Node]]:
    """Ever more of the nodes around the first that the problem names."""
    found = [tensor.node for name in suspects if (tensor := scope.find_tensor(name))][:1]
    seen = set(found)
    for node in found:
        if len(found) < _NEIGHBOURS[-1]:
            fresh = [n for n in (*node.predecessors(), *node.successors()) if n not in seen]
            found += dict.fromkeys(fresh)
            seen.update(fresh)
    for count in _NEIGHBOURS if found else ():
        nearest = set(found[:count])
        yield [node for node in units if node in nearest]


def _likely_functions(graph: Graph, suspects: Sequence[str]) -> list[Scope]:
    named = {name.partition("@")[2] for name in suspects}
    return sorted(graph.scopes()[1:], key=lambda body: (body.name not in named, len(body)))
