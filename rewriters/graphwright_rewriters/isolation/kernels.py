"""Running one allowlisted op at a time, eagerly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.framework import ops

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.tensors import shape_from_proto
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.allowlist import is_listed, names_file, runs_functions
from graphwright_rewriters.isolation.session import RunError, as_array

LOCAL_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


class ForbiddenError(Exception):
    """An op is not on the allowlist. The message is its name."""


def run_kernel(
    op: str,
    inputs: Sequence[tf.Tensor],
    attrs: Mapping[str, Any],
    outputs: int,
    device: str = LOCAL_CPU,
) -> list[tf.Tensor]:
    """Run an op that calls no function. Attributes are Python values, with dtypes as numbers."""
    is_control = runs_functions(op) and not op.startswith(("Optional", "ToBool"))
    if not is_listed(op) or names_file(op, attrs.get) or is_control:
        raise ForbiddenError(op)
    eager = context.context()
    eager.ensure_initialized()
    flat = sum(attrs.items(), ())
    try:
        results = pywrap_tfe.TFE_Py_Execute(eager._handle, device, op, list(inputs), flat, outputs)
    except core._NotOkStatusException as error:
        raise RunError(core._status_to_exception(error)) from None
    except (tf.errors.OpError, TypeError, ValueError) as error:
        raise RunError(error) from None
    return list(results or ())


def run_node(node: Node, inputs: Sequence[Array]) -> list[Array]:
    """Run a well-formed node's op on these values, on the CPU."""
    attrs = {}
    for name in node.attr_names:
        value = node.attr(name)
        if value is None:
            raise RunError(ValueError(f"The attribute {name!r} is missing or damaged"))
        attrs[name] = shape_from_proto(value) if isinstance(value, TensorShapeProto) else value
    context.ensure_initialized()
    try:
        # Unlike `tf.constant`, this is eager even while the caller traces a function.
        tensors = [
            ops.EagerTensor(value, LOCAL_CPU, dtype)
            for value, dtype in zip(inputs, node.input_dtypes or (), strict=True)
        ]
    except (TypeError, ValueError) as error:
        raise RunError(error) from None
    results = run_kernel(node.op, tensors, attrs, len(node.output_dtypes or ()))
    return [as_array(result._numpy()) for result in results]


def forget_kernels() -> None:
    """Make seeded random ops draw from their beginning again."""
    context.context().clear_kernel_cache()
