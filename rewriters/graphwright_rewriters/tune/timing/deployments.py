"""A model made ready for a timer: its runtime, files that are safe to load, and its calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats import Files, Model
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.graph.traits import FUNCTIONAL_OPS, WHILE_OPS
from graphwright_rewriters.isolation.sanitize import all_nodes
from graphwright_rewriters.runtimes import runtimes_for
from graphwright_rewriters.runtimes.base import BindingError, FileRuntime, Request
from graphwright_rewriters.runtimes.python_loader import has_keras_2_optimizer
from graphwright_rewriters.runtimes.session import DefaultSession
from graphwright_rewriters.runtimes.tf_common import TensorFlowRuntime
from graphwright_rewriters.targets import Target
from graphwright_rewriters.verify.workloads import Workload


class Deployment(NamedTuple):
    runtime: FileRuntime
    files: Files
    requests: list[Request]
    with_loops: Files | None = None
    """If it has loops, files in which the profiler can see into them."""


def deploy(
    model: Model, workloads: Sequence[Workload], target: Target, *, in_session: bool
) -> Deployment:
    """The workloads have the first model's names. Only a process that can be lost calls this."""
    runtime = runtimes_for(model, target)[0]
    if runtime.stand_in and (in_session or needs_session(model, [])):
        runtime = DefaultSession(target)
    files = runtime.package(model)
    runtime.check_installed()
    try:
        requests = [_request(runtime, model, workload) for workload in workloads]
        return Deployment(runtime, files, requests, _with_loops(model, runtime, files))
    except BindingError as error:
        if runtime.stand_in and needs_session(model, workloads):
            return deploy(model, workloads, target, in_session=True)
        raise InvalidInputError(
            ErrorReason.CANNOT_RUN,
            f"{model.name} {error}, so it cannot be timed on the first model's calls. Choose what "
            "both have with `signatures` or `outputs`, or profile each alone.",
        ) from None


def needs_session(model: Model, workloads: Sequence[Workload]) -> bool:
    """Whether it is a SavedModel that only a session can run, as TensorFlow Serving does.

    No signature gives tensors that were asked for by name.
    """
    if not isinstance(model, SavedModelFolder):
        return False
    return has_keras_2_optimizer(model) or not all(workload.signature for workload in workloads)


def _with_loops(model: Model, runtime: FileRuntime, files: Files) -> Files | None:
    """TensorFlow's single-threaded executor tells the profiler nothing, so a copy has the usual."""

    def executors(graph_def: GraphDef) -> Iterator[AttrValue]:
        for node in (n for n in all_nodes(graph_def) if n.op in FUNCTIONAL_OPS):
            for attrs in (node.attr, *(value.func.attr for value in node.attr.values())):
                yield from (attrs[key] for key in ("executor_type", "_executor") if key in attrs)

    if not (isinstance(model, GraphModel) and isinstance(runtime, TensorFlowRuntime)):
        return None
    if not any(node.op in (*WHILE_OPS, "LoopCond") for node in all_nodes(model.graph_def)):
        return None
    if not any(executor.s for executor in executors(model.graph_def)):
        return files
    model = model.copy()
    for executor in executors(model.graph_def):
        executor.s = b""
    return runtime.package(model)


def _request(runtime: FileRuntime, model: Model, workload: Workload) -> Request:
    inputs, outputs = ({n: n for n in names} for names in (workload.inputs, workload.outputs))
    binding = runtime.bind(model, workload.signature, inputs, outputs)
    return binding.request(workload.inputs, workload.outputs)
