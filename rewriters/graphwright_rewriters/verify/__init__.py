"""Whether two models compute the same thing, found out by running both.

The folders are the steps of the work: `interface`, `inputs`, `state`, `runtimes` and `judging`.
`graphs` and `modules` take two models through them, and `comparison` through one signature.
"""

from __future__ import annotations

import math
import time

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import CheckOptions, ErrorReason, VerifyOptions
from graphwright_rewriters import sandbox
from graphwright_rewriters.formats import GraphModel, Model
from graphwright_rewriters.formats.mlir import LoweredModel
from graphwright_rewriters.verify.graphs import verify_graphs
from graphwright_rewriters.verify.modules import obstacle, verify_modules
from graphwright_rewriters.verify.verdicts import not_verified

_DEFAULT_SECONDS = 120
_MAX_SECONDS = 86_400
_DEFAULT_MEMORY_BYTES = 4 << 30
_MAX_MEMORY_BYTES = 1 << 50
_DEFAULT_MEMORY_PER_MODEL_BYTE = 24


def check_options(options: CheckOptions) -> None:
    for name in ("rtol", "atol", "max_seconds"):
        value = getattr(options, name)
        if not (math.isfinite(value) and value >= 0):
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION, f"{name} must be a number of at least 0, not {value}."
            )


def verify(
    before: Model,
    after: Model | LoweredModel,
    options: VerifyOptions,
    size: int,
    *,
    is_written: bool = True,
) -> Verification:
    """Compare two models, the larger of `size` bytes, within the budget that the options give.

    A second model that is not written is on its way to a runtime that sets it up by itself.
    """
    check = options.check
    default_memory = max(_DEFAULT_MEMORY_BYTES, _DEFAULT_MEMORY_PER_MODEL_BYTE * size)
    budget = sandbox.Budget(
        min(check.max_seconds or _DEFAULT_SECONDS, _MAX_SECONDS),
        min(check.max_memory_bytes or default_memory, _MAX_MEMORY_BYTES),
    )
    start = time.perf_counter()
    try:
        if isinstance(before, GraphModel):
            arguments = before, after, options, budget, is_written
            verification = sandbox.Call(budget, verify_graphs, *arguments).result()
        elif reason := obstacle(before, budget):
            verification = not_verified(reason)
        else:
            call = sandbox.Call(budget, verify_modules, before, after, check, budget.seconds)
            verification = call.result()
    except sandbox.FailedError as error:
        verification = not_verified(
            f"The check {error}. The model may have a malformed node; if TensorFlow runs it, this "
            "is a fault in Graphwright.",
            interrupted=True,
        )
    except sandbox.StoppedError as error:
        verification = not_verified(
            f"The check {error}. Supply shapes that suit the model or a real sample, or raise the "
            "budget (--verify-seconds, --verify-memory).",
            interrupted=True,
        )
    verification.seconds = time.perf_counter() - start
    return verification
