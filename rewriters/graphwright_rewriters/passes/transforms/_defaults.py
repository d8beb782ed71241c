"""Inputs that have a default, and that a transform turns into other ops."""

from __future__ import annotations

import json

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.interface import drop_input
from graphwright_rewriters.graph.values import small_constant
from graphwright_rewriters.options import Check


def close_input(node: Node) -> str | None:
    """Hold a `PlaceholderWithDefault` at its default from now on, or say why not."""
    graph, tensor = node.scope.graph, Tensor(node)
    if node.op != "PlaceholderWithDefault":
        return None
    if tensor in graph.named_inputs or tensor in graph.fed_by_loader:
        return "it is named as an input"
    if tensor not in graph.inputs:
        return None
    default = small_constant(node.inputs[0])
    if default is None or default.dtype.kind not in "biuf":
        return "callers can feed it, and its default is not a small constant number"
    graph.context.assume(Check(hold={node.name: json.dumps(default.tolist())}))
    drop_input(tensor)
    return None
