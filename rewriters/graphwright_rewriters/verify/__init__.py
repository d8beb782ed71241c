"""Whether two models compute the same thing, found out by running both.

`graphs` and `modules` take two models through a check, and `comparisons` through one signature.
`interface` and `state` find what to feed, fetch and set up. `runs` and `deployed` run the models in
the reference and in the target's runtimes, and `checks` judges their answers.
"""

from __future__ import annotations

import time
from typing import Any

from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters import formats
from graphwright_rewriters.formats import Artifact, Files, Model
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.hlo_module import HloModel
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.support import container
from graphwright_rewriters.verify import graphs, modules
from graphwright_rewriters.verify.comparisons.variants import Search, Variants
from graphwright_rewriters.verify.terms import STRICT, Terms
from graphwright_rewriters.verify.verdicts import FatalFailure, not_verified

_DEFAULT_SECONDS = 120
_MAX_SECONDS = 86_400
_DEFAULT_MEMORY_BYTES = 4 << 30
_MAX_MEMORY_BYTES = 1 << 50
_DEFAULT_MEMORY_PER_MODEL_BYTE = 24


def verify(
    before: Model,
    after: Artifact | Files,
    options: Options,
    size: int,
    terms: Terms = STRICT,
    *,
    variants: Variants | None = None,
) -> Verification:
    """Compare two models, the larger of `size` bytes, within the budget that the options give.

    Files are loaded in the checker alone, as a result's caller would load them. With a budget,
    errors are measured. With `variants` too, the weights to keep in float are found.
    """
    budget, start = budget_for(options.check, size), time.perf_counter()
    try:
        if isinstance(before, HloModel) and (reason := modules.obstacle(before, budget)):
            verification = not_verified(reason)
        else:
            arguments = before, after, options, budget, terms, variants
            found = sandbox.CheckerCall(budget, _compare, *arguments).result()
            verification = found.verdict() if isinstance(found, FatalFailure) else found
    except sandbox.FailedError as error:
        verification = not_verified(
            f"The check {error}. The model may have a malformed node; if TensorFlow runs it, this "
            "is a fault in Graphwright.",
            interrupted=True,
        )
    except sandbox.StoppedError as error:
        verification = not_verified(
            f"The check {error}. Supply shapes that suit the model or a real sample, or raise the "
            "budget with `check.max_seconds` or `check.max_memory_bytes`.",
            interrupted=True,
        )
    verification.seconds = time.perf_counter() - start
    return verification


def budget_for(check: Check, size: int) -> sandbox.Budget:
    """The time and memory for running a model of `size` bytes."""
    default_memory = max(_DEFAULT_MEMORY_BYTES, _DEFAULT_MEMORY_PER_MODEL_BYTE * size)
    default_memory = min(default_memory, container.memory_limit() // 2)  # There are two checkers.
    return sandbox.Budget(
        min(check.max_seconds or _DEFAULT_SECONDS, _MAX_SECONDS),
        min(check.max_memory_bytes or default_memory, _MAX_MEMORY_BYTES),
    )


def _compare(
    before: Model,
    after: Artifact | Files,
    options: Options,
    budget: sandbox.Budget,
    terms: Terms,
    variants: Variants | None,
) -> Verification:
    second: Any = (
        after if isinstance(after, Artifact) else formats.load(after, Options(tags=options.tags))
    )
    if isinstance(before, HloModel):
        return modules.verify_modules(before, second, options.check, budget)
    assert isinstance(before, GraphModel)
    search = Search(variants) if variants else None
    return graphs.verify_graphs(before, second, options, budget, terms, search)
