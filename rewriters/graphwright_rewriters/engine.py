"""The one path that every request takes, whether it came by RPC, command line or Python call."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Callable, Iterator, Sequence

from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import Choice, RewriteOptions, VerifyOptions
from graphwright_rewriters import formats
from graphwright_rewriters import verify as verification
from graphwright_rewriters.formats import Files, IRKind, size_of
from graphwright_rewriters.graph.ops import find_custom_ops_with
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.libraries import load_op_libraries
from graphwright_rewriters.pipeline import Step, list_passes, passes_in
from graphwright_rewriters.pipeline.plugins import load_plugins
from graphwright_rewriters.request import settling
from graphwright_rewriters.request.approximating import approximate
from graphwright_rewriters.request.carrying import carry_out
from graphwright_rewriters.verify.accuracy import Allowance, without_budget
from graphwright_rewriters.verify.interface.loadability import names_lost_tensors

__all__ = [
    "diff",
    "find_custom_ops_with",
    "inspect",
    "list_passes",
    "load_op_libraries",
    "load_plugins",
    "rewrite",
    "verify",
]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """An index is millions of live objects, and scanning them would be most of the cost."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def rewrite(
    files: Files,
    options: RewriteOptions,
    progress: Callable[[str], None] = lambda stage: None,
    *,
    steps: Sequence[Step] = (),
) -> tuple[Files, Report]:
    """Load a model, run the pipeline, save, diff and verify. `progress` is told each stage.

    Any `steps` run after those of the pipeline, and need be in no catalogue.
    """
    skipped: list[str] = []
    named = [*settling.check_request(options, skipped), *steps]
    with _collector_paused():
        if any(step.is_lossy for step in passes_in(named)):
            result, report = approximate(files, named, options, progress)
        else:
            result, report, *_ = carry_out(files, named, options, progress)
    report.warnings.extend(skipped)
    return result, report


@_collector_paused()
def verify(before: Files, after: Files, options: VerifyOptions) -> Verification:
    verification.check_options(options.check)
    first, second = formats.load(before, options.choice), formats.load(after, options.choice)
    settling.check_verifiable(first, second)
    sandbox.warm_up()
    first, second, options = first.settle_comparison(second, options)
    first.check(options.inputs, options.outputs)
    if not names_lost_tensors(second):  # The check calls that a difference.
        second.check((), options.outputs)
    size, strict = max(size_of(before), size_of(after)), copy.deepcopy(options)
    strict.check.CopyFrom(without_budget(options.check))
    verdict = verification.verify(first, second, strict, size)
    is_apart = verdict.verdict == Verification.VERDICT_DIFFERENT and verdict.difference.runtime
    if is_apart and Allowance.of(options.check) and first.ir_kind is IRKind.GRAPH:
        return verification.verify(first, second, options, size)
    return verdict


@_collector_paused()
def inspect(files: Files, choice: Choice | None = None) -> Inspection:
    return formats.load(files, choice).inspect(size_of(files))


@_collector_paused()
def diff(before: Files, after: Files, choice: Choice | None = None) -> Diff:
    first, second = formats.load(before, choice), formats.load(after, choice)
    settling.check_same_family(first, second)
    first.check()
    second.check()
    return second.diff_from(first, (size_of(before), size_of(after)))
