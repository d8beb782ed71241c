"""When a `Reshape` needs the shape of its input, and not only the number of its elements."""

from __future__ import annotations

import itertools

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.traits import MEASURING_OPS, SELECTING_OPS
from graphwright_rewriters.rewriting import GraphView

_MAX_WALK = 32
# An op's result is never negative if none of these inputs is.
_SIZE_OPERANDS = {
    **dict.fromkeys(MEASURING_OPS, slice(0)),
    **dict.fromkeys((*SELECTING_OPS, "Prod", "Cast"), slice(1)),
    **dict.fromkeys(("Pack", "Mul", "AddV2", "Identity"), slice(None)),
    "ConcatV2": slice(-1),
}


def may_hold_zero_and_wildcard(sizes: Tensor, graph: GraphView) -> bool:
    """Beside a size of 0, `Reshape` works out -1 from the input's sizes that are not 0."""
    pending = [sizes]
    for tensor in itertools.islice(pending, _MAX_WALK):
        node, value = tensor.node, graph.value(tensor)
        if value is None and node.op in _SIZE_OPERANDS and graph.allows(node):
            pending += node.inputs[_SIZE_OPERANDS[node.op]]
        elif value is None or value.dtype.kind != "i":
            return True
        elif (value < 0).any():
            return tensor != sizes or 0 in value
    return len(pending) > _MAX_WALK
