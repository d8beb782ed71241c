"""Boolean inputs that choose between branches, such as `is_training`."""

from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_BOOL

from graphwright_rewriters.graph import Function, Graph, Tensor
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.traits import IF_OPS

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
    places = {a: i for body in graph.functions.values() for i, a in enumerate(body.arguments)}
    branches = graph.with_op(*_PREDICATE_SLOTS)
    seen = {t: None for node in branches for t in node.inputs[_PREDICATE_SLOTS[node.op] :][:1]}
    pending = list(seen)
    for node, port in pending:
        if isinstance(node.scope, Function) and node in places:
            index = places[node]
            sources = [
                t for _, call in sites[node.scope] for t in call.arguments[index : index + 1]
            ]
        elif node.op == "IdentityN":
            sources = list(node.inputs[port : port + 1])
        else:
            sources = list(node.inputs[: 2 if node.op in _COMBINING else node.op in _HANDING_ON])
        pending += [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(dict.fromkeys(sources))
    return [flag for flag in flags if flag in seen]
