"""Dependence analysis for control edges: the effects, branches and loops that a node follows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from functools import cached_property

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.analysis.incremental import IncrementalAnalysis
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.calls import awaited_inputs, calls_of, runs_in_parts
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import FLOW_OPS, JOINING_OPS, SWITCH_OPS, Effect, effect_of
from graphwright_rewriters.graph.walk import reach

_BOUNDARY_OPS = (FLOW_OPS | JOINING_OPS) - SWITCH_OPS
# A bound keeps the time linear along a chain of calls.
_MAX_STAND_INS = 16


class Prerequisites(IncrementalAnalysis[int]):
    """For each node, the effects and the turns of control flow that it is sure to come after.

    Each of those is a bit of an integer, so that a control edge is needless just when its
    source has no bit that its target lacks.

    A node that runs in parts has a bit for each output too, since it is not known which arguments
    that comes after. If the node has no effect, its bits are stand-ins for some of the arguments'.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._fed = fed_nodes(graph)
        self._places: dict[Hashable, int] = {}
        self._flow_bits = self._stand_ins = 0
        self._at_most: dict[int, int] = {}
        """For each stand-in, all that it may stand for."""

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
                output = self._bit(tensor, is_flow=bool(own & self._flow_bits))
                if own & self._stand_ins:
                    self._stand_in(output, self._at_most[own])
                found = found & ~own | output
            bits |= found
        return bits

    def of_inputs(self, node: Node) -> int:
        """What all of a node's work comes after, whatever its control inputs."""
        inputs = awaited_inputs(node)
        bits = self.of_tensors(inputs)
        for tensor in filter(self._ends_its_call, inputs):
            bits |= self.of_node(tensor.node)
        return bits

    def implies(self, covered: int, bits: int) -> bool:
        """Whether what comes after `covered` comes after `bits` too."""
        missing = bits & ~covered
        for _ in range(_MAX_STAND_INS):
            if not missing or missing & ~self._stand_ins:
                break
            last = 1 << missing.bit_length() - 1
            missing = (missing ^ last | self._at_most[last]) & ~covered
        return not missing

    def has_stand_in(self, bits: int) -> bool:
        return bool(bits & self._stand_ins)

    def differs_from_node(self, tensor: Tensor) -> bool:
        """Whether a control edge from its node would wait for something else."""
        return self.of_tensors([tensor]) != self.of_node(tensor.node)

    def follows_control_flow(self, node: Node) -> bool:
        return bool(self.of_node(node) & self._flow_bits)

    def _ends_its_call(self, tensor: Tensor) -> bool:
        """Whether it comes after all that a control edge from its call or branch waits for."""
        call = calls_of(tensor.node)
        if call is None or call.is_loop or tensor.port < 0:
            return False
        return not any(function.is_template for function in call.functions) and all(
            self.implies(self.of_tensors(function.results.inputs[tensor.port :][:1]), bits)
            for function in call.functions
            for bits in map(self.of_node, function.control_outputs)
        )

    def _sources(self, node: Node) -> Iterable[Node]:
        return () if node.op in _BOUNDARY_OPS else node.predecessors()

    def _derive(self, node: Node) -> int:
        if node.op in _BOUNDARY_OPS:
            return self._bit(node, is_flow=True)
        bits = self.of_tensors(awaited_inputs(node))
        for source in node.controls:
            bits |= self._known[source]
        partly = self.of_tensors(node.inputs) & ~bits if runs_in_parts(node) else 0
        if (has_effect := self._is_worth_waiting_for(node)) or partly:
            own = self._bit(node, is_flow=bool(partly & self._flow_bits))
            if not has_effect:
                self._stand_in(own, partly)
            bits |= own
        # What is behind a fed node runs only when it is not fed.
        return self._bit((node, "fed"), is_flow=True) if bits and node in self._fed else bits

    def _is_worth_waiting_for(self, node: Node) -> bool:
        """Whether a node does more than compute values that a control user does not read."""
        if node.op == "_Arg":
            return node in self._after_effects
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
        return any(is_compiled(node.proto) for node in graph.nodes())

    @cached_property
    def _after_effects(self) -> Collection[Node]:
        """The nodes that may follow an effect, also a caller's or an earlier iteration's."""
        receivers: defaultdict[Node, list[Node]] = defaultdict(list)
        effectful = []
        for node in self._graph.nodes():
            if node.op != "_Arg" and self._effects.of(node):
                effectful.append(node)
            if call := calls_of(node):
                fed_back = call.returning[0].results.inputs if call.is_loop else ()
                for function, given in itertools.product(
                    call.functions, (call.arguments, fed_back)
                ):
                    for tensor, argument in zip(given, function.arguments, strict=False):
                        receivers[tensor.node].append(argument)
        return reach(effectful, lambda node: (*node.successors(), *receivers.get(node, ())))

    @cached_property
    def _effects(self) -> EffectAnalysis:
        return EffectAnalysis(self._graph)

    def _stand_in(self, bit: int, at_most: int) -> None:
        self._stand_ins |= bit
        self._at_most[bit] = at_most

    def _bit(self, owner: Hashable, *, is_flow: bool) -> int:
        bit = 1 << self._places.setdefault(owner, len(self._places))
        if is_flow:
            self._flow_bits |= bit
        return bit
