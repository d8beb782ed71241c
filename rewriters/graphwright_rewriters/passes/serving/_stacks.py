"""Rebuilds parallel towers as ops on one tensor, whose first axis runs over the towers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.shape_rules import BINARY_OPS, UNARY_OPS
from graphwright_rewriters.graph import Node, Tensor, edits
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes._copies import NODE_BYTES
from graphwright_rewriters.passes._facts import Facts, op_attributes, replace
from graphwright_rewriters.passes.serving import _rows
from graphwright_rewriters.passes.serving._base import (
    FLOAT32,
    add_beside,
    is_tunable,
    reshaped,
    transposed,
)

_ROWWISE_OPS = (UNARY_OPS - {"Cast"}) | BINARY_OPS | {"BiasAdd", "Softmax", "MatMul"}
_MAX_COPIED_BYTES = 4096
_MAX_BYTES_FOR_ALL_READERS = 16 << 10


class _Stack(NamedTuple):
    lanes: list[Node]
    """The same layer of each tower."""
    tensor: Tensor


def own_weights(tensor: Tensor, facts: Facts) -> Array | None:
    """A float32 constant that waits for nothing, if a copy of it cannot grow the graph by much."""
    value = facts.constant(tensor)
    if value is None or value.dtype != np.float32 or not value.size or facts.waits([tensor]):
        return None
    is_moved = facts.is_sole_reader(tensor) and value.nbytes <= facts.stored_bytes(tensor)
    readers = max(len(node.uses) for node in facts.constant_path(tensor))
    most = max(min(_MAX_COPIED_BYTES, _MAX_BYTES_FOR_ALL_READERS // readers), NODE_BYTES)
    return value if is_moved or value.nbytes <= most else None


class Towers:
    """Starts from one product of each tower, and goes on while all the towers do the same."""

    def __init__(self, facts: Facts, is_small_product: Callable[[Node], bool]) -> None:
        self._facts = facts
        self._scope = facts.scope
        self._is_small_product = is_small_product
        self._stacks: list[_Stack] = []
        self._stack_of: dict[Node, int] = {}
        self._lane_of: dict[Node, int] = {}

    def batch(self, products: list[Node]) -> int:
        """Replace the towers, and give the number of nodes that were batched."""
        products = sorted(products, key=lambda product: product.inputs[0].port)
        self._add(products, self._stacked_input(products))
        for stack in self._stacks:
            for lanes in self._matching_readers(stack):
                self._add(lanes, None)
        for stack in reversed(self._stacks):
            self._dissolve(stack)
        return len(self._lane_of)

    def _stacked_input(self, products: list[Node]) -> Tensor:
        first, inputs = products[0], [product.inputs[0] for product in products]
        if len(set(inputs)) == 1:
            return inputs[0]  # The batched product broadcasts it.
        split = inputs[0].node
        ports = [Tensor(split, port) for port in range(len(split.output_dtypes or ()))]
        depth = (self._facts.constant_shape(first.inputs[1]) or ())[0] or 0
        if inputs == ports and not split.controls and self._is_plain_columns(split):
            columns = reshaped(first, _rows.split_data(split), [-1, len(inputs), depth])
            return transposed(first, columns, [1, 0, 2])
        return add_beside(first, "Pack", "stacked", inputs, FLOAT32 | _count("N", inputs))

    def _is_plain_columns(self, node: Node) -> bool:
        """Whether the node splits or joins columns, by constants that wait for nothing."""
        facts = self._facts
        arguments = [tensor for tensor in node.inputs if tensor.dtype != DT_FLOAT]
        return (
            _rows.splits_or_joins_columns(node, facts)
            and not facts.waits(arguments)
            and not any(map(facts.may_change, node.inputs))
        )

    def _matching_readers(self, stack: _Stack) -> list[list[Node]]:
        found: dict[Hashable, dict[int, Node]] = {}
        for lane, node in enumerate(stack.lanes):
            for user, _ in node.uses:
                if user not in self._lane_of and (layer := self._layer(user, lane)):
                    found.setdefault(layer, {}).setdefault(lane, user)
        return [list(lanes.values()) for lanes in found.values() if len(lanes) == len(stack.lanes)]

    def _layer(self, node: Node, lane: int) -> Hashable:
        """What must be the same in every tower. None if the node cannot be batched."""
        facts = self._facts
        if node.op not in _ROWWISE_OPS or node.controls or not is_tunable(node, facts):
            return None
        if node.op == "MatMul" and not self._is_small_product(node):
            return None
        operands: list[Hashable] = []
        for slot, tensor in enumerate(node.inputs):
            if self._lane_of.get(tensor.node) == lane and not (slot and node.op == "BiasAdd"):
                operands.append(self._stack_of[tensor.node])
            elif own_weights(tensor, facts) is None:
                return None
            elif node.op == "MatMul" or _rows.is_one_row(tensor, facts):
                operands.append(facts.constant_shape(tensor))
            else:
                return None
        attributes = () if node.op != "LeakyRelu" else node.attr("alpha")
        return node.op, node.device, attributes, *operands

    def _add(self, lanes: list[Node], data: Tensor | None) -> None:
        first = lanes[0]
        inputs = [
            data if data and not slot else self._operand(lanes, slot)
            for slot in range(len(first.inputs))
        ]
        op = {"MatMul": "BatchMatMulV2", "BiasAdd": "AddV2"}.get(first.op, first.op)
        attributes = op_attributes(first) if op == first.op else FLOAT32
        for lane, node in enumerate(lanes):
            self._stack_of[node], self._lane_of[node] = len(self._stacks), lane
        self._stacks.append(_Stack(lanes, add_beside(first, op, "batched", inputs, attributes)))

    def _operand(self, lanes: list[Node], slot: int) -> Tensor:
        first = lanes[0]
        if (source := first.inputs[slot].node) in self._stack_of:
            return self._stacks[self._stack_of[source]].tensor
        values = (self._facts.constant(node.inputs[slot]) for node in lanes)
        stacked = np.stack([np.atleast_2d(value) for value in values if value is not None])
        return edits.add_constant(first, f"{first.name}/stacked_weights", stacked, DT_FLOAT, ())

    def _dissolve(self, stack: _Stack) -> None:
        """Remove a layer's nodes. Those that are still needed take their part of the stack."""
        self._join_directly(stack)
        parts = None
        for lane, node in enumerate(stack.lanes):
            if not node.uses and not node.control_users and node not in self._scope.pinned:
                self._scope.remove([node])
                continue
            if parts is None:
                attributes = FLOAT32 | _count("num", stack.lanes)
                parts = add_beside(node, "Unpack", "unstacked", [stack.tensor], attributes).node
            replace(node, "Identity", [Tensor(parts, lane)], FLOAT32)

    def _join_directly(self, stack: _Stack) -> None:
        """Give a concatenation of the towers, in their order, all their columns at once."""
        first, towers = stack.lanes[0], [Tensor(node) for node in stack.lanes]
        width = (self._facts.shape(towers[0]) or (None,))[-1]
        for join, start in list(first.uses) if width else ():
            inputs, end = list(join.inputs), start + len(towers)
            if join.op != "ConcatV2" or inputs[start:end] != towers:
                continue
            if self._is_plain_columns(join):
                rows = transposed(first, stack.tensor, [1, 0, 2])
                inputs[start:end] = [reshaped(first, rows, [-1, len(towers) * (width or 0)])]
                if len(inputs) == 2:
                    replace(join, "Identity", inputs[:1], FLOAT32)
                else:
                    replace(join, join.op, inputs, op_attributes(join) | _count("N", inputs[1:]))


def _count(name: str, items: Sequence[object]) -> dict[str, AttrValue]:
    return {name: AttrValue(i=len(items))}
