"""A reference executor, which runs a program's ops in any order that operands and chains allow."""

from __future__ import annotations

import contextlib
import math
import random
import secrets
import struct
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphwright_rewriters.analysis.effects import ANONYMOUS_NAME
from graphwright_rewriters.corert import program
from graphwright_rewriters.corert.attributes import DTYPES
from graphwright_rewriters.corert.program import FuncOp, Operation, Program, Value
from graphwright_rewriters.graph.traits import Effect, effect_of
from graphwright_rewriters.isolation.kernels import LOCAL_CPU, ForbiddenError, run_kernel
from graphwright_rewriters.isolation.session import RunError

_CHAIN = None


class Execution:
    """One run of a program. Its resources are its own, and go when it is closed."""

    def __init__(
        self,
        lowered: Program,
        seed: int,
        variables: Mapping[bytes, tf.Tensor],
        *,
        use_remote_tasks: bool = False,
        seconds: float = math.inf,
    ) -> None:
        """`variables` has handles by shared name or, for an anonymous variable, by its node."""
        self._entry = lowered.functions[0]
        self._functions = {function.name: function for function in lowered.functions[1:]}
        self._order = random.Random(seed)
        self._variables = variables
        self._use_remote_tasks = use_remote_tasks
        self._deadline = time.monotonic() + seconds
        self._prefix = secrets.token_hex(8).encode()
        self._made: list[tf.Tensor] = []

    def run(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._call(self._entry, [_CHAIN, *inputs])[1:]

    def close(self) -> None:
        for handle in self._made:
            with contextlib.suppress(RunError):
                run_kernel(
                    "DestroyResourceOp", [handle], {"ignore_lookup_error": True}, 0, handle.device
                )

    def _call(self, function: FuncOp, arguments: Sequence[Any]) -> list[Any]:
        if time.monotonic() > self._deadline:
            raise RunError(tf.errors.DeadlineExceededError(None, None, "The program ran too long"))
        values = dict(zip(function.arguments, arguments, strict=True))
        *ops, end = function.ops
        users: defaultdict[Value, list[int]] = defaultdict(list)
        missing = [0] * len(ops)
        for index, op in enumerate(ops):
            for operand in op.operands:
                if operand not in values:
                    users[operand].append(index)
                    missing[index] += 1
        ready = [index for index, count in enumerate(missing) if not count]
        # Whatever the return does not wait for may as well never run, and here it does not.
        while ready and not all(operand in values for operand in reversed(end.operands)):
            place = self._order.randrange(len(ready))
            ready[place], ready[-1] = ready[-1], ready[place]
            op = ops[ready.pop()]
            results = self._step(op, [values[operand] for operand in op.operands])
            for result, value in zip(op.results, results, strict=True):
                values[result] = value
                for index in users.pop(result, ()):
                    missing[index] -= 1
                    if not missing[index]:
                        ready.append(index)
        return [values[operand] for operand in end.operands]

    def _step(self, op: Operation, operands: list[Any]) -> list[Any]:
        def callee(key: str) -> FuncOp:
            return self._functions[op.attrs[key].name]

        match op.name:
            case "corert.executeop":
                return self._execute(op, operands[0], operands[1:], len(op.results))
            case "corert.executeop.seq":
                return [_CHAIN, *self._execute(op, operands[0], operands[2:], len(op.results) - 1)]
            case "corert.const_dense_tensor":
                return [_python_value(op.attrs["value"])]
            case "corert.const_string_tensor":
                return [
                    tf.constant(
                        np.array(op.attrs["value"], object).reshape(op.attrs["shape"]), tf.string
                    )
                ]
            case "corert.get_op_handler":
                name = op.attrs["op_handler_name"].decode()
                return [name if self._use_remote_tasks and name.startswith("/job:") else LOCAL_CPU]
            case "tfrt.call":
                return self._call(callee("callee"), operands)
            case "corert.cond":
                branch = "a_true_fn" if _is_true(operands[0]) else "b_false_fn"
                return self._call(callee(branch), operands[1:])
            case "corert.while":
                while _is_true(self._call(callee("a_cond_fn"), operands)[1]):
                    operands = self._call(callee("b_body_fn"), operands)
                return operands
        # Chains, contexts and task handles carry no data. They order ops by being operands.
        return [_CHAIN]

    def _execute(
        self, op: Operation, device: str, inputs: list[tf.Tensor], count: int
    ) -> list[tf.Tensor]:
        name = op.attrs["op_name"].decode().removeprefix("tf.")
        functions = dict(op.attrs["op_func_attrs"])
        if name in ("Case", "StatelessCase"):
            branches, index = functions[b"branches"], int(inputs[0])
            branch = branches[index if 0 <= index < len(branches) else -1]
            return self._call(self._functions[branch], [_CHAIN, *inputs[1:]])[1:]
        if functions:
            raise ForbiddenError(name)
        attrs = {key.decode(): _python_value(value) for key, value in op.attrs["op_attrs"]}
        if effect_of(name) != Effect.MAKER or "shared_name" not in attrs:
            return run_kernel(name, inputs, attrs, count, device)
        shared_name = attrs["shared_name"]
        key = op.source.encode() if shared_name in (b"", ANONYMOUS_NAME) else shared_name
        if key in self._variables:
            return [self._variables[key]]
        if shared_name != ANONYMOUS_NAME:
            attrs["shared_name"] = self._prefix + key
        handles = run_kernel(name, inputs, attrs, count, device)
        self._made += handles[:1]
        return handles


def _is_true(predicate: tf.Tensor) -> bool:
    return bool(run_kernel("ToBool", [predicate], {"T": predicate.dtype.as_datatype_enum}, 1)[0])


def _python_value(value: Any) -> Any:
    match value:
        case list():
            return list(map(_python_value, value))
        case program.FloatAttr(bits):
            return struct.unpack(">f", bits.to_bytes(4))[0]
        case program.TypeAttr():
            return DTYPES[value].as_datatype_enum
        case program.ShapeAttr(sizes):
            return None if sizes is None else list(sizes)
        case program.DenseAttr(kind, sizes, content):
            flat = np.frombuffer(content, DTYPES[kind].as_numpy_dtype)
            array = np.full(sizes, flat[0]) if flat.size == 1 else flat.reshape(sizes)
            return tf.constant(array, DTYPES[kind])
    return value
