"""What the serving passes share: where they may work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Graph, Node, Scope
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.rewriting import Builder, Facts, GraphPass, New, RuleSet, Skip
from graphwright_rewriters.targets import Feature

_MAX_OPERANDS = 8
_Item = TypeVar("_Item")


class ServingPass(GraphPass):
    """Leaves alone the functions that XLA compiles, another device runs, or a gradient needs."""

    skips = Skip.DIFFERENTIATED
    needs_guards = True
    requires = Feature.CPU  # Their choices were timed on one.

    def scopes(self, graph: Graph) -> list[Scope]:
        elsewhere = functions_set_apart(graph, lambda caller: not runs_on_cpu(caller))
        return [scope for scope in super().scopes(graph) if scope.name not in elsewhere]


class ServingRules(ServingPass, RuleSet):
    """Rules whose matches hold only float32 ops on the CPU."""

    def admits(self, node: Node, facts: Facts) -> bool:
        return is_tunable(node, facts)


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
        and not facts.reads_reference(node)
    )


def only_reader(node: Node, facts: Facts) -> Node | None:
    """The one node that notices this one, if it is tunable and on the same device."""
    if not node.has_single_use:
        return None
    [(reader, _)] = node.uses
    if len(reader.inputs) > _MAX_OPERANDS:
        return None  # No rule is for such an op, and each of its operands would scan the rest.
    return reader if reader.device == node.device and is_tunable(reader, facts) else None


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def side_by_side(layers: Sequence[Node], slot: int, role: str, facts: Facts) -> New:
    """A constant operand of each of them, joined along the last axis."""
    parts = (facts.weights(layer.inputs[slot]) for layer in layers)
    joined = np.concatenate([part for part in parts if part is not None], axis=-1)
    return Builder(layers[0]).constant(joined, DT_FLOAT, role)
