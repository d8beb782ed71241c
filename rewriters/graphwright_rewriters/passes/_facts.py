"""What a pass that rewrites values may assume about the tensors of one scope."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_INT64

from graphwright_rewriters.analysis.shapes import KeptShapes, Shapes
from graphwright_rewriters.analysis.views import REFERENCE_VARIABLE_OPS, Views
from graphwright_rewriters.execution.allowlist import family_of
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor, edits, values
from graphwright_rewriters.graph.tensors import IN_PLACE_OPS, Shape, element_count
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import data_sources, reach, topological_order
from graphwright_rewriters.passes._copies import Copies

RESHAPE_OPS = ("Reshape", "Squeeze", "ExpandDims")
SMALL_ELEMENTS = 1 << 16
"""A constant of this size may be copied, or spelled out where the file repeats one value."""

_SHAPE_ARITHMETIC = frozenset(
    {"Const", "Identity", "Shape", "ShapeN", "Size", "Rank", "StridedSlice", "Slice", "Gather"}
    | {"GatherV2", "Pack", "Unpack", "ConcatV2", "Cast", "Prod", "Mul"}
)
_INDEX_DTYPES = (DT_INT32, DT_INT64)
CONSTANT_OR_FORWARDING = frozenset({"Const", "Identity", "Switch", "Enter"})
# Walks towards the inputs stop after this many nodes, which keeps a pass linear.
_MAX_WALK = 32


class Facts:
    """Constants, shapes and ordering. Edits must keep the value of each node that stays."""

    def __init__(self, scope: Scope, shapes: Shapes, views: Views, copies: Copies) -> None:
        self.scope = scope
        self.copies = copies
        self._views = views
        self.order = topological_order(scope)
        self._shapes = shapes
        self._fed = edits.fed_nodes(scope)
        # An in-place op writes to its input's buffer, which any node before it may share.
        overwritten = (node for op in scope.with_op(*IN_PLACE_OPS) for node in data_sources(op)[:1])
        self._untouchable = self._fed | set(reach(overwritten, data_sources))
        self._functions = scope.graph.functions
        # What has no effect before it, and is in no branch or loop, need not be waited for.
        ordering = filter(_orders_others, scope.possible_ops())
        self._orders_nothing = set(self.order)
        self._orders_nothing.difference_update(reach(scope.with_op(*ordering), Node.successors))

    @classmethod
    def of_scopes(cls, graph: Graph) -> Iterator[Facts]:
        found = KeptShapes.of_scopes(graph.scopes())
        views, copies = Views(graph), Copies(graph)
        return (cls(scope, shapes, views, copies) for scope, shapes in found.items())

    def is_plain(self, node: Node) -> bool:
        """Whether the node's outputs are just what its op makes of its inputs."""
        if node in self._untouchable or node.op in self._functions:
            return False
        return edits.is_well_formed(node)

    def is_private(self, node: Node) -> bool:
        """Whether one reader is all that could notice if the node went."""
        return len(node.uses) == 1 and not node.control_users and node not in self.scope.pinned

    def may_change(self, tensor: Tensor) -> bool:
        """Whether the tensor may be the buffer of a reference variable, which writes alter."""
        return self._views.may_change(tensor)

    def shape(self, tensor: Tensor) -> Shape | None:
        node = tensor.node
        # A control edge from a fed node would make it run, so nothing may come to depend on one.
        if node in self._resizable or (node in self._fed and node not in self._orders_nothing):
            return None
        return self._shapes[tensor]

    def may_learn_from(self, folded: Iterable[Node]) -> bool:
        """Whether inference, given these new integers, may find more than a batch size."""
        if self.scope.inferred is None:
            return False

        def users(node: Node) -> list[Node]:
            is_arithmetic = node.op in _SHAPE_ARITHMETIC and Tensor(node).dtype in _INDEX_DTYPES
            return [user for user, _ in node.uses] if is_arithmetic else []

        shapes = (self._shapes[Tensor(node)] for node in reach(folded, users) if node.uses)
        return any(shape is None or None in shape[1:] for shape in shapes)

    def constant_path(self, tensor: Tensor) -> list[Node]:
        """The nodes that hand on a constant to make this tensor, ending in the `Const`, or none."""
        node = tensor.node
        if node.op == "Const":
            return [node] if self.is_plain(node) else []
        path: list[Node] = []
        while node.op in CONSTANT_OR_FORWARDING and len(path) < _MAX_WALK:
            if not self.is_plain(node) or (node.op == "Enter" and not node.attr("is_constant")):
                break
            path.append(node)
            if node.op == "Const":
                return path
            node = node.inputs[0].node
        return []

    def is_sole_reader(self, tensor: Tensor) -> bool:
        """Whether a constant goes away once its reader lets go of this tensor."""
        for node in self.constant_path(tensor):
            if node.op not in ("Const", "Identity") or not self.is_private(node):
                return False
        return True

    def constant_shape(self, tensor: Tensor) -> Shape | None:
        path = self.constant_path(tensor)
        return values.constant_of(path[-1]).shape if path else None

    def constant_size(self, tensor: Tensor) -> int | None:
        return element_count(self.constant_shape(tensor))

    def constant(self, tensor: Tensor, max_elements: int = SMALL_ELEMENTS) -> Array | None:
        path = self.constant_path(tensor)
        return values.constant(Tensor(path[-1]), max_elements) if path else None

    def stored_bytes(self, tensor: Tensor) -> int:
        """The room that a constant takes in the file."""
        return values.stored_bytes(self.constant_path(tensor)[-1])

    def weights(self, tensor: Tensor) -> Array | None:
        """A constant of any size, unless it is a huge one that the file does not spell out."""
        path = self.constant_path(tensor)
        return values.spelled_out(path[-1], SMALL_ELEMENTS) if path else None

    def waits(self, dropped: Iterable[Tensor]) -> list[Node]:
        """What must be waited for, in place of reading these, to keep order, loop and branch."""
        found: dict[Node, None] = {}
        for start in dropped:
            if start.node in self._orders_nothing:
                continue
            pending, seen = [start], set()
            while pending:
                tensor = pending.pop()
                node = tensor.node
                if node in self._orders_nothing or tensor in seen:
                    continue
                seen.add(tensor)
                if node in self._fed:
                    found[edits.anchor(tensor, is_fed=True)] = None
                elif len(seen) < _MAX_WALK and self._can_skip(node):
                    found.update(dict.fromkeys(node.controls))
                    pending += node.inputs
                else:
                    found[edits.anchor(tensor)] = None
        return [node for node in found if node not in self._orders_nothing]

    def _can_skip(self, node: Node) -> bool:
        return (
            node.op in _SHAPE_ARITHMETIC
            and len(node.controls) + len(node.inputs) < _MAX_WALK
            and not (node.op == "Identity" and node.inputs and node.inputs[0].node.op == "Switch")
            and not self._views.read_by(node)
        )

    @cached_property
    def _resizable(self) -> dict[Node, None]:
        """The nodes whose inferred shapes rest on a variable that an assignment may resize."""
        resizers = (op for op in self.scope.with_op("Assign") if not op.attr("validate_shape"))
        targets = reach((node for op in resizers for node in data_sources(op)[:1]), data_sources)
        variables = (node for node in targets if node.op in REFERENCE_VARIABLE_OPS)
        return reach(variables, lambda node: [user for user, _ in node.uses])


def replace(
    node: Node,
    op: str,
    inputs: Sequence[Tensor],
    attributes: Mapping[str, AttrValue],
    waits: Iterable[Node] = (),
) -> None:
    """Make a node give its first output by another op, which has no other output."""
    for source in waits:
        node.scope.add_control(node, source)
    node.scope.redefine(node, op, inputs, attributes)
    stored = node.proto.attr
    if "_kernel" in stored:
        del stored["_kernel"]
    if "_output_shapes" in stored:
        del stored["_output_shapes"].list.shape[1:]


def op_attributes(node: Node) -> dict[str, AttrValue]:
    """Copies of the attributes that belong to the node's op."""
    return {
        name: AttrValue.FromString(value.SerializeToString())
        for name, value in sorted(node.proto.attr.items())
        if not name.startswith("_")
    }


def _orders_others(op: str) -> bool:
    return family_of(op) != "pure" or op in IN_PLACE_OPS
