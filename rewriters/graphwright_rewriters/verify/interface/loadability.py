"""What keeps a loader from loading a SavedModel, or from calling it, whatever it computes."""

from __future__ import annotations

from collections.abc import Iterator

from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.formats import Model
from graphwright_rewriters.formats.bundle import Bundle, names_in
from graphwright_rewriters.formats.serving import warm_up
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.interface import unfed_predecessors
from graphwright_rewriters.graph.tensors import dtype_name
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.state.loaded_graph import Loaded
from graphwright_rewriters.verify.verdicts import DifferentError


def check_loadable(first: Loaded, second: Loaded) -> None:
    """Raise if the second model has a fault that the first has not."""
    if not second.is_written:
        return
    found = [] if first.faults else list(second.faults)
    if faults := dict(_faults(second)):
        shared = dict(_faults(first))
        found += [fault for place, fault in faults.items() if place not in shared]
    if found:
        raise DifferentError(detail=f"the second cannot be loaded, since {found[0]}")


def names_lost_tensors(model: Model) -> bool:
    """Whether a signature names a node that the graph lacks, so that the model cannot be opened."""
    if not isinstance(model, Bundle):
        return False
    named = {name for _, *parts in model.signatures for names in parts for name in names}
    return not {name.partition(":")[0] for name in named} <= {n.name for n in model.graph_def.node}


def _faults(loaded: Loaded) -> Iterator[tuple[str, str]]:
    """Each with its place: the key of a signature, or the name of a file."""
    model = loaded.model
    if not isinstance(model, Bundle):
        return
    for key, signature in sorted(model.meta.signature_def.items()):
        if fault := next(_signature_faults(loaded.graph, signature), None):
            yield key, f"its signature {key!r} {fault}"
    if loaded.warm_up_misfit:
        yield (
            warm_up.FILE_NAME,
            f"TensorFlow Serving refuses its warm-up file: {loaded.warm_up_misfit}",
        )


def _signature_faults(graph: Graph, signature: SignatureDef) -> Iterator[str]:
    """`tf.saved_model.load` makes a function of every signature, and fails if it cannot."""
    inputs, outputs = list[Tensor](), list[Tensor]()
    for infos, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for _, info in sorted(infos.items()):
            for name in names_in(info):
                tensor = graph.main.find_tensor(name)
                if tensor is None or 0 < (output_count(tensor.node) or 0) <= tensor.port:
                    yield f"names {name!r}, which its graph lacks"
                    return
                actual, declared = tensor.base_dtype, info.dtype % REF_OFFSET
                if info.name and actual and declared and actual != declared:
                    yield f"declares {name!r} as {dtype_name(declared)}, not {dtype_name(actual)}"
                tensors.append(tensor)
    if looped := [t.name for t in (*inputs, *outputs) if LoopDepths.of(graph)[t.node]]:
        yield f"names {quoted(looped)}, which is inside a loop"
    fed = set(inputs)
    needed = reach((t.node for t in outputs if t not in fed), unfed_predecessors(fed))
    if unfed := [n.name for n in needed if n.op == "Placeholder" and Tensor(n) not in fed]:
        yield f"needs {quoted(unfed)}, and does not feed it"
