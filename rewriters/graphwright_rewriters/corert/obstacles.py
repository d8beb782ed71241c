"""The legality check: what keeps a node from being lowered."""

from __future__ import annotations

from collections.abc import Iterable

from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.corert import attributes
from graphwright_rewriters.graph import Function, Node, Scope, attrs, traits
from graphwright_rewriters.graph.calls import calls_of
from graphwright_rewriters.graph.traits import CALL_OPS, CASE_OPS, IF_OPS, WHILE_OPS
from graphwright_rewriters.graph.values import tensor_proto

_LISTED = 12
_LOOP_OPS = (
    traits.ENTER_OPS | traits.EXIT_OPS | traits.NEXT_ITERATION_OPS | {"LoopCond", "ControlTrigger"}
)


def refuse_obstacles(nodes_by_scope: Iterable[tuple[Scope, list[Node]]]) -> None:
    """Raise one error that lists the nodes that cannot be lowered, if there are any."""
    found = []
    for scope, nodes in nodes_by_scope:
        in_loop = LoopDepths.inside(scope)
        found += [(node, why) for node in nodes if (why := _obstacle(node, node in in_loop))]
    if found:
        lines = [f"{node.label!r} ({node.op!r}) {why}." for node, why in found[:_LISTED]]
        if len(found) > _LISTED:
            lines.append(f"... and {len(found) - _LISTED:,} more.")
        title = f"The graph cannot be lowered to CoreRT, because of {len(found):,} of its nodes:"
        raise InvalidInputError(ErrorReason.CANNOT_LOWER, "\n  ".join([title, *lines]))


def _obstacle(node: Node, in_loop: bool) -> str | None:
    is_branching = node.op in traits.SWITCH_OPS or node.op in traits.MERGE_OPS
    if node.op in _LOOP_OPS or (is_branching and in_loop):
        return "is part of a Switch/Merge loop; export the model with `While` ops"
    if is_branching:
        return "is Switch/Merge control flow; pin_inputs and resolve_branches remove a fixed branch"
    if isinstance(node.scope, Function) and node.scope.is_template:
        return "is in a function that leaves its types to the caller"
    if any(d > attrs.REF_OFFSET for d in (*(node.output_dtypes or ()), *(node.input_dtypes or ()))):
        return "uses a reference type; freeze removes a variable that is only read"
    if any(port < 0 for _, port in node.inputs):
        return "reads an unknown op inside a function, where its outputs have no numbers"
    if node.op in (*CALL_OPS, *IF_OPS, *CASE_OPS, *WHILE_OPS) and not calls_of(node):
        return "calls a function that the graph does not have"
    if node.op in ("Placeholder", "PlaceholderV2"):
        return "is a placeholder that is not an input"
    if "_kernel" in node.proto.attr:
        return "names its kernel by a label, as oneDNN's do; lower a model for the target portable"
    try:
        _convert(node)
    except attributes.UnsupportedError as error:
        return str(error)
    return None


def _convert(node: Node) -> None:
    if node.op != "Const":
        attributes.convert_attrs(node)
    elif (value := tensor_proto(node)) is None:
        raise attributes.UnsupportedError("has no 'value'")
    else:
        try:
            (attributes.decode if value.dtype == DT_STRING else attributes.convert_dense)(value)
        except attributes.UnsupportedError as error:
            raise attributes.UnsupportedError(f"has the attribute 'value', which {error}") from None
