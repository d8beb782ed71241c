"""Whether a loader finds, and can run, all that a MetaGraph names. Nothing is run to tell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorflow.core.framework.types_pb2 import DT_RESOURCE
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from graphwright_rewriters.formats.bundle import OP_SIGNATURES, Bundle, tensor_names
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.interface import needed_nodes
from graphwright_rewriters.graph.tensors import dtype_name
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS


def defects(model: Bundle) -> list[str]:
    """Each reason for which it would not load, or a signature would fail on any request."""
    meta, saver = model.meta, model.meta.saver_def
    assets = list(references.assets(meta))
    with load_graph(model.graph_def, model.weights) as graph:
        found = list(_of_run(graph, "its init op", assets, references.setup_ops(meta)))
        saving = [saver.restore_op_name, saver.save_tensor_name]
        found += _of_run(graph, "its saver", [saver.filename_tensor_name, *assets], saving)
        for key, signature in sorted(meta.signature_def.items()):
            if key not in OP_SIGNATURES:
                found += _of_signature(graph, f"its signature {key!r}", signature, assets)
        for variable in references.variable_defs(meta, "variables"):
            names = [variable.variable_name, variable.initializer_name, variable.snapshot_name]
            found += _absent(graph, "its collection of variables", names)
        functions = references.function_names(meta)
        lost = (name for name in functions if name and name not in graph.functions)
        return found + [f"its objects call the function {name!r}, which is gone" for name in lost]


def _of_signature(
    graph: Graph, owner: str, signature: SignatureDef, assets: Sequence[str]
) -> Iterator[str]:
    fed, fetched = tensor_names(signature.inputs), tensor_names(signature.outputs)
    yield from _of_run(graph, owner, [*fed, *assets], fetched)
    for key, info in (*sorted(signature.inputs.items()), *sorted(signature.outputs.items())):
        tensor = graph.main.find_tensor(info.name) if info.name else None
        dtype = tensor and tensor.dtype and tensor.dtype % REF_OFFSET
        if dtype and info.dtype and dtype != info.dtype % REF_OFFSET:
            yield f"{owner} has {key!r} as {dtype_name(info.dtype)}, which is {dtype_name(dtype)}"
        elif dtype == DT_RESOURCE:
            yield f"{owner} has the handle of a variable or a table as {key!r}"
    plain = {name.removesuffix(":0") for name in fed}
    for name in sorted(plain.intersection(name.removesuffix(":0") for name in fetched)):
        yield f"{owner} both feeds and fetches {name!r}, which TensorFlow Serving refuses"


def _of_run(graph: Graph, owner: str, fed: Sequence[str], fetched: Sequence[str]) -> Iterator[str]:
    yield from _absent(graph, owner, [*fed, *fetched])
    feeds, fetches = (list(filter(None, map(graph.main.find_tensor, n))) for n in (fed, fetched))
    given = {tensor.node for tensor in feeds}
    for node in needed_nodes((tensor.node for tensor in fetches), feeds):
        if node.op in PLACEHOLDER_OPS and not node.inputs and node not in given:
            yield f"{owner} needs {node.name!r}, which nothing feeds"


def _absent(graph: Graph, owner: str, names: Sequence[str]) -> list[str]:
    lost = (name for name in names if name and not graph.main.find_tensor(name))
    return [f"{owner} names {name!r}, which is gone" for name in lost]
