"""Which of a large model's constants TensorFlow is given as variables that nothing writes.

A session holds about six copies of each constant, and its optimizers as many again, but only one
of a variable. With the optimizers off, the two are alike. With them on, they are alike for a
table that is only looked up and a matrix that is only multiplied by, since no optimizer has a rule
for the values of either. Any other constant stays one.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.values import Array, spelled_out, stored_bytes, weight_of
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.graph.weights import Weight
from graphwright_rewriters.verify.state.side import Side

# Under default settings, a model with no more than this is loaded just as it is written.
_MAX_DEPLOYED_BYTES = 512 << 20
# This much stays in any case, the smallest first, so that oneDNN's cache of constants is tried too.
_KEPT_BYTES = 64 << 20
_LOOKUPS = ("Gather", "GatherV2", "GatherNd")
_MEASURES = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")
_PRODUCTS = (
    *("MatMul", "_FusedMatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"),
    *("_MklNativeFusedMatMul", "_MklNativeFusedConv2D"),
)


def constants_to_assign(
    side: Side, nodes: Collection[Node], *, as_deployed: bool
) -> dict[Node, Array]:
    """Those among the nodes that are to run, with their values."""
    constants = [node for node in side.graph.main.with_op("Const") if node in nodes]
    weights = sorted(filter(weight_of, constants), key=stored_bytes)
    if sum(map(stored_bytes, weights)) <= (_MAX_DEPLOYED_BYTES if as_deployed else _KEPT_BYTES):
        return {}
    fed = set(side.fed.values())
    varying = reach((tensor.node for tensor in fed), _dependents)
    chosen, total = {}, 0
    for node in weights:
        total += stored_bytes(node)
        # A control edge may keep a constant in a loop, where a variable's handle is not.
        if total <= _KEPT_BYTES or node.controls or Tensor(node) in fed:
            continue
        value = spelled_out(node, 0) if _is_read_blindly(node, nodes, varying) else None
        # The optimizers do fold a product with zeros.
        if value is not None and value.dtype.kind in "fiu" and _has_nonzero(value):
            chosen[node] = value
    return chosen


def _dependents(node: Node) -> list[Node]:
    """The optimizers may fold what depends on a tensor's shape alone."""
    return [user for user, _ in node.uses if not user.op.startswith(_MEASURES)]


def _is_read_blindly(constant: Node, nodes: Collection[Node], varying: Collection[Node]) -> bool:
    copies = reach([constant], lambda node: [n for n, _ in node.uses if n.op == "Identity"])
    return all(
        user in varying and (user.op in _PRODUCTS or (user.op in _LOOKUPS and slot == 0))
        for copy in copies
        for user, slot in copy.uses
        if user in nodes and user not in copies
    )


def _has_nonzero(value: Array) -> bool:
    return any(np.frombuffer(chunk, value.dtype).any() for chunk in Weight.of_array(value).chunks())
