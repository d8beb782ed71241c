"""Horizontal fusion: parallel towers become ops on one tensor, whose first axis runs over them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import BINARY_OPS, UNARY_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.serving import _rows
from graphwright_rewriters.passes.serving._base import is_tunable
from graphwright_rewriters.rewriting import Builder, Facts, New, Rewriter, Value
from graphwright_rewriters.rewriting.copies import NODE_BYTES

_ROWWISE_OPS = (UNARY_OPS - {"Cast"}) | BINARY_OPS | {"BiasAdd", "Softmax", "MatMul"}
_MAX_COPIED_BYTES = 4096
_MAX_BYTES_FOR_ALL_READERS = 16 << 10


class _Stack(NamedTuple):
    lanes: list[Node]
    """The same layer of each tower."""
    value: New


def own_weights(tensor: Tensor, facts: Facts) -> Array | None:
    """A float32 constant that waits for nothing, if a copy of it cannot grow the graph by much."""
    value = facts.constant(tensor)
    if (
        value is None
        or value.dtype != np.float32
        or not value.size
        or facts.is_ordered(tensor.node)
    ):
        return None
    is_moved = facts.is_sole_reader(tensor) and value.nbytes <= facts.stored_bytes(tensor)
    readers = max(len(node.uses) for node in facts.constant_path(tensor))
    most = max(min(_MAX_COPIED_BYTES, _MAX_BYTES_FOR_ALL_READERS // readers), NODE_BYTES)
    return value if is_moved or value.nbytes <= most else None


class TowerBatcher:
    """Starts from one product of each tower, and goes on while all the towers do the same."""

    def __init__(self, rewriter: Rewriter, is_small_product: Callable[[Node], bool]) -> None:
        self._rewriter, self._facts = rewriter, rewriter.facts
        self._is_small_product = is_small_product
        self._stacks: list[_Stack] = []
        self._stack_of: dict[Node, int] = {}
        self._lane_of: dict[Node, int] = {}
        self._joins: dict[Node, list[Value | None]] = {}
        """The new operands of each concatenation of towers, with None for those that go."""

    def batch(self, products: list[Node]) -> int:
        """Replace the towers, and give the number of nodes that were batched."""
        products = sorted(products, key=lambda product: product.inputs[0].port)
        self._add(products, self._stacked_input(products))
        for stack in self._stacks:
            for lanes in self._matching_readers(stack):
                self._add(lanes, None)
        values: dict[Tensor, Value] = {}
        for stack in self._stacks:
            self._join_directly(stack)
            values |= self._parts_in_use(stack)
        for join, slots in self._joins.items():
            inputs = [value for value in slots if value]
            values[Tensor(join)] = inputs[0] if len(inputs) == 2 else Builder.like(join, *inputs)
        self._rewriter.replace_all(values)
        return len(self._lane_of)

    def _stacked_input(self, products: list[Node]) -> Value:
        first, inputs = products[0], [product.inputs[0] for product in products]
        if len(set(inputs)) == 1:
            return inputs[0]  # The batched product broadcasts it.
        split, build = inputs[0].node, Builder(first)
        depth = (self._facts.constant_shape(first.inputs[1]) or ())[0] or 0
        if inputs == split.outputs and not split.controls and self._is_plain_columns(split):
            columns = build.reshape(_rows.split_data(split), [-1, len(inputs), depth])
            return build.transpose(columns, [1, 0, 2])
        return build.op("Pack", *inputs, role="stacked")

    def _is_plain_columns(self, node: Node) -> bool:
        """Whether the node splits or joins columns, by constants that wait for nothing."""
        facts = self._facts
        arguments = [tensor for tensor in node.inputs if tensor.dtype != DT_FLOAT]
        return (
            _rows.splits_or_joins_columns(node, facts)
            and not any(facts.is_ordered(source) for source, _ in arguments)
            and not facts.reads_reference(node)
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
            elif node.op == "MatMul" or _rows.is_same_for_all_rows(tensor, 1, facts):
                operands.append(facts.constant_shape(tensor))
            else:
                return None
        attributes = () if node.op != "LeakyRelu" else node.attr("alpha")
        return node.op, node.device, attributes, *operands

    def _add(self, lanes: list[Node], data: Value | None) -> None:
        first, build = lanes[0], Builder(lanes[0])
        inputs = [
            data if data and not slot else self._operand(lanes, slot)
            for slot in range(len(first.inputs))
        ]
        if op := {"MatMul": "BatchMatMulV2", "BiasAdd": "AddV2"}.get(first.op):
            batched = build.op(op, *inputs, role="batched")
        else:
            batched = build.like(first, *inputs, role="batched")
        for lane, node in enumerate(lanes):
            self._stack_of[node], self._lane_of[node] = len(self._stacks), lane
        self._stacks.append(_Stack(lanes, batched))

    def _operand(self, lanes: list[Node], slot: int) -> New:
        first = lanes[0]
        if (source := first.inputs[slot].node) in self._stack_of:
            return self._stacks[self._stack_of[source]].value
        values = (self._facts.constant(node.inputs[slot]) for node in lanes)
        stacked = np.stack([np.atleast_2d(value) for value in values if value is not None])
        return Builder(first).constant(stacked, DT_FLOAT, "stacked_weights")

    def _parts_in_use(self, stack: _Stack) -> dict[Tensor, Value]:
        """For each node of a layer that something else still needs, its part of the stack."""

        def is_served(user: Node, slot: int) -> bool:
            slots = self._joins.get(user)
            return user in self._lane_of or bool(slots and slots[slot] != user.inputs[slot])

        needed = {
            lane: node
            for lane, node in enumerate(stack.lanes)
            if node.control_users
            or node in node.scope.pinned
            or not node.uses
            or not all(is_served(*use) for use in node.uses)
        }
        build = Builder(next(iter(needed.values()), stack.lanes[0]))
        parts = build.op("Unpack", stack.value, role="unstacked", num=len(stack.lanes))
        return {Tensor(node): parts.output(lane) for lane, node in needed.items()}

    def _join_directly(self, stack: _Stack) -> None:
        """Give a concatenation of the towers, in their order, all their columns at once."""
        first, towers = stack.lanes[0], [Tensor(node) for node in stack.lanes]
        build, width = Builder(first), (self._facts.shape(towers[0]) or (None,))[-1]
        for join, start in first.uses if width else ():
            end = start + len(towers)
            is_join = join.op == "ConcatV2" and join.inputs[start:end] == towers
            if is_join and self._is_plain_columns(join):
                rows = build.transpose(stack.value, [1, 0, 2])
                columns = build.reshape(rows, [-1, len(towers) * (width or 0)])
                slots = self._joins.setdefault(join, list(join.inputs))
                slots[start:end] = [columns, *[None] * (len(towers) - 1)]
