"""Whether two models compute the same thing, found out by running both.

The folders are the steps of the work: `interface`, `inputs`, `state`, `runtimes` and `judging`.
`graphs` and `modules` take two models through them, and `comparing` through one signature.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters import formats
from graphwright_rewriters.formats import Files, IRKind, Model, Result
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.options import Options
from graphwright_rewriters.support import container
from graphwright_rewriters.targets import Feature
from graphwright_rewriters.verify import graphs, modules
from graphwright_rewriters.verify.comparisons.sensitivity import Search
from graphwright_rewriters.verify.runs.variants import Variants
from graphwright_rewriters.verify.terms import STRICT, Terms
from graphwright_rewriters.verify.verdicts import not_verified

_EQUIVALENT = Verification.VERDICT_EQUIVALENT
_DEFAULT_SECONDS = 120
_MAX_SECONDS = 86_400
_DEFAULT_MEMORY_BYTES = 4 << 30
_MAX_MEMORY_BYTES = 1 << 50
_DEFAULT_MEMORY_PER_MODEL_BYTE = 24


class _Check(NamedTuple):
    """How the models of one kind of IR are run."""

    compare: Callable[[Any, Any, Options, sandbox.Budget, Terms], Verification]
    obstacle: Callable[[Any, sandbox.Budget], str | None] = lambda model, budget: None
    """Why a model cannot be run, where that can be told without starting a process."""


_CHECKS = {
    IRKind.GRAPH: _Check(graphs.verify_graphs),
    IRKind.HLO: _Check(modules.verify_modules, modules.obstacle),
}


def verify(
    before: Model,
    after: Result | Files,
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
    check, terms = options.check, terms._replace(may_need_xla=options.target.has(Feature.XLA))
    default_memory = max(_DEFAULT_MEMORY_BYTES, _DEFAULT_MEMORY_PER_MODEL_BYTE * size)
    default_memory = min(default_memory, container.memory_limit() // 2)  # There are two checkers.
    budget = sandbox.Budget(
        min(check.max_seconds or _DEFAULT_SECONDS, _MAX_SECONDS),
        min(check.max_memory_bytes or default_memory, _MAX_MEMORY_BYTES),
    )
    start = time.perf_counter()
    try:
        if reason := _CHECKS[before.ir_kind].obstacle(before, budget):
            verification = not_verified(reason)
        else:
            compare = _CHECKS[before.ir_kind].compare
            if variants:
                compare = functools.partial(graphs.verify_graphs, search=Search(variants))
            call = sandbox.Call(budget, _compare, compare, before, after, options, budget, terms)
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
            "budget with `check.max_seconds` or `check.max_memory_bytes`.",
            interrupted=True,
        )
    is_passed = verification.verdict in (_EQUIVALENT, Verification.VERDICT_APPROXIMATE)
    if is_passed and not variants and (obstacle := options.target.obstacle_here()):
        verification.verdict = Verification.VERDICT_NOT_VERIFIED
        verification.reason = f"{obstacle} The models agreed on the CPU here."
    verification.seconds = time.perf_counter() - start
    return verification


def _compare(
    compare: Callable[..., Verification],
    before: Model,
    after: Result | Files,
    options: Options,
    budget: sandbox.Budget,
    terms: Terms,
) -> Verification:
    second = after if isinstance(after, Result) else formats.load(after, Options(tags=options.tags))
    return compare(before, second, options, budget, terms)
