"""Shrinking a model on which a pipeline differs or fails, to a few nodes that still show it.

The `oracle` tries each candidate. `shrinking` chooses among the `pieces` of a graph, and
`anonymizing` then replaces all that is not `structure`, once `renaming` has made a copy.
"""

from __future__ import annotations

import contextlib
import time

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters import formats
from graphwright_rewriters.formats import Files
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.isolation.supervisor import child
from graphwright_rewriters.reduce.anonymize import anonymized
from graphwright_rewriters.reduce.oracle import Oracle, node_count
from graphwright_rewriters.reduce.shrink import Shrinker, as_one_graph
from graphwright_rewriters.reduction import Order, Reduction


def reduce(files: Files, order: Order) -> Reduction:
    deadline, model = time.monotonic() + order.seconds, formats.load(files, order.options)
    if not isinstance(model, GraphModel):
        message = f"{model.name} ({model.description}) cannot be reduced. Give a graph."
        raise InvalidInputError(ErrorReason.UNSUPPORTED_FORMAT, message)
    with contextlib.closing(Oracle(order)) as oracle:
        child.tell("try the whole model")
        shrinker = Shrinker(oracle, as_one_graph(files, model, oracle), deadline, child.tell)
        best, warnings = shrinker.run(), []
        if shrinker.is_late:
            warnings.append("Time ran out. With more `max_seconds`, it may become smaller.")
        if order.anonymize:
            child.tell("replace names and weights")
            best = anonymized(best, oracle)
    [content] = best.model.save(order.form).values()
    sizes = node_count(model), node_count(best.model)
    pipeline = oracle.options.pipeline
    return Reduction(
        bytes(content), best.sample or None, best.problem, *sizes, tuple(warnings), pipeline
    )
