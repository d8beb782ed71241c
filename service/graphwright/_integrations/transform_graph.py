"""The Graph Transform Tool's Python function."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from graphwright._client.calls import AnyModel, Invocation
from graphwright._client.keywords import JobKeywords
from graphwright._client.options import JOB, Names, read_values, resolve
from graphwright._client.signatures import takes
from graphwright_protos.v1.report_pb2 import Report, Verification
from graphwright_rewriters.options import Options

_log = logging.getLogger("graphwright")


@takes(JOB)
def TransformGraph(  # noqa: N802
    input_graph_def: AnyModel,
    inputs: Names,
    outputs: Names,
    transforms: str | Iterable[str],
    *,
    server: str | None = None,
    on_report: Callable[[Report], object] | None = None,
    **keywords: Unpack[JobKeywords],
) -> Any:
    """Run a recipe of TensorFlow 1's Graph Transform Tool, and give the new `GraphDef`.

    Args:
        input_graph_def: A `GraphDef`, which is not changed, or any model that `rewrite` takes. The
            result is then as its `Result.model`.
        inputs: The nodes that callers feed.
        outputs: The nodes that they fetch.
        transforms: Such as `["strip_unused_nodes", "fold_constants(ignore_errors=true)"]`.
        server: The `HOST:PORT` of a server that is to do the work.
        on_report: Is given the report, with the diff and the verdict. Without it, warnings and a
            verdict other than equivalent go to the logger `graphwright`.

    Raises:
        ModelsDifferError: The result computes something else, so there is none.
        GraphwrightError: Any other failure, as one of its subclasses.
    """
    recipe = transforms if isinstance(transforms, str) else "\n".join(transforms)
    own = {"pipeline": recipe, "inputs": inputs, "outputs": outputs, "server": server}
    values = read_values({**keywords, **own})
    call = Invocation(resolve(values, Options(as_transforms=True)), input_graph_def)
    result = call.result(*call.rewrite())
    (on_report or _log_report)(result.report)
    return result.model


def _log_report(report: Report) -> None:
    # These import the terminal's library, which `import graphwright` has no need of.
    from graphwright._display.text import plain
    from graphwright._display.verification import VERDICTS

    diff, verdict = report.diff, report.verification
    for warning in report.warnings:
        _log.warning("%s", plain(warning))
    is_equivalent = verdict.verdict == Verification.VERDICT_EQUIVALENT
    _log.log(
        logging.INFO if is_equivalent else logging.WARNING,
        "%d nodes added, %d removed, %d changed. The result is %s. %s",
        *(diff.added_count, diff.removed_count, diff.changed_count),
        VERDICTS[verdict.verdict][0],
        plain(verdict.reason),
    )
