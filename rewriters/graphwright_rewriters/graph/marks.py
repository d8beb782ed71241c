"""What graphs set aside for a compiler or for differentiation, which passes must leave as it is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from graphwright_rewriters.graph.calls import with_callers
from graphwright_rewriters.graph.ir import Graph, Node, Scope
from graphwright_rewriters.graph.traits import Effect, effect_of

GUARD_ATTR = "_grappler_do_not_remove"
"""With this attribute, an `Identity` outlasts TensorFlow's optimizers and parts its neighbours."""
LARGE_BATCH_ATTR = "_large_batch"
"""On an `If` between two forms of a layer: from how many rows it takes the other."""

_COMPILE_FLAGS = ("_XlaMustCompile", "_XlaCompile")
_CLUSTER_ATTRS = (
    "_tpu_replicate",
    "_replication_info",
    "_xla_compile_id",
    "_XlaCluster",
    "_pivot_for_cluster",
)
_PLACE_ATTRS = ("_class", "_output_shapes")
_MARKS = frozenset({*_COMPILE_FLAGS, *_CLUSTER_ATTRS})


def has_flag(proto: Any, name: str) -> bool:
    """Whether a node or a function has this boolean attribute, set to true."""
    return name in proto.attr and bool(proto.attr[name].b)


def is_compiled(proto: Any) -> bool:
    """Whether a node or a function is marked for XLA, or belongs to a replicated cluster."""
    marks = _MARKS.intersection(proto.attr)
    return bool(marks) and any(name in _CLUSTER_ATTRS or has_flag(proto, name) for name in marks)


def is_guard(node: Node) -> bool:
    return GUARD_ATTR in node.proto.attr


def large_batch(graph: Graph) -> int:
    """One that takes each such `If` the other way. 0 if there is none."""
    marked = (n.proto.attr for n in graph.with_op("StatelessIf"))
    return max((a[LARGE_BATCH_ATTR].i for a in marked if LARGE_BATCH_ATTR in a), default=0)


def seeded_nodes(graph: Graph, functions: Iterable[Scope]) -> dict[Node, None]:
    """The draws from a fixed seed in these functions, and the calls that lead to them."""
    ops = [op for op in graph.ops() if effect_of(op) == Effect.RANDOM]
    draws = (node for function in functions for node in function.with_op(*ops))
    return with_callers(graph, (node for node in draws if node.attr("seed") or node.attr("seed2")))


def drop_private_attrs(node: Node) -> None:
    """Remove those that described what the node did, such as the functions that it ran."""
    for name in list(node.proto.attr):
        if name.startswith("_") and name not in _PLACE_ATTRS:
            del node.edit_attrs()[name]


def functions_set_apart(
    graph: Graph, is_special: Callable[[Node], bool] = lambda node: False
) -> Collection[str]:
    """The functions that are compiled, or that a compiled or special node calls, at any depth."""
    compiled = [name for name, function in graph.functions.items() if is_compiled(function.proto)]
    special = (node for node in graph.callers() if is_compiled(node.proto) or is_special(node))
    return graph.reachable_functions(special, compiled).keys()


def undifferentiated_scopes(graph: Graph) -> list[Scope]:
    """The editable scopes, less those where a gradient taken at run time would see an edit."""
    differentiated = graph.reachable_functions(graph.with_op("SymbolicGradient"))
    return [scope for scope in graph.scopes() if scope.name not in differentiated]
