"""The driver: the one path of every request, whether it came by RPC, command line or Python call.

`rewrite` shows the whole way. Each of its stages has a module in `driver/`.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphwright_protos.errors import InvalidInputError, ModelsDifferError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters import formats
from graphwright_rewriters import verify as verifier
from graphwright_rewriters.driver import budget, fixed_sizes
from graphwright_rewriters.driver.build import build
from graphwright_rewriters.driver.emit import Output
from graphwright_rewriters.driver.plan import Plan, make_plan
from graphwright_rewriters.driver.verdicts import accept, verify_output
from graphwright_rewriters.formats import Files, IRKind, Model, size_of
from graphwright_rewriters.formats.interface.loadable import names_lost_tensors
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.options import DEFAULT_OPTIONS, Options
from graphwright_rewriters.pipeline import Progress, Step, no_progress
from graphwright_rewriters.verify.verdicts import on_target


def rewrite(
    files: Files,
    options: Options,
    progress: Progress = no_progress,
    *,
    steps: Sequence[Step] = (),
    exact_verdict: Verification | None = None,
) -> tuple[Files, Report]:
    """Any `steps` run after those of the pipeline, and need be in no catalogue.

    A caller that has verified the pipeline without its lossy passes gives that `exact_verdict`.
    """
    with _collector_paused():
        progress("load")
        plan = make_plan(files, options, steps)
        del files  # They may be gigabytes, and the model holds what it needs of them.
        if options.verify != "off":
            sandbox.warm_up()
            # A measured error would hide a fault of another pass, so those are verified first.
            plan = replace(plan, skips_lossy=plan.is_lossy)
        try:
            output = _compile(plan, progress, exact_verdict)
        except (InvalidInputError, ModelsDifferError) as failure:
            if not fixed_sizes.may_mend(failure, plan):
                raise
            output = _compile_at_fixed_sizes(plan, failure, progress)
        if plan.skips_lossy:
            output = budget.approximate(output, progress)
    return output.files, output.report


def _compile(plan: Plan, progress: Progress, known: Verification | None = None) -> Output:
    """Run the passes, write the result in its format, and hold that against the original."""
    output = build(plan, progress)
    if plan.options.verify != "off":
        progress("verify")
        output.report.verification.CopyFrom(known or verify_output(output))
        accept(output.report.verification, output.plan)
    return output


def _compile_at_fixed_sizes(plan: Plan, failure: Exception, progress: Progress) -> Output:
    """The most open file that converts. If one with all its sizes fixed does not, none does."""
    if not (plans := fixed_sizes.plans(plan)):
        raise failure
    try:
        fixed = _compile(plans.pop(), progress)
    except (InvalidInputError, ModelsDifferError, NotVerifiedError) as error:
        # What stops it at fixed sizes is the real obstacle.
        raise error if error.reason == "CANNOT_CONVERT" else failure from None
    for more_open in plans:
        with contextlib.suppress(InvalidInputError, ModelsDifferError, NotVerifiedError):
            return _compile(more_open, progress)
    return fixed


def verify(before: Files, after: Files, options: Options) -> Verification:
    with _collector_paused():
        first, second = formats.load(before, options), formats.load(after, options)
        if first.ir_kind is IRKind.LITE:
            raise InvalidInputError(
                ErrorReason.UNSUPPORTED_FORMAT,
                f"{first.name} is a TensorFlow Lite model, which has to be the second. Give the "
                "model that it was converted from first.",
            )
        if (first.ir_kind, second.ir_kind) != (IRKind.GRAPH, IRKind.LITE):
            _check_same_kind(first, second)
        sandbox.warm_up()
        first, second, options = first.resolve_comparison(second, options)
        first.check(options.inputs, options.outputs)
        if not names_lost_tensors(second):  # The check calls that a difference.
            second.check((), options.outputs)
        size = max(size_of(before), size_of(after))
        strict = replace(options, check=options.check.without_budget())
        verdict = verifier.verify(first, second, strict, size)
        is_apart = verdict.verdict == Verification.VERDICT_DIFFERENT and verdict.difference.runtime
        if is_apart and options.check.has_budget and first.ir_kind is IRKind.GRAPH:
            verdict = verifier.verify(first, second, options, size)
        return on_target(verdict, options.target)


def inspect(files: Files, options: Options = DEFAULT_OPTIONS) -> Inspection:
    with _collector_paused():
        return formats.load(files, options).inspect(size_of(files))


def diff(before: Files, after: Files, options: Options = DEFAULT_OPTIONS) -> Diff:
    with _collector_paused():
        first, second = formats.load(before, options), formats.load(after, options)
        _check_same_kind(first, second)
        first.check()
        second.check()
        return second.diff_from(first, (size_of(before), size_of(after)))


def _check_same_kind(first: Model, second: Model) -> None:
    if first.ir_kind is not second.ir_kind:
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"{first.name} ({first.description}) cannot be compared with {second.name} "
            f"({second.description}). Give two graphs, or two HLO modules.",
        )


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
