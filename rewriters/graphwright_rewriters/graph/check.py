"""The structural check, which every model passes on the way in and after each pass."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.graph import Graph
from graphwright_rewriters.graph.node import Node
from graphwright_rewriters.graph.scope import Scope
from graphwright_rewriters.graph.walk import forward_predecessors, topological_order

# New nodes are ranked just after their inputs, in the gaps between whole numbers.
_RANK_STEP = 2**-20


def output_count(node: Node) -> int | None:
    """How many outputs a node has, if its op and attributes tell."""
    op_def = node.op_def
    return op_def and attrs.count_of(op_def.output_arg, node.proto, op_def)


def check_scope(scope: Scope) -> None:
    """Raise unless pinned nodes are there, every edge has a source, and no cycle is illegal."""
    order = topological_order(scope)
    for rank, node in enumerate(order):
        node.rank = rank
    _check_edges(scope, order)


def check_edits(graph: Graph) -> None:
    """The same check on a graph that passed it before, at the cost of the edits alone."""
    removed = graph.unchecked_removals
    for scope in graph.all_scopes():
        _check_scope_edits(scope)
        for node in scope if removed else ():
            for name in removed.intersection([node.op, *attrs.function_names(node.proto)]):
                raise _missing(f"Node {node.label!r} calls {name!r}, which does not exist.")
    removed.clear()


def _check_scope_edits(scope: Scope) -> None:
    edited = list(scope.unchecked)
    scope.unchecked.clear()
    for node in edited:
        if node.rank is None:
            ranks = (source.rank or 0 for source in forward_predecessors(node))
            node.rank = max(ranks, default=-1) + _RANK_STEP
    # If every edited edge still runs from a lower rank to a higher one, there is no new cycle.
    if all(
        (source.rank or 0) < (node.rank or 0)
        for node in edited
        for source in forward_predecessors(node)
    ):
        _check_edges(scope, edited)
    else:
        check_scope(scope)


def _check_edges(scope: Scope, nodes: Iterable[Node]) -> None:
    always_has_output: set[str] = set()
    for node in nodes:
        if node not in scope:
            if node in scope.pinned:
                raise _missing(f"Node {node.label!r} is named from outside the graph, and is gone.")
            for user in node.successors():
                raise _missing(f"Node {user.label!r} needs {node.name!r}, which does not exist.")
        for source in node.predecessors():
            if source not in scope:
                raise _missing(f"Node {node.label!r} needs {source.name!r}, which does not exist.")
        for source, port in node.inputs:
            if port < 0 or (port == 0 and source.op in always_has_output):
                continue
            count = output_count(source)
            if count is not None and port >= count:
                raise _missing(
                    f"Node {node.label!r} reads output {port} of {source.name!r}, but that "
                    f"{source.op} has {count} outputs. Correct the input."
                )
            outputs = source.op_def.output_arg if count else ()
            if outputs and not any(arg.number_attr or arg.type_list_attr for arg in outputs):
                always_has_output.add(source.op)


def _missing(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.MISSING_INPUT, message)
