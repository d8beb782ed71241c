"""A request that cuts a model's graph at inner tensors cuts its signatures there too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.frames import nested_nodes
from graphwright_rewriters.formats.bundle import tensor_names
from graphwright_rewriters.formats.interface import keys
from graphwright_rewriters.formats.meta_graph import MetaGraphModel
from graphwright_rewriters.formats.model import Model, Resolved
from graphwright_rewriters.formats.serving import warm_up
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.interface import find_input, find_output, needed_nodes
from graphwright_rewriters.graph.tensors import dtype_name
from graphwright_rewriters.passes.inference.prune import Prune
from graphwright_rewriters.passes.transforms.strip_unused_nodes import StripUnusedNodes
from graphwright_rewriters.pipeline import Step, passes_in


def with_cut_signatures(original: Model, resolved: Resolved, steps: Sequence[Step]) -> Resolved:
    """A pipeline that neither freezes nor prunes only keeps the inputs feedable."""
    model, options, passes = resolved.model, resolved.options, list(passes_in(steps))
    is_served = any(step.ends_training for step in passes)
    strips = any(isinstance(step, StripUnusedNodes) for step in passes)
    cuts = is_served or strips or any(isinstance(step, Prune) for step in passes)
    if not (cuts and isinstance(model, MetaGraphModel) and isinstance(original, MetaGraphModel)):
        return resolved
    if not (model.signatures and (options.inputs or model.requested_keys)):
        return resolved
    with model.open(options.inputs, options.outputs) as graph:
        for key, fed, fetched in model.signatures_for(options.inputs, options.outputs):
            own = tensor_names(original.meta.signature_def[key].inputs) if key else []
            _check_cuts(graph, own, fed, fetched)
        inputs = [n for n in options.inputs if strips or not _has_value(find_input(graph, n).node)]
    cut = keys.cut_at(model, inputs)
    if is_served or cut is model:
        return resolved._replace(model=cut)
    if model.meta.HasField("object_graph_def"):
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            "Python's functions in a TensorFlow 2 SavedModel cannot be cut at `inputs`. Add "
            "`freeze` to the pipeline, or use `inference`, which builds them anew.",
        )
    files, warnings = dict(cut.other_files), list(resolved.warnings)
    requests = files.get(warm_up.FILE_NAME)
    if requests is not None and (misfit := warm_up.misfit(requests, cut.meta.signature_def)):
        del files[warm_up.FILE_NAME]
        warnings.append(
            f"{warm_up.FILE_NAME} is left out, since it is for the model before the cut: {misfit}."
        )
    return resolved._replace(model=replace(cut, other_files=files), warnings=warnings)


def _has_value(node: Node) -> bool:
    """Whether it may be fed, and need not be. Only `strip_unused_nodes` takes that value away."""
    source = node.inputs[0].node if node.op == "PlaceholderWithDefault" else node
    return source.op == "Const" and not (node.controls or source.controls)


def _check_cuts(graph: Graph, own: list[str], fed: list[str], fetched: list[str]) -> None:
    """Every loader has to be able to feed what a signature takes besides its `own` inputs."""
    feeds, known = ([find_input(graph, name) for name in names] for names in (fed, own))
    fetches = [find_output(graph, name) for name in fetched]
    running = needed_nodes((tensor.node for tensor in fetches if tensor not in feeds), feeds)
    nested = nested_nodes(graph.main)
    for tensor in (tensor for tensor in feeds if tensor not in known):
        if tensor in fetches:
            problem = "it is also an output. Choose an earlier tensor, or other `outputs`"
        elif not any(user in running for user, _ in tensor.uses):
            continue
        elif tensor.node in nested:
            problem = "it is inside a loop or a branch. Choose a tensor before or after that"
        elif tensor.dtype in (DT_RESOURCE, DT_VARIANT):
            problem = f"it is a {dtype_name(tensor.dtype)}. Choose a tensor that is read from it"
        elif tensor.node in running and tensor.node.inputs:
            problem = (
                "its node has to run anyway, for another output or a control edge. Name all its "
                "outputs, or a later tensor"
            )
        else:
            continue
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"No signature can take the input {tensor.name!r}, since {problem}. Or write one "
            "graph, as a .pb file.",
        )
