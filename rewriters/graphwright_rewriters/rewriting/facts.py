"""What a pass may assume about a graph's tensors. The answers follow its edits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from graphwright_rewriters.analysis.incremental import IncrementalAnalysis
from graphwright_rewriters.analysis.loops import Loop, own_loops
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.analysis.shapes.rules import Sizes
from graphwright_rewriters.analysis.views import Views, overwritten_nodes
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor, values
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.tensors import Shape, element_count
from graphwright_rewriters.graph.traits import (
    IN_PLACE_OPS,
    REFERENCE_VARIABLE_OPS,
    WHILE_OPS,
    Effect,
    effect_of,
)
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import data_sources, forward_predecessors, reach
from graphwright_rewriters.rewriting.copies import CopyBudget

SMALL_ELEMENTS = 1 << 16
"""A constant of this size may be copied, or spelled out where the file repeats one value."""

MAX_FOLDED_BYTES = 10 << 20
"""TensorFlow computes a constant of up to this size once, as it loads a model."""

CONSTANT_OR_FORWARDING = frozenset({"Const", "Identity", "Switch", "Enter", "_Arg"})
MAX_WALK = 32
"""Walks towards the inputs stop after this many nodes, which keeps a pass linear."""


class Facts:
    """Constants, shapes, aliasing and order, for one run of a pass."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.fed = fed_nodes(graph)
        self.copies = CopyBudget(graph)
        self._untouchable = self.fed | overwritten_nodes(graph)
        self._functions = graph.functions
        self._has_references = graph.has_op(*REFERENCE_VARIABLE_OPS)

    def is_plain(self, node: Node) -> bool:
        """Whether the node's outputs are just what its op makes of its inputs."""
        return node.is_well_formed and not (node in self._untouchable or node.op in self._functions)

    @cached_property
    def views(self) -> Views:
        return Views(self.graph)

    def may_change(self, tensor: Tensor) -> bool:
        """Whether the tensor may be the buffer of a reference variable, which writes alter."""
        return self.views.may_change(tensor)

    def reads_reference(self, node: Node) -> bool:
        """Whether any of its inputs may change."""
        return self._has_references and any(map(self.may_change, node.inputs))

    def is_ordered(self, node: Node) -> bool:
        """Whether it has an effect or follows one, or is in or after a branch or a loop."""
        return self._ordered is not None and self._ordered.at(node)

    def shape(self, tensor: Tensor) -> Shape | None:
        return self._shapes[tensor] if self._has_fixed_shape(tensor.node) else None

    def variable_shape(self, handle: Tensor) -> Shape | None:
        return self._shapes.of_variable(handle)

    def sizes(self, tensor: Tensor) -> Sizes | None:
        """The elements of a small tensor of integers, as far as static shapes decide them."""
        return self._shapes.sizes(tensor) if self._has_fixed_shape(tensor.node) else None

    def constant_path(self, tensor: Tensor) -> list[Node]:
        """The nodes that hand on a constant to make this tensor, ending in the `Const`, or none.

        From a loop's body it leads out through a variable that never changes.
        """
        node = tensor.node
        if node.op not in CONSTANT_OR_FORWARDING:
            return []
        if node.op == "Const":
            return [node] if self.is_plain(node) else []
        path: list[Node] = []
        while node.op in CONSTANT_OR_FORWARDING and len(path) < MAX_WALK:
            path.append(node)
            if node.op == "_Arg":
                sources = self._passed_for(node)
            elif not self.is_plain(node) or (node.op == "Enter" and not node.attr("is_constant")):
                break
            else:
                sources = node.inputs
            if not sources:
                return path if node.op == "Const" else []
            node = sources[0].node
        return []

    def is_sole_reader(self, tensor: Tensor) -> bool:
        """Whether a constant goes away once its reader lets go of this tensor."""
        for node in self.constant_path(tensor):
            if node.op not in ("Const", "Identity") or not node.has_single_use:
                return False
        return True

    def constant_shape(self, tensor: Tensor) -> Shape | None:
        path = self.constant_path(tensor)
        return values.constant_of(path[-1]).shape if path else None

    def constant_size(self, tensor: Tensor) -> int | None:
        return element_count(self.constant_shape(tensor))

    def constant(self, tensor: Tensor, max_elements: int = SMALL_ELEMENTS) -> Array | None:
        path = self.constant_path(tensor)
        if not path or (values.constant_of(path[-1]).elements or 0) > max_elements:
            return None
        return values.spelled_out(path[-1], max_elements)

    def stored_bytes(self, tensor: Tensor) -> int:
        """The room that a constant takes in the file."""
        return values.stored_bytes(self.constant_path(tensor)[-1])

    def weights(self, tensor: Tensor) -> Array | None:
        """A constant of any size, unless it is a huge one that the file does not spell out."""
        path = self.constant_path(tensor)
        return values.spelled_out(path[-1], SMALL_ELEMENTS) if path else None

    def _passed_for(self, argument: Node) -> Sequence[Tensor]:
        """The start of a loop's variable that never changes, or nothing."""
        loop = self._loops.get(argument.scope)
        if not loop or loop.node.op not in WHILE_OPS or not self.is_plain(loop.node):
            return ()
        slot = loop.slot_of(Tensor(argument)) or 0
        return [loop.node.inputs[slot]] if loop.is_invariant(slot) else ()

    @cached_property
    def _loops(self) -> dict[Scope, Loop]:
        return {loop.body: loop for loop in own_loops(self.graph)}

    def _has_fixed_shape(self, node: Node) -> bool:
        # A control edge from a fed node would make it run, so nothing may come to depend on one.
        if node in self.fed and self.is_ordered(node):
            return False
        return self._resizable is None or not self._resizable.at(node)

    @cached_property
    def _shapes(self) -> Shapes:
        return Shapes.of(self.graph)

    @cached_property
    def _ordered(self) -> _Ordered | None:
        return _Ordered.of(self.graph) if any(map(_orders_others, self.graph.ops())) else None

    @cached_property
    def _resizable(self) -> _Resizable | None:
        resizers = (op for op in self.graph.with_op("Assign") if not op.attr("validate_shape"))
        targets = reach((node for op in resizers for node in data_sources(op)[:1]), data_sources)
        variables = {node for node in targets if node.op in REFERENCE_VARIABLE_OPS}
        return _Resizable(self.graph, variables) if variables else None


class _Ordered(IncrementalAnalysis[bool]):
    def _sources(self, node: Node) -> Iterable[Node]:
        return () if _orders_others(node.op) else node.predecessors()

    def _derive(self, node: Node) -> bool:
        return _orders_others(node.op) or any(map(self._known.get, node.predecessors()))


class _Resizable(IncrementalAnalysis[bool]):
    """Whether a node's inferred shapes rest on a variable that an assignment may resize."""

    def __init__(self, graph: Graph, variables: set[Node]) -> None:
        super().__init__(graph)
        self._variables = variables

    def _sources(self, node: Node) -> Iterable[Node]:
        return forward_predecessors(node)

    def _derive(self, node: Node) -> bool:
        return node in self._variables or any(map(self._known.get, data_sources(node)))


def _orders_others(op: str) -> bool:
    return effect_of(op) != Effect.PURE or op in IN_PLACE_OPS
