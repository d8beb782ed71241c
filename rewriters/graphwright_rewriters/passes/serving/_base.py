"""What the serving passes share: where they may work."""

from __future__ import annotations

from dataclasses import dataclass

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Graph, Node, Scope
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.marks import (
    functions_set_apart,
    is_compiled,
    undifferentiated_scopes,
)
from graphwright_rewriters.rewriting import Facts, GraphPass

_MAX_OPERANDS = 8


@dataclass(frozen=True)
class ServingPass(GraphPass):
    """Leaves alone the functions that XLA compiles, another device runs, or a gradient needs."""

    def scopes(self, graph: Graph) -> list[Scope]:
        elsewhere = functions_set_apart(graph, lambda caller: not runs_on_cpu(caller))
        return [scope for scope in undifferentiated_scopes(graph) if scope.name not in elsewhere]


def runs_on_cpu(node: Node) -> bool:
    """Whether nothing asks for the node to run other than by its own CPU kernel."""
    device = parse_device(node.device)
    is_cpu = device is not None and device.type in (None, "CPU")
    return is_cpu and not is_compiled(node.proto) and "_kernel" not in node.proto.attr


def is_tunable(node: Node, facts: Facts) -> bool:
    """Whether the node is a float32 op on the CPU, whose inputs no write can change."""
    return (
        facts.is_plain(node)
        and node.output_dtypes == [DT_FLOAT]
        and runs_on_cpu(node)
        and not any(map(facts.may_change, node.inputs))
    )


def only_reader(node: Node, facts: Facts) -> Node | None:
    """The one node that notices this one, if it is tunable and on the same device."""
    if not node.has_single_use:
        return None
    [(reader, _)] = node.uses
    if len(reader.inputs) > _MAX_OPERANDS:
        return None  # No rule is for such an op, and each of its operands would scan the rest.
    return reader if reader.device == node.device and is_tunable(reader, facts) else None


def transpose_flags(product: Node) -> tuple[str, str]:
    """The attributes that say whether a product transposes each of its operands."""
    return ("transpose_a", "transpose_b") if product.op == "MatMul" else ("adj_x", "adj_y")
