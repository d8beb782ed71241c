"""Taking out the ops that are never run, so that what does not need their results still can be.

An output may only wait for such an op, or come from the same call of a function.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.frames import nested_nodes
from graphwright_rewriters.graph import Function, Node, Scope, Tensor, Use, op_groups
from graphwright_rewriters.graph.calls import callees_first, calls_of, with_callers
from graphwright_rewriters.graph.edits import add_control, add_node, redefine, set_input
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.isolation.allowlist import is_allowed
from graphwright_rewriters.verify.interface.pipelines import pipeline_readers
from graphwright_rewriters.verify.state.loaded_graph import LoadedModel

_WRITES = op_groups.pattern_for(op_groups.RESOURCE_WRITERS)


class Trimmer:
    """It edits the model's graph."""

    def __init__(
        self, model: LoadedModel, outputs: Iterable[Tensor], fed: Iterable[Tensor]
    ) -> None:
        graph = model.graph
        self._forbidden = model.forbidden
        self._needed = reach((tensor.node for tensor in outputs), Node.predecessors)
        self._is_fed = {tensor.node for tensor in fed}.union(
            pipeline_readers(graph), graph.main.with_op("PlaceholderWithDefault")
        )
        ops = {op for scope in graph.all_scopes() for op in scope.ops()}
        self._writers = with_callers(graph, graph.with_op(*filter(_WRITES.fullmatch, ops)))
        self._lost_results: dict[Function, set[int]] = {}
        """For each function that can run now, the results that it no longer computes."""
        self._lost_tensors: set[Tensor] = set()
        self._blocked = reach((n for n in self._needed if n in self._forbidden), Node.successors)
        called = graph.reachable_functions(self._needed)
        for function in callees_first(graph):
            if function.name in called and not function.is_template:
                self._trim_function(function)
        self._lost_nodes = self._trim_main(graph.main)
        model.forget_analyses()

    def was_blocked(self, tensor: Tensor) -> bool:
        return tensor.node in self._blocked

    def is_lost(self, tensor: Tensor) -> bool:
        return tensor.node in self._lost_nodes or tensor in self._lost_tensors

    def _trim_function(self, function: Function) -> None:
        lost = self._lost_among(function.nodes(), [function.results])
        if self._delicate(function, lost):
            return
        slots = self._lost_results[function] = set()
        for slot, tensor in enumerate(list(function.results.inputs)):
            if tensor.node in lost or tensor in self._lost_tensors:
                dtype = function.proto.signature.output_arg[slot].type
                _stand_in(Use(function.results, slot), dtype)
                slots.add(slot)
        self._unbundle(function, ())
        _make_no_ops(lost)

    def _trim_main(self, main: Scope) -> set[Node]:
        """Gives the nodes that still have no value."""
        lost = self._lost_among(self._needed, self._is_fed)
        stuck = reach(
            self._delicate(main, lost),
            lambda node: [n for n in node.successors() if n not in self._is_fed],
        )
        self._unbundle(main, stuck)
        kept = reach(
            [*stuck, *self._is_fed], lambda n: [t.node for t in n.inputs if t.node in lost]
        )
        _make_no_ops([node for node in lost if node not in kept])
        return {*lost, *stuck}

    def _lost_among(self, nodes: Iterable[Node], ends: Collection[Node]) -> dict[Node, None]:
        """Those that are never run, and those that need the result of one."""
        seeds = []
        for node in [node for node in nodes if node in self._forbidden and node not in ends]:
            ports = self._lost_ports(node)
            if ports is None:
                seeds.append(node)
            else:
                self._lost_tensors.update(Tensor(node, port) for port in ports)
                seeds += self._readers([use for use in node.uses if use.tensor.port in ports], ends)
        return reach(seeds, lambda node: self._readers(list(node.uses), ends))

    def _readers(self, uses: list[Use], ends: Collection[Node]) -> Iterator[Node]:
        """An `IdentityN`, which an inlined call leaves, loses its ports one by one."""
        for use in uses:
            if use.node in ends:
                continue
            if use.node.op != "IdentityN":
                yield use.node
            elif (port := Tensor(*use)) not in self._lost_tensors:
                self._lost_tensors.add(port)
                uses += port.uses

    def _unbundle(self, scope: Scope, stuck: Collection[Node]) -> None:
        for node in (node for node in scope.with_op("IdentityN") if node not in stuck):
            for slot, dtype in enumerate(node.input_dtypes or ()):
                if Tensor(node, slot) in self._lost_tensors:
                    _stand_in(Use(node, slot), dtype)

    def _lost_ports(self, node: Node) -> set[int] | None:
        """None unless the node only runs functions, which can run now."""
        call = calls_of(node)
        if not call or not is_allowed(node) or not self._lost_results.keys() >= set(call.functions):
            return None
        ports = set[int]().union(*(self._lost_results[function] for function in call.functions))
        return None if ports and call.is_loop else ports

    def _delicate(self, scope: Scope, lost: Collection[Node]) -> list[Node]:
        """Without a write, the state would differ. And a branch's edges say when a node runs."""
        nested = nested_nodes(scope) if lost else set()
        return [node for node in lost if node in self._writers or node in nested]


def _stand_in(use: Use, dtype: int) -> None:
    attrs = {"dtype": AttrValue(type=dtype), "shape": AttrValue(shape={"unknown_rank": True})}
    set_input(use, Tensor(add_node(use.node.scope, "FakeParam", "lost", [], attrs)))


def _make_no_ops(nodes: Collection[Node]) -> None:
    """Each still waits for what it read, so that the order of the others stays."""
    for node in nodes:
        for source in dict.fromkeys(tensor.node for tensor in node.inputs):
            if source.op != "_Arg" and source not in node.controls:
                add_control(node, source)
        redefine(node, "NoOp", [])
