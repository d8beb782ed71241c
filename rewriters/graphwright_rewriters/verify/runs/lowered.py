"""A lowered program, asked the questions that its graph is."""

from __future__ import annotations

import itertools

from graphwright_rewriters.analysis.effects import ANONYMOUS_NAME
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.graph.arrays import is_identical
from graphwright_rewriters.graph.traits import Effect, effect_of
from graphwright_rewriters.isolation.kernels import ForbiddenError
from graphwright_rewriters.runtimes.base import Request, Values
from graphwright_rewriters.runtimes.corert import CoreRT, LinkedProgram
from graphwright_rewriters.runtimes.executable import Executable, state_owner
from graphwright_rewriters.runtimes.reference import SessionRunner, plain_settings
from graphwright_rewriters.verify.state.side import Side, is_comparable
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError

# Every run has an order of its own. The first trials are also run in several, one against another.
_ORDERS_A_TRIAL = 3
_SHUFFLED_TRIALS = 4


class ProgramRunner(SessionRunner):
    """Every run gives all the outputs. The graph that was lowered says what names stand for."""

    def __init__(self, executable: Executable, side: Side, program: Program) -> None:
        super().__init__(executable, plain_settings())
        self._program, self._trials, graph = program, itertools.count(), side.graph
        shared_names = {
            node.name: node.attr("shared_name")
            for node in graph.main.with_op("VarHandleOp")
            if node.attr("shared_name") != ANONYMOUS_NAME
        }
        self._executor = CoreRT().load(LinkedProgram(program, shared_names, executable.is_random))
        names = dict(zip(side.find_all(program.outputs), program.outputs, strict=True))
        self._outputs = {
            label: names[t] for label, t in side.results.items() if t in names and is_comparable(t)
        }
        nodes = {node.label: node for scope in graph.all_scopes() for node in scope}
        for op in (op for function in program.functions for op in function.ops):
            node = nodes.get(op.source)
            if node and effect_of(node.op) == Effect.RANDOM:
                for pair in op.attrs["op_attrs"]:
                    if pair[0] in (b"seed", b"seed2"):
                        pair[1] = node.attr(pair[0].decode())

    def run(self, request: Request, seconds: float) -> Values:
        # A program has no defaults, so it is given the graph's.
        places = self.executable.inputs
        unfed = [n for n in self._program.inputs if n in places and n not in request.inputs]
        alone = Request(request.inputs, [])
        defaults = self.look_inside(alone, [places[n] for n in unfed], seconds) if unfed else []
        given = request.inputs | dict(zip(unfed, defaults, strict=True))
        orders = _ORDERS_A_TRIAL if next(self._trials) < _SHUFFLED_TRIALS else 1
        first, *others = (self._run_once(given, seconds) for _ in range(orders))
        for name, value in first.items():
            if not all(is_identical(value, other[name]) for other in others):
                raise DifferentError(
                    output=state_owner(name) or name,
                    detail="it depends on the order in which the program's ops run",
                )
        return first

    def _run_once(self, inputs: Values, seconds: float) -> Values:
        request = Request(inputs, list(self._outputs.values()), state=self.starting_values())
        try:
            found = self._executor.run(request, seconds)
        except ForbiddenError as error:
            raise UnverifiableError(f"The reference executor never runs {error}.") from None
        outputs = {label: found[name] for label, name in self._outputs.items()}
        return outputs | {key: found[key] for key in request.state}
