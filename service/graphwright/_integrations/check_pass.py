"""Trying one pass in the caller's own process, where a debugger and a traceback reach it."""

from __future__ import annotations

from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright._client.calls import to_files
from graphwright._client.options import Names, read_values, resolve
from graphwright._client.result import Result, result_of
from graphwright._client.spelling import as_keyword, errors_respelled, respell_all
from graphwright._workers.versions import require_supported_tensorflow
from graphwright_rewriters import engine
from graphwright_rewriters.options import Check
from graphwright_rewriters.pipeline.catalog import check_definition
from graphwright_rewriters.rewriting import PatternPass


def check_pass(
    rule: PatternPass,
    graph_def: GraphDef,
    *,
    declines: str | None = None,
    outputs: Names = (),
    check: Check | None = None,
) -> Result:
    """Run a pass over a graph, and assert that it fired and that the result is verified.

    Args:
        rule: The pass, with its options. It need not be installed.
        graph_def: The graph, which is not changed.
        declines: Assert instead that the pass changed nothing, for a reason that has this text.
        outputs: As for `graphwright.rewrite`.
        check: The same.

    Raises:
        AssertionError: The pass did not fire, or did not decline as it was to.
        VerificationError: The result computes something else, or cannot be verified.
    """
    require_supported_tensorflow()
    check_definition(type(rule))
    with errors_respelled(as_keyword):
        values = read_values(
            {"pipeline": "", "outputs": outputs, "verify": "require", "check": check}
        )
        files, report = engine.rewrite(to_files(graph_def), resolve(values).options, steps=[rule])
    respell_all(report, as_keyword)
    [run] = report.passes
    reasons = [group.reason for group in run.declined]
    said = f"it declined, since {'; '.join(reasons)}" if reasons else "it declined nothing"
    if declines is None and not run.changes:
        raise AssertionError(f"{rule.name} did not fire, and {said}.")
    if declines is not None and (run.changes or not any(declines in text for text in reasons)):
        did = "fired" if run.changes else "did not fire"
        raise AssertionError(f"{rule.name} was to decline with {declines!r}. It {did}, and {said}.")
    return result_of(files, report, GraphDef, is_written=False)
