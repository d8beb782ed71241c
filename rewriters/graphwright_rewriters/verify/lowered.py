"""A lowered program, as the second side of a comparison."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from graphwright_rewriters.corert.executor import Execution
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.execution.allowlist import family_of
from graphwright_rewriters.execution.kernels import ForbiddenError, forget_kernels
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.verify.compare import is_identical
from graphwright_rewriters.verify.side import Side, Values, is_comparable
from graphwright_rewriters.verify.state import state_owner
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError

# Every run has an order of its own. The first trials are also run in several, one against another.
_ORDERS_A_TRIAL = 3
_SHUFFLED_TRIALS = 4


class LoweredSide(Side):
    """Runs the program. The graph that it came from says only what its names stand for."""

    is_opaque = True

    def __init__(self, graph: Graph, label: str, program: Program) -> None:
        super().__init__(graph, label)
        self._program = program
        self._seeds, self._trials = itertools.count(), itertools.count()
        self._shared_names = {
            n.name: n.attr("shared_name") for n in graph.main.with_op("VarHandleOp")
        }
        nodes = {node.label: node for scope in graph.all_scopes() for node in scope}
        for op in (op for function in program.functions for op in function.ops):
            node = nodes.get(op.source)
            if node and family_of(node.op) == "random":
                for pair in op.attrs["op_attrs"]:
                    if pair[0] in (b"seed", b"seed2"):
                        pair[1] = node.attr(pair[0].decode())

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str],
        seconds: float,
        *,
        read_state: bool = False,
        overrides: Mapping[str, Array] | None = None,
    ) -> Values:
        # A program has no defaults, so it is given the graph's.
        unfed = [name for name in self._program.inputs if name in self.fed and name not in inputs]
        given = {**inputs, **(super().run(inputs, unfed, seconds) if unfed else {})}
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
        starting = self.state.starting_values()
        # Handles of one variable start from one array.
        by_array = {
            id(value): tf.Variable(value, shape=tf.TensorShape(None)) for value in starting.values()
        }
        variables = {key: by_array[id(value)] for key, value in starting.items()}
        handles = {state_owner(key): variable.handle for key, variable in variables.items()}
        by_key = {name.encode(): handle for name, handle in handles.items()}
        by_key |= {
            self._shared_names[n]: h for n, h in handles.items() if self._shared_names.get(n)
        }
        # An input that no output needs may have any value.
        arguments = [
            handles.get(name, inputs.get(name, np.zeros(()))) for name in self._program.inputs
        ]
        if self.is_random:
            forget_kernels()
        execution = Execution(self._program, next(self._seeds), by_key, seconds=seconds)
        try:
            results = execution.run([tf.convert_to_tensor(value) for value in arguments])
        except ForbiddenError as error:
            raise UnverifiableError(f"The reference executor never runs {error}.") from None
        finally:
            execution.close()
        found = zip(self.find_all(self._program.outputs), results, strict=True)
        values = {tensor.name: _to_numpy(value) for tensor, value in found if is_comparable(tensor)}
        return values | {
            key: _to_numpy(variable.read_value()) for key, variable in variables.items()
        }


def _to_numpy(tensor: tf.Tensor) -> Array:
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
