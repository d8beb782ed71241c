"""The one path that every request takes, whether it came by RPC, command line or Python call."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator

from graphwright_protos._reports import new_report
from graphwright_protos.errors import InvalidInputError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Interface, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form, RewriteOptions, VerifyMode
from graphwright_rewriters import formats
from graphwright_rewriters.diff.graphs import diff_graphs
from graphwright_rewriters.diff.inspection import inspect_graph
from graphwright_rewriters.formats import Files, GraphModel
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.check import check_scope
from graphwright_rewriters.graph.interface import set_interface
from graphwright_rewriters.limits import MAX_LISTED
from graphwright_rewriters.pipeline import format_pipeline, list_passes, parse_pipeline, run_passes

__all__ = ["diff", "inspect", "list_passes", "rewrite"]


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


@_collector_paused()
def rewrite(
    files: Files, options: RewriteOptions, progress: Callable[[str], None] = lambda stage: None
) -> tuple[Files, Report]:
    """Load a model, run the pipeline, save, diff and verify. `progress` is told each stage."""
    if options.form not in Form.values() or options.verify not in VerifyMode.values():
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION, "The request's `form` or `verify` is not a known value."
        )
    passes = parse_pipeline(options.pipeline if options.HasField("pipeline") else "training")
    report = new_report(pipeline=format_pipeline(passes))
    progress("load")
    before = formats.load(files)
    after = before.copy()
    with _index(after) as graph:
        set_interface(graph, options.inputs, options.outputs)
        report.interface.CopyFrom(_describe_interface(graph, options))
        report.passes.extend(run_passes(graph, passes, progress))
        graph.store()
    progress("save")
    result = after.save(options.form)
    progress("diff")
    report.diff.CopyFrom(
        diff_graphs(before.graph_def, after.graph_def, (_size(files), _size(result)))
    )
    report.verification.verdict = Verification.VERDICT_NOT_VERIFIED
    report.verification.reason = "This release does not run models."
    if options.verify == VerifyMode.VERIFY_MODE_REQUIRE:
        raise NotVerifiedError(ErrorReason.NOT_VERIFIED, report.verification.reason)
    return result, report


@_collector_paused()
def inspect(files: Files) -> Inspection:
    model = formats.load(files)
    with _index(model) as graph:
        return inspect_graph(graph, model.description, _size(files))


@_collector_paused()
def diff(before: Files, after: Files) -> Diff:
    models = formats.load(before), formats.load(after)
    for model in models:
        with _index(model):
            pass
    return diff_graphs(models[0].graph_def, models[1].graph_def, (_size(before), _size(after)))


def _index(model: GraphModel) -> Graph:
    """Index a model's graph and check its structure. An error names the file."""
    try:
        graph = Graph(model.graph_def)
        for scope in graph.all_scopes():
            check_scope(scope)
    except InvalidInputError as error:
        raise InvalidInputError(ErrorReason.Value(error.reason), f"{model.name}: {error}") from None
    return graph


def _describe_interface(graph: Graph, options: RewriteOptions) -> Interface:
    return Interface(
        inputs=[tensor.name for tensor in graph.inputs[:MAX_LISTED]],
        input_count=len(graph.inputs),
        outputs=[tensor.name for tensor in graph.outputs[:MAX_LISTED]],
        output_count=len(graph.outputs),
        output_source=Interface.SOURCE_REQUEST if options.outputs else Interface.SOURCE_UNCONSUMED,
    )


def _size(files: Files) -> int:
    return sum(map(len, files.values()))
