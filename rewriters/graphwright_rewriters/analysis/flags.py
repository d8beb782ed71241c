"""Boolean inputs that choose between branches, such as `is_training`."""

from __future__ import annotations

from collections.abc import Sequence

from tensorflow.core.framework.types_pb2 import DT_BOOL

from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.handles import call_sites, passed_for
from graphwright_rewriters.graph.traits import IF_OPS
from graphwright_rewriters.graph.walk import reach

_PREDICATE_SLOTS = {"Switch": 1, "RefSwitch": 1, **dict.fromkeys(IF_OPS, 0)}
_HANDING_ON = frozenset(
    {"Identity", "StopGradient", "PlaceholderWithDefault", "Squeeze", "Reshape", "Cast"}
    | {"LogicalNot", "Switch", "Enter"}
)
_COMBINING = frozenset({"LogicalAnd", "LogicalOr", "Equal", "NotEqual"})


def live_flags(graph: Graph) -> list[Tensor]:
    """The inputs whose values, if they were fixed, would decide a branch."""
    # Keras 1 made its learning phase a byte.
    flags = [t for t in graph.inputs if t.dtype == DT_BOOL or "learning_phase" in t.node.name]
    if not flags:
        return []
    sites = call_sites(graph)

    def sources(tensor: Tensor) -> Sequence[Tensor]:
        node, port = tensor
        if node.op == "IdentityN":
            return node.inputs[port : port + 1]
        count = 2 if node.op in _COMBINING else int(node.op in _HANDING_ON)
        return passed_for(node, sites) or node.inputs[:count]

    branches = graph.with_op(*_PREDICATE_SLOTS)
    predicates = (t for node in branches for t in node.inputs[_PREDICATE_SLOTS[node.op] :][:1])
    deciding = reach(predicates, sources)
    return [flag for flag in flags if flag in deciding]
