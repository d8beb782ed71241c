"""Advice on the tensors that a user can feed in the place of nodes that cannot be run."""

from __future__ import annotations

from collections.abc import Collection

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_rewriters.analysis.frames import nested_nodes
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.traits import IDENTITY_OPS
from graphwright_rewriters.graph.walk import reach

_MAX_NAMES = 8


def inputs_in_place_of(blocked: Collection[Node], needed: Collection[Node]) -> str | None:
    """The flag that feeds all that these top-level nodes give to the other needed ones.

    None if no loader could feed that, or if nothing would be left to check.
    """

    def users(node: Node) -> list[Node]:
        return [user for user in node.successors() if user in needed]

    later = [node for node in reach(blocked, users) if node not in blocked]
    if all(node.op in IDENTITY_OPS or node.op == "NoOp" for node in later):
        return None
    tensors = dict.fromkeys(t for node in later for t in node.inputs if t.node in blocked)
    nested = nested_nodes(later[0].scope)
    if (
        len(tensors) > _MAX_NAMES
        or not all(map(users, blocked))
        or any(source in blocked for node in later for source in node.controls)
        or any(t.node in nested or t.dtype in (DT_RESOURCE, DT_VARIANT) for t in tensors)
    ):
        return None
    return f"`inputs={[tensor.name for tensor in tensors]}`"
