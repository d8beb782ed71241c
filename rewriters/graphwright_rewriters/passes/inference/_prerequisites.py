"""What waiting for a node amounts to: the effects that come first, and the branch or loop."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property

from graphwright_rewriters.analysis.derived import Derived
from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.calls import awaited_inputs, runs_in_parts
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import FLOW_OPS, JOINING_OPS, SWITCH_OPS, Effect, effect_of

_BOUNDARY_OPS = (FLOW_OPS | JOINING_OPS) - SWITCH_OPS


class Prerequisites(Derived[int]):
    """For each node, the effects and the turns of control flow that it is sure to come after.

    Each of those is a bit of an integer, so that a control edge is needless just when its
    source has no bit that its target lacks.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._fed = fed_nodes(graph)
        self._places: dict[Hashable, int] = {}
        self._flow_bits = 0

    def of_node(self, node: Node) -> int:
        return self.at(node) if self._has_any else 0

    def of_tensors(self, tensors: Iterable[Tensor]) -> int:
        bits = 0
        for tensor in tensors if self._has_any else ():
            node = tensor.node
            found = self.at(node)
            if node.op in SWITCH_OPS:
                found |= self._bit(tensor, is_flow=True)
            elif found and runs_in_parts(node) and found & (own := self._bit(node, is_flow=False)):
                found = found & ~own | self._bit(tensor, is_flow=bool(own & self._flow_bits))
            bits |= found
        return bits

    def differs_from_node(self, tensor: Tensor) -> bool:
        """Whether a control edge from its node would wait for something else."""
        return self.of_tensors([tensor]) != self.of_node(tensor.node)

    def follows_control_flow(self, node: Node) -> bool:
        return bool(self.of_node(node) & self._flow_bits)

    def _sources(self, node: Node) -> Iterable[Node]:
        return () if node.op in _BOUNDARY_OPS else node.predecessors()

    def _derive(self, node: Node) -> int:
        if node.op in _BOUNDARY_OPS:
            return self._bit(node, is_flow=True)
        bits = self.of_tensors(awaited_inputs(node))
        for source in node.controls:
            bits |= self._known[source]
        # Its own bit, or an output's, stands for what only some of its parts wait for.
        partly = self.of_tensors(node.inputs) & ~bits if runs_in_parts(node) else 0
        if partly or self._is_worth_waiting_for(node):
            bits |= self._bit(node, is_flow=bool(partly & self._flow_bits))
        # What is behind a fed node runs only when it is not fed.
        return self._bit((node, "fed"), is_flow=True) if bits and node in self._fed else bits

    def _is_worth_waiting_for(self, node: Node) -> bool:
        """Whether a node does more than compute values that a control user does not read."""
        effect = effect_of(node.op)
        if effect is None and not node.called_functions():
            return True
        if node.op == "EnsureShape" or is_compiled(node.proto):
            return True
        found = self._effects.of(node)
        return bool(found.reads if effect == Effect.RANDOM else found)

    @cached_property
    def _has_any(self) -> bool:
        """False for a graph of pure ops alone, as most frozen ones are."""
        graph = self._graph
        if any(
            op == "EnsureShape" or not (found := graph.op(op)) or not found.is_pure
            for op in graph.ops()
        ):
            return True
        return any(
            is_compiled(node.proto) for scope in graph.all_scopes() for node in scope.nodes()
        )

    @cached_property
    def _effects(self) -> EffectAnalysis:
        return EffectAnalysis(self._graph)

    def _bit(self, owner: Hashable, *, is_flow: bool) -> int:
        bit = 1 << self._places.setdefault(owner, len(self._places))
        if is_flow:
            self._flow_bits |= bit
        return bit
