"""The structural check, which every model passes on the way in and after each pass."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.node import Node
from graphwright_rewriters.graph.scope import Scope
from graphwright_rewriters.graph.walk import topological_order


def output_count(node: Node) -> int | None:
    """How many outputs a node has, if its op and attributes tell."""
    op_def = node.op_def
    return op_def and attrs.count_of(op_def.output_arg, node.proto, op_def)


def check_scope(scope: Scope) -> None:
    """Raise unless pinned nodes are there, every edge has a source, and no cycle is illegal."""
    for node in scope.pinned:
        if node not in scope:
            raise _missing(f"Node {node.label!r} is named from outside the graph, and is gone.")
    always_has_output: set[str] = set()
    for node in topological_order(scope):
        if node not in scope:
            user = node.successors()[0]
            raise _missing(f"Node {user.label!r} needs {node.name!r}, which does not exist.")
        for use in node.uses:
            port = use.tensor.port
            if port < 0 or (port == 0 and node.op in always_has_output):
                continue
            count = output_count(node)
            if count is not None and port >= count:
                raise _missing(
                    f"Node {use.node.label!r} reads output {port} of {node.name!r}, but that "
                    f"{node.op} has {count} outputs. Correct the input."
                )
            if count and not any(a.number_attr or a.type_list_attr for a in node.op_def.output_arg):
                always_has_output.add(node.op)


def check_no_calls_to(functions: set[str], scopes: Iterable[Scope]) -> None:
    """Raise if a node still calls one of these functions, which were removed."""
    for scope in scopes:
        for node in scope:
            for name in functions.intersection([node.op, *attrs.function_names(node.proto)]):
                raise _missing(f"Node {node.label!r} calls {name!r}, which does not exist.")


def _missing(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.MISSING_INPUT, message)
