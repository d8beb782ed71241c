"""The structural check, which every model passes on the way in and after each pass."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.ir import Graph, Node, Scope
from graphwright_rewriters.graph.walk import update_ranks


def output_count(node: Node) -> int | None:
    """How many outputs a node has, if its op and attributes tell."""
    if (dtypes := node.output_dtypes) is not None:
        return len(dtypes)
    op_def = node.op_def
    return op_def and attrs.count_of(op_def.output_arg, node.proto, op_def)


def check_scope(scope: Scope) -> None:
    """Raise unless pinned nodes are there, every edge has a source, and no cycle is illegal."""
    update_ranks(scope)
    _check_edges(scope.nodes())


def check_edits(graph: Graph) -> None:
    """The same check on a graph that passed it before, at the cost of the edits alone."""
    edited = graph.edited_since("check")
    _check_edges(edited)
    for scope in dict.fromkeys([node.scope for node in edited if node.is_live]):
        update_ranks(scope)
    removed = graph.unchecked_removals
    for node in graph.nodes() if removed else ():
        if node.named_functions or node.op in removed:
            for name in removed.intersection([node.op, *node.named_functions]):
                raise _missing(f"Node {node.label!r} calls {name!r}, which does not exist.")
    removed.clear()


def _check_edges(nodes: Iterable[Node]) -> None:
    always_has_output: set[str] = set()
    for node in nodes:
        scope = node.scope
        if not node.is_live:
            if node in scope.pinned:
                raise _missing(f"Node {node.label!r} is named from outside the graph, and is gone.")
            if node.uses or node.control_users:
                raise _lost(node.successors()[0], node)
            continue
        for source in node.controls:
            if not source.is_live or source.scope is not scope:
                raise _lost(node, source)
        for source, port in node.inputs:
            if not source.is_live or source.scope is not scope:
                raise _lost(node, source)
            if port < 0 or (port == 0 and source.op in always_has_output):
                continue
            count = output_count(source)
            if count is not None and port >= count:
                raise _missing(
                    f"Node {node.label!r} reads output {port} of {source.name!r}, but that "
                    f"{source.op} has {count} outputs. Correct the input."
                )
            if (op := scope.graph.op(source.op)) and op.output_names:
                always_has_output.add(source.op)


def _lost(user: Node, source: Node) -> InvalidInputError:
    return _missing(f"Node {user.label!r} needs {source.name!r}, which does not exist.")


def _missing(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.MISSING_INPUT, message)
