"""Static checks of a MetaGraph: whether a loader finds, and can run, all that it names."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tensorflow.core.framework.types_pb2 import DT_RESOURCE
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.formats.bundle import OP_SIGNATURES, Bundle, tensor_names
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.formats.model import Model
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.interface import needed_nodes
from graphwright_rewriters.graph.tensors import dtype_name
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS


def defects(model: Bundle) -> list[str]:
    """Each reason for which it would not load, or a signature would fail on any request."""
    meta, saver = model.meta, model.meta.saver_def
    assets = list(references.assets(meta))
    with load_graph(model.graph_def, model.weights) as graph:
        saving = [saver.restore_op_name, saver.save_tensor_name]
        faults = {
            "init op": _run_faults(graph, assets, references.setup_ops(meta)),
            "saver": _run_faults(graph, [saver.filename_tensor_name, *assets], saving),
        }
        for key, signature in sorted(meta.signature_def.items()):
            if key not in OP_SIGNATURES:
                faults[f"signature {key!r}"] = itertools.chain(
                    signature_faults(graph, signature, assets), _serving_faults(graph, signature)
                )
        variables = references.variable_defs(meta, "variables")
        names = [
            n for v in variables for n in (v.variable_name, v.initializer_name, v.snapshot_name)
        ]
        faults["collection of variables"] = _absent(graph, names)
        found = [f"its {owner} {fault}" for owner, own in faults.items() for fault in own]
        functions = references.function_names(meta)
        lost = (name for name in functions if name and name not in graph.functions)
        return found + [f"its objects call the function {name!r}, which is gone" for name in lost]


def names_lost_tensors(model: Model) -> bool:
    """Whether a signature names a node that the graph lacks, so that the model cannot be opened."""
    if not isinstance(model, Bundle):
        return False
    named = {name for _, *parts in model.signatures for names in parts for name in names}
    return not {name.partition(":")[0] for name in named} <= {n.name for n in model.graph_def.node}


def signature_faults(
    graph: Graph, signature: SignatureDef, assets: Sequence[str] = ()
) -> Iterator[str]:
    """`tf.saved_model.load` makes a function of every signature, and fails if it cannot."""
    fed, fetched = tensor_names(signature.inputs), tensor_names(signature.outputs)
    yield from _run_faults(graph, [*fed, *assets], fetched)
    for key, info in (*sorted(signature.inputs.items()), *sorted(signature.outputs.items())):
        declared = info.dtype % REF_OFFSET
        for actual in (tensor.base_dtype for tensor in _found(graph, [info.name])):
            if actual and declared and actual != declared:
                yield f"has {key!r} as {dtype_name(declared)}, which is {dtype_name(actual)}"
    for tensor in _found(graph, [*fed, *fetched]):
        if LoopDepths.of(graph)[tensor.node]:
            yield f"names {tensor.name!r}, which is inside a loop"


def _serving_faults(graph: Graph, signature: SignatureDef) -> Iterator[str]:
    for key, info in (*sorted(signature.inputs.items()), *sorted(signature.outputs.items())):
        if any(tensor.dtype == DT_RESOURCE for tensor in _found(graph, [info.name])):
            yield f"has the handle of a variable or a table as {key!r}"
    fed = _found(graph, tensor_names(signature.inputs))
    for tensor in _found(graph, tensor_names(signature.outputs)):
        if tensor in fed:
            yield f"both feeds and fetches {tensor.name!r}, which TensorFlow Serving refuses"


def _run_faults(graph: Graph, fed: Sequence[str], fetched: Sequence[str]) -> Iterator[str]:
    yield from _absent(graph, [*fed, *fetched])
    feeds = _found(graph, fed)
    given = {tensor.node for tensor in feeds}
    roots = (tensor.node for tensor in _found(graph, fetched) if tensor not in feeds)
    for node in needed_nodes(roots, feeds):
        if node.op in PLACEHOLDER_OPS and not node.inputs and node not in given:
            yield f"needs {node.name!r}, which nothing feeds"


def _absent(graph: Graph, names: Sequence[str]) -> Iterator[str]:
    return (f"names {n!r}, which its graph lacks" for n in names if n and not _found(graph, [n]))


def _found(graph: Graph, names: Iterable[str]) -> list[Tensor]:
    tensors = filter(None, map(graph.main.find_tensor, filter(None, names)))
    return [t for t in tensors if not 0 < (output_count(t.node) or 0) <= t.port]
