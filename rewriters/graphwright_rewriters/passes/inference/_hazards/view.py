"""A graph as a loader's optimizers see it: calls inlined, identities gone, constants folded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Function, Graph, Node, Tensor, Use, values
from graphwright_rewriters.graph.calls import callees_first, calls_of, is_call
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.marks import is_compiled, is_guard, seeded_nodes
from graphwright_rewriters.graph.tensors import Shape, merge_shapes
from graphwright_rewriters.graph.traits import (
    CALL_OPS,
    IDENTITY_OPS,
    REDUCTION_OPS,
    SCALE_OPS,
    Effect,
    effect_of,
)
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting import Facts, GraphView
from graphwright_rewriters.rewriting.facts import SMALL_ELEMENTS

_ENTERING = ("Switch", "Enter")
_IDLE_AT_EQUAL_SHAPES = REDUCTION_OPS | {
    *("Reshape", "Squeeze", "BroadcastTo", "Slice", "StridedSlice", "Transpose", "ReverseV2")
}
# Every walk stops after this many steps, which keeps the pass linear.
_MAX_WALK = 16


class LoadedGraph(GraphView):
    """Answers hold for the graph as it stands. It must not be edited between questions."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(Facts(graph), lambda node, _: node.is_well_formed)
        self._graph = graph
        self._handing_on = {*IDENTITY_OPS, *CALL_OPS, *graph.functions, "Enter", "_Arg"}

    def source(self, tensor: Tensor) -> Tensor:
        """The tensor that is read instead, once identities and calls are gone."""
        for _ in range(_MAX_WALK if tensor.node.op in self._handing_on else 0):
            earlier = self._handed_on(tensor)
            if earlier is None:
                break
            tensor = earlier
        return tensor

    def unreshaped(self, tensor: Tensor) -> Tensor:
        """The same, once ops are gone too that the loader may find idle from their shapes.

        It knows some shapes that we do not, such as those in loops.
        """
        tensor = self.source(tensor)
        for _ in range(_MAX_WALK):
            node = tensor.node
            if node.op not in _IDLE_AT_EQUAL_SHAPES or not node.inputs:
                break
            data, shape = self.source(node.inputs[0]), self.shape(tensor)
            if shape is not None and merge_shapes(self.shape(data), shape) is None:
                break
            tensor = data
        return tensor

    def is_first_output(self, tensor: Tensor) -> bool:
        """Whether its node's name alone stands for it. An argument may be any port."""
        node, port = self.source(tensor)
        return port == 0 and node.op != "_Arg"

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether folding may make it a `Const`, for at least one caller of its function."""
        node = self.source(tensor).node
        return node.op == "Const" or node in self._foldable

    def varies(self, use: Use) -> bool:
        """Whether another call passes another tensor for the same argument."""
        return use in self._varying

    def draws_from_seed(self, node: Node) -> bool:
        return node in self._seeded

    def value(self, tensor: Tensor) -> Array | None:
        return values.constant(self.source(tensor), SMALL_ELEMENTS)

    def shape(self, tensor: Tensor) -> Shape | None:
        return self._shapes[self.source(tensor)]

    def constant_slot(self, node: Node) -> int | None:
        """Which input of a binary op is constant, if just one is."""
        if len(node.inputs) != 2:
            return None
        first, second = map(self.is_constant, node.inputs)
        return None if first == second else int(second)

    def unscaled(self, tensor: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What constants multiply or divide to make the tensor, and those constants."""
        tensor, factors = self.source(tensor), list[Tensor]()
        while tensor.node.op in SCALE_OPS and len(factors) < _MAX_WALK:
            node, slot = tensor.node, self.constant_slot(tensor.node)
            if slot is None or (slot == 0 and node.op == "RealDiv"):
                break
            factors.append(node.inputs[slot])
            tensor = self.source(node.inputs[1 - slot])
        return tensor, factors

    def readers(self, node: Node, ops: Collection[str]) -> Iterator[Use]:
        """The binary ops of these kinds after a node, while each is the only reader of the last."""
        for _ in range(_MAX_WALK):
            if len(node.uses) != 1:
                return
            [use] = node.uses
            node = use.node
            if node.op in ops and len(node.inputs) == 2:
                yield use
            elif not _is_removed(node):
                return

    def admits(self, node: Node) -> bool:
        return True

    def _handed_on(self, tensor: Tensor) -> Tensor | None:
        node, port = tensor
        if _is_removed(node) or (node.op == "Enter" and node.attr("is_constant")):
            given = node.inputs
        elif node.op == "_Arg":
            return self._sole_arguments.get(node)
        elif self._is_inlined(node) and (call := calls_of(node)):
            given = call.functions[0].results.inputs
        else:
            return None
        return given[port] if 0 <= port < len(given) else None

    def _is_inlined(self, node: Node) -> bool:
        return is_call(node) and not is_compiled(node.proto)

    @cached_property
    def _passed(self) -> dict[Node, list[Use]]:
        """For each argument of a function, the inputs of calls and branches that become it."""
        passed: dict[Node, list[Use]] = {}
        for function, sites in call_sites(self._graph).items():
            assert isinstance(function, Function)
            for site, call in sites:
                if not call.is_loop:
                    slots = range(len(site.inputs) - len(call.arguments), len(site.inputs))
                    for argument, slot in zip(function.arguments, slots, strict=False):
                        passed.setdefault(argument, []).append(Use(site, slot))
        return passed

    @cached_property
    def _sole_arguments(self) -> dict[Node, Tensor]:
        return {
            argument: uses[0].tensor
            for argument, uses in self._passed.items()
            if all(self._is_inlined(use.node) and use.tensor == uses[0].tensor for use in uses)
        }

    @cached_property
    def _varying(self) -> set[Use]:
        mixed = (uses for uses in self._passed.values() if len({use.tensor for use in uses}) > 1)
        return {use for uses in mixed for use in uses}

    @cached_property
    def _seeded(self) -> Collection[Node]:
        return seeded_nodes(self._graph, self._graph.functions.values())

    @cached_property
    def _foldable(self) -> set[Node]:
        """Those of other ops than `Const`."""
        graph, found = self._graph, set[Node]()
        constant_inputs: Counter[Node] = Counter()
        for scope in (graph.main, *reversed(callees_first(graph))):
            pure = {op for op in scope.ops() if effect_of(op) == Effect.PURE}
            pending = [
                argument
                for argument in scope.with_op("_Arg")
                for sources in [(use.tensor.node for use in self._passed.get(argument, ()))]
                if any(source.op == "Const" or source in found for source in sources)
            ]
            found.update(pending)
            pending += scope.with_op("Const")
            for source in pending:
                for node, slot in source.uses:
                    constant_inputs[node] += 1
                    is_constant = node.op in pure and constant_inputs[node] == len(node.inputs)
                    if (is_constant or (node.op in _ENTERING and not slot)) and not is_guard(node):
                        found.add(node)
                        pending.append(node)
        return found

    @cached_property
    def _shapes(self) -> Shapes:
        return Shapes.of(self._graph)


def _is_removed(node: Node) -> bool:
    return node.op in IDENTITY_OPS and not is_guard(node)
