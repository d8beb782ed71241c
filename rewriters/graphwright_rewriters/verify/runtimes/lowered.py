"""The reference executor of a lowered program."""

from __future__ import annotations

import itertools

import numpy as np
import tensorflow as tf

from graphwright_rewriters.analysis.effects import ANONYMOUS_NAME
from graphwright_rewriters.corert.executor import Execution
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.graph.arrays import is_identical
from graphwright_rewriters.graph.traits import Effect, effect_of
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.kernels import ForbiddenError, forget_kernels
from graphwright_rewriters.verify.runtimes.executable import Executable, state_owner
from graphwright_rewriters.verify.runtimes.runner import Request, Runner, plain_settings
from graphwright_rewriters.verify.state.side import Side, Values, is_comparable
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError

CORERT = "the CoreRT executor"

# Every run has an order of its own. The first trials are also run in several, one against another.
_ORDERS_A_TRIAL = 3
_SHUFFLED_TRIALS = 4


class ProgramRunner(Runner):
    """Every run gives all the outputs. The graph that was lowered says what names stand for."""

    def __init__(self, executable: Executable, side: Side, program: Program) -> None:
        super().__init__(executable, plain_settings())
        self._side, self._program, graph = side, program, side.graph
        self._seeds, self._trials = itertools.count(), itertools.count()
        self._shared_names = {
            node.name: node.attr("shared_name")
            for node in graph.main.with_op("VarHandleOp")
            if node.attr("shared_name") != ANONYMOUS_NAME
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
        starting = self.starting_values()
        # Handles that share a name are one variable.
        shared = {key: self._shared_names.get(state_owner(key)) or key for key in starting}
        made = {shared[k]: tf.Variable(v, shape=tf.TensorShape(None)) for k, v in starting.items()}
        variables = {key: made[shared[key]] for key in starting}
        handles = {state_owner(key): variable.handle for key, variable in variables.items()}
        by_key = {name.encode(): handle for name, handle in handles.items()}
        by_key |= {
            self._shared_names[n]: h for n, h in handles.items() if self._shared_names.get(n)
        }
        # An input that no output needs may have any value.
        arguments = [
            handles.get(name, inputs.get(name, np.zeros(()))) for name in self._program.inputs
        ]
        if self.executable.is_random:
            forget_kernels()
        execution = Execution(self._program, next(self._seeds), by_key, seconds=seconds)
        try:
            results = execution.run([tf.convert_to_tensor(value) for value in arguments])
        except ForbiddenError as error:
            raise UnverifiableError(f"The reference executor never runs {error}.") from None
        finally:
            execution.close()
        found = dict(zip(self._side.find_all(self._program.outputs), results, strict=True))
        values = {
            label: _to_numpy(found[tensor])
            for label, tensor in self._side.results.items()
            if tensor in found and is_comparable(tensor)
        }
        return values | {
            key: _to_numpy(variable.read_value()) for key, variable in variables.items()
        }


def _to_numpy(tensor: tf.Tensor) -> Array:
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
