"""Running one allowlisted op at a time, eagerly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core

from graphwright_rewriters.execution.allowlist import family_of
from graphwright_rewriters.execution.runtime import RunError
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.tensors import shape_from_proto
from graphwright_rewriters.graph.values import Array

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
    family = family_of(op)
    prints_to_file = op == "PrintV2" and not attrs["output_stream"].startswith((b"std", b"log("))
    if (
        family is None
        or prints_to_file
        or (family == "control flow" and not op.startswith(("Optional", "ToBool")))
    ):
        raise ForbiddenError(op)
    eager = context.context()
    eager.ensure_initialized()
    flat = tuple(item for pair in attrs.items() for item in pair)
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
    for attr in node.op_def.attr:
        value = node.attr(attr.name)
        if value is None:
            raise RunError(ValueError(f"The attribute {attr.name!r} is missing or damaged"))
        attrs[attr.name] = shape_from_proto(value) if attr.type == "shape" else value
    # The caller may be tracing a function, or building a graph of its own.
    with context.eager_mode(), tf.device(LOCAL_CPU):
        try:
            tensors = list(map(tf.constant, inputs, node.input_dtypes or ()))
        except (TypeError, ValueError) as error:
            raise RunError(error) from None
        results = run_kernel(node.op, tensors, attrs, len(node.output_dtypes or ()))
        return [np.asarray(result.numpy(), result.dtype.as_numpy_dtype) for result in results]


def forget_kernels() -> None:
    """Make seeded random ops draw from their beginning again."""
    context.context().clear_kernel_cache()
