"""A lowered program on the reference executor of CoreRT's dialect."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graphwright_rewriters.corert.executor import Execution
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.isolation.kernels import forget_kernels
from graphwright_rewriters.isolation.session import as_array
from graphwright_rewriters.runtimes.base import Request, Runner, Runtime, Values
from graphwright_rewriters.runtimes.executable import state_owner


class LinkedProgram(NamedTuple):
    program: Program
    shared_names: Mapping[str, bytes]
    """Those of its variables. Handles that share a name are one variable."""
    is_random: bool


class CoreRT(Runtime[LinkedProgram]):
    name = "the CoreRT executor"

    def load(self, program: LinkedProgram) -> Runner:
        return _Executor(program)


class _Executor(Runner):
    """A request brings all the variables. Each run has the ops in an order of its own."""

    def __init__(self, linked: LinkedProgram) -> None:
        self._program, self._shared_names, self._is_random = linked
        self._seeds = itertools.count()

    def run(self, request: Request, seconds: float) -> Values:
        starting, names = request.state, self._shared_names
        shared = {key: names.get(state_owner(key)) or key for key in starting}
        made = {shared[k]: tf.Variable(v, shape=tf.TensorShape(None)) for k, v in starting.items()}
        variables = {key: made[shared[key]] for key in starting}
        handles = {state_owner(key): variable.handle for key, variable in variables.items()}
        by_key = {name.encode(): handle for name, handle in handles.items()}
        by_key |= {names[name]: handle for name, handle in handles.items() if names.get(name)}
        # An input that no output needs may have any value.
        given = request.inputs | handles
        arguments = [given.get(name, np.zeros(())) for name in self._program.inputs]
        if self._is_random:
            forget_kernels()
        execution = Execution(self._program, next(self._seeds), by_key, seconds=seconds)
        try:
            results = execution.run([tf.convert_to_tensor(value) for value in arguments])
        finally:
            execution.close()
        found = dict(zip(self._program.outputs, results, strict=True))
        tensors = {name: found[name] for name in request.outputs} | variables
        return {name: as_array(tensor.numpy()) for name, tensor in tensors.items()}
