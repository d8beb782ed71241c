"""Running one allowlisted op at a time, eagerly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core

from graphwright_rewriters.execution.allowlist import family_of
from graphwright_rewriters.execution.runtime import RunError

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


def forget_kernels() -> None:
    """Make seeded random ops draw from their beginning again."""
    context.context().clear_kernel_cache()
