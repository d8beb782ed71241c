"""What the serving passes share: where they may work, and small edits that they all make."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_INT32

from graphwright_rewriters.graph import Graph, Node, Tensor, edits
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.passes._facts import Facts, op_attributes, replace
from graphwright_rewriters.passes._marks import (
    functions_set_apart,
    is_compiled,
    undifferentiated_scopes,
)
from graphwright_rewriters.passes.base import GraphPass, Log

FLOAT32 = {"T": AttrValue(type=DT_FLOAT)}
BATCH_PRODUCTS = ("BatchMatMul", "BatchMatMulV2")
PRODUCTS = ("MatMul", *BATCH_PRODUCTS)

_MAX_OPERANDS = 8


@dataclass(frozen=True)
class ServingPass(GraphPass):
    """Leaves alone the functions that XLA compiles, another device runs, or a gradient needs."""

    def run(self, graph: Graph, log: Log) -> None:
        elsewhere = functions_set_apart(graph, lambda caller: not runs_on_cpu(caller))
        editable = {
            scope for scope in undifferentiated_scopes(graph) if scope.name not in elsewhere
        }
        # Overflow is found by looking at the results.
        with np.errstate(all="ignore"):
            for facts in Facts.of_scopes(graph):
                if facts.scope in editable:
                    self.rewrite(facts, log)

    @abstractmethod
    def rewrite(self, facts: Facts, log: Log) -> None: ...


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
    if not facts.is_private(node):
        return None
    [(reader, _)] = node.uses
    if len(reader.inputs) > _MAX_OPERANDS:
        return None  # No rule is for such an op, and each of its operands would scan the rest.
    return reader if reader.device == node.device and is_tunable(reader, facts) else None


def transpose_flags(product: Node) -> tuple[str, str]:
    """The attributes that say whether a product transposes each of its operands."""
    return ("transpose_a", "transpose_b") if product.op == "MatMul" else ("adj_x", "adj_y")


def add_beside(
    node: Node,
    op: str,
    role: str,
    inputs: Sequence[Tensor],
    attributes: Mapping[str, AttrValue] = FLOAT32,
    controls: Iterable[Node] = (),
) -> Tensor:
    """A new node that is named after this one, and shares its device."""
    name = f"{node.name}/{role}"
    return Tensor(
        node.scope.add(op, name, inputs, attributes, controls=controls, device=node.device)
    )


def altered_copy(node: Node, role: str, inputs: Sequence[Tensor]) -> Tensor:
    """The same op on other inputs. A tensor whose value changes never keeps its name."""
    copy = node.scope.copy(node, f"{node.name}/{role}")
    copy.proto.attr.pop("_output_shapes", None)
    node.scope.set_inputs(copy, inputs)
    return Tensor(copy)


def integers(node: Node, role: str, values: ArrayLike, waits: Iterable[Node] = ()) -> Tensor:
    """A constant for a new node beside this one."""
    return edits.add_constant(node, f"{node.name}/{role}", np.array(values), DT_INT32, waits)


def reshaped(node: Node, data: Tensor, sizes: Sequence[int], waits: Iterable[Node] = ()) -> Tensor:
    attributes = FLOAT32 | {"Tshape": AttrValue(type=DT_INT32)}
    shape = integers(node, "sizes", sizes, waits)
    return add_beside(node, "Reshape", "reshaped", [data, shape], attributes)


def transposed(
    node: Node, data: Tensor, order: Sequence[int], waits: Iterable[Node] = ()
) -> Tensor:
    attributes = FLOAT32 | {"Tperm": AttrValue(type=DT_INT32)}
    permutation = integers(node, "order", order, waits)
    return add_beside(node, "Transpose", "transposed", [data, permutation], attributes)


def take_over(node: Node, result: Tensor, waits: Iterable[Node] = ()) -> None:
    """Put a new node that nothing reads yet in the place of one, which keeps its name."""
    new = result.node
    replace(node, new.op, new.inputs, op_attributes(new), [*new.controls, *waits])
    node.scope.remove([new])
