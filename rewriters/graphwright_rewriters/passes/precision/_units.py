"""Units: the kernels and lookups that each get a precision of their own."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.frames import is_nested
from graphwright_rewriters.analysis.loops import Loop, own_loops
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.walk import ancestors, update_ranks
from graphwright_rewriters.passes.lossy._tables import lookups_of
from graphwright_rewriters.passes.onednn import _kernels
from graphwright_rewriters.rewriting import Facts

_KERNELS = (
    *_kernels.LAYERS,
    *(_kernels.BATCH_PRODUCT, _kernels.FUSED_BATCH_PRODUCT),
    *(_kernels.LAYER_NORM, _kernels.SOFTMAX, _kernels.SWISH),
)
# A smaller table saves too little memory to be worth any error.
_LEAST_TABLE = 1 << 16


class Unit(NamedTuple):
    label: str
    """That of its node. The readers of one table or weight have its label, and so one precision."""
    node: Node
    data: list[Tensor]
    """The inputs that are not constants."""
    is_lookup: bool
    caller: Node
    """The node of the top level that runs it: its loop, or itself."""


def find_units(facts: Facts) -> list[Unit]:
    """Those that run in every call that needs them or in its loops, each after those before it."""
    graph, loops = facts.graph, served_loops(facts.graph)
    kernels = [n for scope in (graph.main, *loops) for n in scope.with_op(*_KERNELS)]
    labels = {node: node.label for node in kernels}
    # A generator's first step and its loop share their weights, which are not to be stored twice.
    layers = (node for node in kernels if node.op in _kernels.LAYERS and node.is_well_formed)
    weights = {n: path[-1] for n in layers if (path := facts.constant_path(n.inputs[1]))}
    readers = Counter(weights.values())
    labels |= {node: own.label for node, own in weights.items() if readers[own] > 1}
    for table in graph.main.with_op("Const"):
        shape = facts.constant_shape(Tensor(table)) or ()
        if len(shape) == 2 and (facts.constant_size(Tensor(table)) or 0) >= _LEAST_TABLE:
            labels |= dict.fromkeys(lookups_of(table, facts), table.label)

    def data_of(node: Node) -> list[Tensor]:
        return [tensor for tensor in node.inputs if not facts.constant_path(tensor)]

    def path_to(node: Node) -> list[Node]:
        return [*path_to(loops[node.scope].node), node] if node.scope in loops else [node]

    needed, paths = ancestors(t.node for t in graph.outputs), {n: path_to(n) for n in labels}
    for scope in (graph.main, *loops):
        update_ranks(scope)
    units = (
        Unit(labels[node], node, data_of(node), node.op not in _KERNELS, paths[node][0])
        for node in sorted(labels, key=lambda node: [step.rank for step in paths[node]])
        if paths[node][0] in needed and facts.is_plain(node) and node.output_dtypes == [DT_FLOAT]
    )
    return [unit for unit in units if unit.data and not is_nested(unit.node)]


def served_loops(graph: Graph) -> dict[Scope, Loop]:
    """By their bodies, those that are at the top level or in one another."""
    found: dict[Scope, Loop] = {}
    for loop in own_loops(graph):
        node = loop.node
        is_free = not (is_nested(node) or is_compiled(node.proto) or node in graph.main.pinned)
        if is_free and (node.scope is graph.main or node.scope in found):
            found[loop.body] = loop
    return found
