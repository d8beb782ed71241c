"""`reduce`, which is local only: it tries a pipeline some hundred times, and may crash each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from graphwright._client.calls import AnyModel, outputs_for, to_files
from graphwright._client.keywords import ReduceKeywords
from graphwright._client.options import REDUCE, AnyPath, Arguments, read_values, resolve
from graphwright._client.signatures import takes
from graphwright._client.spelling import Spelling, as_keyword, respell
from graphwright._files.disk import read_plugins
from graphwright._files.forms import CONVERTED_SUFFIXES, form_for
from graphwright._files.urls import Place, Url
from graphwright._workers.versions import require_supported_tensorflow
from graphwright._workers.worker import Progress, ignore_progress
from graphwright_protos.errors import InternalError, invalid_option
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.supervisor import FailedError, Process, Role, StoppedError
from graphwright_rewriters.reduction import Reduction
from graphwright_rewriters.support.plugins import installed_plugins

_REDUCE = "graphwright_rewriters.reduce:reduce"


@takes(REDUCE)
def reduce(
    model: AnyModel,
    pipeline: str | None = None,
    *,
    anonymize: bool = False,
    plugins: Sequence[AnyPath] = (),
    output: AnyPath | None = None,
    **keywords: Unpack[ReduceKeywords],
) -> Reduction:
    """Shrink a model on which a pipeline differs or fails, to a few nodes that still show it.

    Args:
        anonymize: Replace the names, the weights and the input, so that they can be made public.
        output: Also write the graph here, and its input beside it as an `.npz` file. The graph is
            text, unless the suffix asks for another form.

    The other arguments are as for `rewrite`.
    """
    values = read_values({**keywords, "pipeline": pipeline, "plugins": plugins, "output": output})
    return reduce_to_files(model, resolve(values), anonymize, as_keyword)


def reduce_to_files(
    model: AnyModel | Url,
    given: Arguments,
    anonymize: bool,
    spelling: Spelling,
    progress: Progress = ignore_progress,
) -> Reduction:
    require_supported_tensorflow()
    output = given.output
    if output and output.name.lower().endswith(CONVERTED_SUFFIXES):
        message = f"Cannot write {output}: the small model is a GraphDef. Name a .pbtxt file."
        raise invalid_option(message)
    outputs = outputs_for(given, [model], [output and sample_beside(output)])
    named = read_plugins(given.plugins)
    options = replace(given.options, form=form_for(output) if output else Form.FORM_UNSPECIFIED)
    files = to_files(model, given.checkpoint, named)
    sandbox.start_fork_servers()
    try:
        with Process(Role("gw-reducer")) as process:
            arguments = files, options, anonymize, [*installed_plugins(), *named]
            reduction: Reduction = process.call(_REDUCE, *arguments, on_note=progress)
    except FailedError as error:
        raise error.as_internal() from None
    except StoppedError:
        text = "The search crashed, or ran out of memory. Choose fewer `outputs`."
        raise InternalError(ErrorReason.WORKER_CRASHED, text) from None
    problem, *warnings = (respell(t, spelling) for t in (reduction.problem, *reduction.warnings))
    reduction = replace(reduction, problem=problem, warnings=tuple(warnings))
    if output:
        beside = {sample_beside(output).name: reduction.sample} if reduction.sample else {}
        # A file that waits there may hold real data, and would be shared with the graph.
        misfits = [sample_beside(output).name] * anonymize
        outputs.write_beside(output, {output.name: reduction.model, **beside}, misfits)
        if not beside and sample_beside(output).exists():
            stale = f"{sample_beside(output)} is not from this run. Do not share it with the graph."
            reduction = replace(reduction, warnings=(*reduction.warnings, stale))
    return reduction


def sample_beside(output: Place) -> Place:
    return output.with_name(f"{Path(output.name.removesuffix('.gz') or 'small').stem}.npz")
