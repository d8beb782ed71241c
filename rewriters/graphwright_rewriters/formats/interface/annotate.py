"""Annotations on a graph: its inputs, its named or guessed outputs, and the nodes to keep."""

from __future__ import annotations

from collections.abc import Sequence

from graphwright_rewriters.analysis.outputs import likely_outputs
from graphwright_rewriters.analysis.predictions import predictions
from graphwright_rewriters.analysis.tables import table_setup
from graphwright_rewriters.formats.bundle import Bundle, Signature, tensor_names
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.interface import (
    find_input,
    find_output,
    needed_nodes,
    set_interface,
)
from graphwright_rewriters.graph.ir import SignatureTensors
from graphwright_rewriters.graph.traits import TABLE_INITIALIZER_OPS
from graphwright_rewriters.support.phrases import some

_NAMES_SHOWN = 8


def guess_outputs(graph: Graph, warnings: list[str]) -> list[str]:
    """What nothing consumes would take in the saver and the training step."""
    names = [tensor.name for tensor in predictions(graph)]
    if set(names) != {tensor.name for tensor in likely_outputs(graph)}:
        taken = some(names, len(names), _NAMES_SHOWN)
        warnings.append(
            f"No outputs were named, so these were taken, the likeliest first: {taken}. Savers, "
            "summaries, initializers, gradients and updates were left out. Choose with `outputs`."
        )
    return names


def declare_interface(graph: Graph, signatures: Sequence[Signature]) -> None:
    fed = [[find_input(graph, name) for name in signature.inputs] for signature in signatures]
    computed = set()
    graph.signatures = [
        SignatureTensors(
            signature.key, tensors, [find_output(graph, name) for name in signature.outputs]
        )
        for signature, tensors in zip(signatures, fed, strict=True)
        if signature.key
    ]
    for signature, tensors in zip(signatures, fed, strict=True) if len(signatures) > 1 else ():
        needed = needed_nodes(
            (find_output(graph, name).node for name in signature.outputs), tensors
        )
        computed |= {t for others in fed for t in others if t.node in needed and t not in tensors}
    # The graph cannot be cut at a tensor that one signature feeds and another computes.
    everything = [tensor for tensors in fed for tensor in tensors]
    cut = [tensor.name for tensor in everything if tensor not in computed]
    set_interface(graph, cut, [name for signature in signatures for name in signature.outputs])
    graph.inputs = list(dict.fromkeys([*graph.inputs, *everything]))
    graph.main.pinned.update((tensor.node, None) for tensor in graph.inputs)
    # A graph that was frozen before has its remaining variables' values behind this op.
    if (init := graph.main.get(references.INIT_OP)) and init.controls:
        graph.main.pinned[init] = None
    if any(graph.with_op(*TABLE_INITIALIZER_OPS)):
        needed = needed_nodes((tensor.node for tensor in graph.outputs), graph.named_inputs)
        graph.main.pinned.update(dict.fromkeys(table_setup(graph, needed)))


def keep_references(graph: Graph, model: Bundle) -> None:
    """Pin all that the MetaGraph names, so that it can go on as it is."""
    for name in sorted(set(references.all_names(model.meta))):
        if tensor := graph.main.find_tensor(name):
            graph.main.pinned[tensor.node] = None
            graph.spare_outputs.discard(tensor.node)
    signatures = model.meta.signature_def.values()
    fed = [model.meta.saver_def.filename_tensor_name, *references.assets(model.meta)]
    fed += [name for signature in signatures for name in tensor_names(signature.inputs)]
    graph.fed_by_loader = [
        tensor for name in sorted(fed) if (tensor := graph.main.find_tensor(name))
    ]
    graph.signatures = []
    graph.pinned_functions = references.function_names(model.meta)
