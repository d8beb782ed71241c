"""Test-case reduction: from a model on which a pipeline differs or fails, to a few nodes that do.

`delta_debug` chooses among `subgraphs`, and `interestingness` tells which still show the problem.
`anonymize` then replaces all that is not `public_data`, once `rename` has made a copy.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters import formats
from graphwright_rewriters.formats import Files
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.isolation.supervisor import child
from graphwright_rewriters.options import Options
from graphwright_rewriters.reduce.anonymize import anonymized
from graphwright_rewriters.reduce.delta_debug import Reducer, as_one_graph
from graphwright_rewriters.reduce.interestingness import InterestingnessTest, node_count
from graphwright_rewriters.reduction import Reduction
from graphwright_rewriters.support.plugins import Plugin

_DEFAULT_SECONDS = 300


def reduce(files: Files, options: Options, anonymize: bool, plugins: list[Plugin]) -> Reduction:
    """The form among the options is that of the small graph."""
    deadline = time.monotonic() + (options.max_seconds or _DEFAULT_SECONDS)
    model, tried = formats.load(files, options), replace(options, form=Form.FORM_UNSPECIFIED)
    if not isinstance(model, GraphModel):
        message = f"{model.name} ({model.description}) cannot be reduced. Give a graph."
        raise InvalidInputError(ErrorReason.UNSUPPORTED_FORMAT, message)
    with contextlib.closing(InterestingnessTest(tried, plugins)) as test:
        child.tell("try the whole model")
        reducer = Reducer(test, as_one_graph(files, model, test), deadline)
        best = reducer.run()
        if anonymize:
            child.tell("replace names and weights")
            best = anonymized(best, test)
    [content] = best.model.save(options.form or Form.FORM_TEXT).values()
    late = "Time ran out. With more `max_seconds`, it may become smaller."
    return Reduction(
        model=bytes(content),
        sample=best.failure.sample or None,
        problem=best.failure.problem,
        nodes_before=node_count(model),
        nodes_after=node_count(best.model),
        warnings=(late,) * reducer.is_late,
        pipeline=test.options.pipeline,
    )
