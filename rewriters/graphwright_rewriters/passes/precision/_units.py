"""Units: the kernels and lookups that each get a precision of their own."""

from __future__ import annotations

from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.frames import is_nested
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.walk import ancestors, in_order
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
    """That of its node. The lookups of one table all have the table's, and so one precision."""
    node: Node
    data: list[Tensor]
    """The inputs that are not constants."""
    is_lookup: bool


def find_units(facts: Facts) -> list[Unit]:
    """Those that run in every call that needs them, each after those that lead to it."""
    main = facts.graph.main
    labels = {node: node.label for node in main.with_op(*_KERNELS)}
    for table in main.with_op("Const"):
        shape = facts.constant_shape(Tensor(table)) or ()
        if len(shape) == 2 and (facts.constant_size(Tensor(table)) or 0) >= _LEAST_TABLE:
            labels |= dict.fromkeys(lookups_of(table, facts), table.label)

    def data_of(node: Node) -> list[Tensor]:
        return [tensor for tensor in node.inputs if not facts.constant_path(tensor)]

    needed = ancestors(tensor.node for tensor in facts.graph.outputs)
    units = (
        Unit(labels[node], node, data_of(node), node.op not in _KERNELS)
        for node in in_order(labels)
        if node in needed and facts.is_plain(node) and node.output_dtypes == [DT_FLOAT]
    )
    return [unit for unit in units if unit.data and not is_nested(unit.node)]
