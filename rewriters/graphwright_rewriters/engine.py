"""The one path that every request takes, whether it came by RPC, command line or Python call."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence

from graphwright_protos._messages.reports import new_report
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import Choice, RewriteOptions, VerifyMode, VerifyOptions
from graphwright_rewriters import models
from graphwright_rewriters import verify as verification
from graphwright_rewriters.execution.libraries import load_op_libraries
from graphwright_rewriters.graph.ops import find_custom_ops_with
from graphwright_rewriters.models import Files
from graphwright_rewriters.pipeline import Step, format_pipeline, list_passes
from graphwright_rewriters.pipeline.plugging import load_plugins
from graphwright_rewriters.request import accepting, converting, editing, settling, warming
from graphwright_rewriters.support import buffers, memory, sandbox
from graphwright_rewriters.verify.verdicts import not_verified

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
    named = [*settling.check_request(options), *steps]
    verifying = options.verify != VerifyMode.VERIFY_MODE_OFF
    # Each `del` frees what passes have made of the weights, for the next step to use.
    with _collector_paused():
        progress("load")
        before, size = models.load(files, options.choice), _size(files)
        mapped = [content for content in files.values() if buffers.spans(content)]
        del files
        before, passes, options, source, warnings = settling.settle(before, named, options)
        report = new_report(pipeline=format_pipeline(passes), warnings=warnings)
        if verifying:
            sandbox.warm_up()
        with editing.blaming_malformed_nodes(before):
            after = editing.edit(
                before, passes, options, report, progress, explains=bool(options.explain)
            )
        if options.warm_up:
            after = warming.with_requests(before, after, options)
        report.interface.output_source = source
        progress("save")
        for content in mapped:
            buffers.drop_pages(content)
        report.diff.CopyFrom(after.diff_from(before, (size, 0)))
        if not verifying:
            del before
        if settling.converts(options):
            progress("convert")
            result = converting.convert(after, report)
        else:
            result = after.save(options.form)
        progress("diff")
        report.diff.after.bytes = _size(result)
        verdict = not_verified("The check was turned off.")
        if verifying:
            progress("verify")
            size = max(size, _size(result))
            # Check what the caller will get: the files, not the model they were made from.
            written = verification.Written(result, Choice(tags=options.choice.tags))
            if after.lowered_from:
                verdict = accepting.verify_lowering(before, after, passes, options, size)
            elif settling.converts(options):
                verdict = accepting.verify_conversion(before, after, written, passes, options, size)
            else:
                del after
                memory.give_back()
                verdict = accepting.verify_rewrite(before, written, passes, options, size)
            accepting.accept(verdict, passes, options)
            if options.warm_up:
                warming.check_verdict(verdict)
        report.verification.CopyFrom(verdict)
        return result, report


@_collector_paused()
def verify(before: Files, after: Files, options: VerifyOptions) -> Verification:
    verification.check_options(options.check)
    first, second = models.load(before, options.choice), models.load(after, options.choice)
    settling.check_verifiable(first, second)
    sandbox.warm_up()
    first, second, options = first.settle_comparison(second, options)
    first.check(options.inputs, options.outputs)
    second.check((), options.outputs)
    return verification.verify(first, second, options, max(_size(before), _size(after)))


@_collector_paused()
def inspect(files: Files, choice: Choice | None = None) -> Inspection:
    return models.load(files, choice).inspect(_size(files))


@_collector_paused()
def diff(before: Files, after: Files, choice: Choice | None = None) -> Diff:
    first, second = models.load(before, choice), models.load(after, choice)
    settling.check_same_family(first, second)
    first.check()
    second.check()
    return second.diff_from(first, (_size(before), _size(after)))


def _size(files: Files) -> int:
    return sum(map(len, files.values()))
