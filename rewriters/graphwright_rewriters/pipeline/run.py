"""Run passes one after another, timing each and checking what it leaves."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from graphwright_protos.errors import InternalError, InvalidInputError
from graphwright_protos.v1.report_pb2 import PassReport
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.check import check_edits, check_no_calls_to
from graphwright_rewriters.passes.base import Log, Pass


def run_passes(
    graph: Graph, passes: Iterable[Pass], progress: Callable[[str], None]
) -> list[PassReport]:
    reports = []
    for step in passes:
        progress(step.name)
        log = Log()
        nodes_before = graph.node_count
        functions_before = set(graph.functions)
        start = time.perf_counter()
        step.run(graph, log)
        seconds = time.perf_counter() - start
        try:
            for scope in graph.all_scopes():
                check_edits(scope)
            if removed := functions_before - graph.functions.keys():
                check_no_calls_to(removed, graph.all_scopes())
        except InvalidInputError as error:
            raise InternalError(
                ErrorReason.BROKEN_PASS,
                f"The pass {step.name} broke the graph, which is a fault in Graphwright. "
                f"Leave it out of the pipeline to go on. {error}",
            ) from error
        reports.append(
            log.to_report(
                name=step.name,
                seconds=seconds,
                nodes_before=nodes_before,
                nodes_after=graph.node_count,
            )
        )
    return reports
