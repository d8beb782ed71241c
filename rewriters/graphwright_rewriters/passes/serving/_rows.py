"""Which matrix products can run as one: those that always run together, on as many rows."""

from __future__ import annotations

from collections.abc import Hashable

from graphwright_rewriters.analysis.frames import after_control_flow
from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.traits import BINARY_OPS, UNARY_OPS
from graphwright_rewriters.graph.walk import topological_order
from graphwright_rewriters.rewriting import Facts

_AXIS_SLOTS = {"Split": 0, "SplitV": 2, "ConcatV2": -1}


class RowCounts:
    def __init__(self, scope: Scope, facts: Facts) -> None:
        self._facts = facts
        order = topological_order(scope)
        self.conditional = after_control_flow(scope)
        """The nodes that may be in a Switch/Merge branch or loop."""
        self._audiences = _audiences(order, facts)
        self._depths: dict[Node, int] = {}
        self._origins: dict[Node, Tensor] = {}
        self._joined: dict[Hashable, Hashable] = {}
        for node in order:
            if node not in self.conditional:
                self._visit(node)

    def cohort(self, product: Node) -> Hashable:
        """Products of one cohort have equal row counts, and none of them needs another."""
        data = product.inputs[0]
        rows = (self._facts.shape(data) or (None,))[0]
        audience = self._audiences[product]
        return self._depths[product], audience, rows or self._find((self._origin(data), audience))

    def _visit(self, node: Node) -> None:
        depths = [self._depths[source] for source in node.predecessors()]
        self._depths[node] = max(depths, default=0) + (node.op == "MatMul")
        if not self._facts.is_plain(node):
            return
        origins = list(dict.fromkeys(map(self._origin, self._row_sources(node))))
        if node.op == "Unpack":
            self._origins[node] = Tensor(node)  # Its outputs all have one shape.
        elif node.op in ("ConcatV2", "AddN", "Pack") and origins:
            # The op fails unless they agree, which tells something only in runs that reach it.
            first, *others = (self._find((origin, self._audiences[node])) for origin in origins)
            self._joined.update((other, first) for other in others if other != first)
            self._origins[node] = Tensor(node) if node.op == "Pack" else origins[0]
        elif len(origins) == 1:
            self._origins[node] = origins[0]

    def _row_sources(self, node: Node) -> list[Tensor]:
        """The inputs that, if they have as many rows as each other, give the node as many."""
        facts = self._facts
        if node.op in ("AddN", "Pack"):
            return list(node.inputs)
        if node.op in UNARY_OPS or node.op == "BiasAdd" or _slices_every_row(node, facts):
            return [node.inputs[0]]
        if node.op == "MatMul":
            return [] if node.attr("transpose_a") else [node.inputs[0]]
        if node.op in BINARY_OPS:
            varying = [t for t in node.inputs if not is_same_for_all_rows(t, 1, facts)]
            return varying if all(len(facts.shape(t) or ()) == 2 for t in varying) else []
        if splits_or_joins_columns(node, facts):
            return list(node.inputs[:-1]) if node.op == "ConcatV2" else [split_data(node)]
        return []

    def _origin(self, tensor: Tensor) -> Tensor:
        return self._origins.get(tensor.node, tensor)

    def _find(self, key: Hashable) -> Hashable:
        path = []
        while key in self._joined:
            path.append(key)
            key = self._joined[key]
        self._joined.update(dict.fromkeys(path, key))
        return key


def _slices_every_row(node: Node, facts: Facts) -> bool:
    """Whether the node is `x[:, ...]`."""
    strides = facts.constant(node.inputs[3]) if node.op == "StridedSlice" else None
    if strides is None or strides.ndim != 1 or strides[:1].tolist() != [1]:
        return False
    masks = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    return [node.attr(f"{name}_mask", 0) & 1 for name in masks] == [1, 1, 0, 0, 0]


def is_same_for_all_rows(tensor: Tensor, row_rank: int, facts: Facts) -> bool:
    """Whether the tensor is a constant that broadcasts along the batch."""
    shape = facts.constant_shape(tensor)
    return shape is not None and shape[:-row_rank] in ((), (1,))


def splits_or_joins_columns(node: Node, facts: Facts) -> bool:
    if node.op not in _AXIS_SLOTS or not facts.is_plain(node):
        return False
    axis = facts.constant(node.inputs[_AXIS_SLOTS[node.op]], max_elements=1)
    is_matrix = len(facts.shape(Tensor(node)) or ()) == 2
    return is_matrix and axis is not None and axis.tolist() in (1, -1)


def split_data(split: Node) -> Tensor:
    return split.inputs[split.op == "Split"]


def _audiences(order: list[Node], facts: Facts) -> dict[Node, int]:
    """A number for each node. Nodes with the same number are needed by just the same runs."""
    fed = facts.fed
    numbers: dict[Hashable, int] = {}
    audiences: dict[Node, int] = {}

    def number(key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    for node in reversed(order):
        # What is behind a node that can be fed does not run whenever that node's readers do.
        found = {
            number(("behind", user)) if user in fed or user not in audiences else audiences[user]
            for user in node.successors()
        }
        if node in node.scope.pinned or not found:
            found.add(number(node))
        audiences[node] = found.pop() if len(found) == 1 else number(frozenset(found))
    return audiences
