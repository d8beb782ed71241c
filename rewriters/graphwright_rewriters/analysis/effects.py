"""Alias and side-effect analysis: what each handle may refer to, and what each node does to it.

Handles and references are followed through identities, branches, loops and calls, and so are the
tensors that share a reference variable's buffer. A function's separate arguments are taken to be
separate resources, as TensorFlow itself takes them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from graphwright_rewriters.analysis.views import Views
from graphwright_rewriters.graph import Function, Graph, Node, Scope, Tensor, traits, walk
from graphwright_rewriters.graph.attrs import is_handle
from graphwright_rewriters.graph.calls import Call, callees_first, calls_of
from graphwright_rewriters.graph.traits import Effect, effect_of

Resource = Hashable
"""A `(container, shared name)` pair, or else the node that makes or receives the resource."""

Resources = frozenset[Resource]

ANY: Resource = "any resource"
"""Stands for a handle whose origin cannot be told."""

_OUTPUT_STREAM: Resource = "the output stream"
_NONE: Resources = frozenset()
ANONYMOUS_NAME = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The shared name with which TensorFlow asks for a resource that nothing else shares."""
SCRATCH_ATTR = "_scratch_variable"
"""Marks an anonymous variable that lasts for one run, and is no part of the model's state."""

_FORWARDING_OPS = traits.HANDLE_CARRYING_OPS | {"Snapshot", "PlaceholderWithDefault"}
_WITHOUT_RESOURCES = (Effect.PURE, Effect.CONTROL_FLOW, Effect.RANDOM, Effect.CHECK)


@dataclass(frozen=True)
class Effects:
    """The resources that a node may read and write."""

    reads: Resources = _NONE
    writes: Resources = _NONE
    """A random op writes its own state and a check its own outcome, so neither is ever empty."""
    unknown: bool = False
    """Whether the node may do anything at all."""

    def __bool__(self) -> bool:
        return bool(self.reads or self.writes or self.unknown)

    def __or__(self, other: Effects) -> Effects:
        unknown = self.unknown or other.unknown
        return Effects(self.reads | other.reads, self.writes | other.writes, unknown)


_PURE = Effects()
_UNKNOWN = Effects(unknown=True)


class EffectAnalysis:
    """The effects of a graph as it stands now. It does not follow later edits."""

    def __init__(self, graph: Graph) -> None:
        self.views = Views(graph)
        self._aliases: dict[Tensor, Resources] = {}
        self._effects: dict[Node, Effects] = {}
        self._summaries: dict[Function, Effects] = {}
        ops = graph.ops() - graph.functions.keys()
        self._has_resources = any(effect_of(op) not in _WITHOUT_RESOURCES for op in ops)
        for function in callees_first(graph):
            self._analyse(function)
            self._summaries[function] = _summarize(function, map(self.of, function))
        self._analyse(graph.main)

    def of(self, node: Node) -> Effects:
        return self._effects.get(node, _PURE)

    def resources(self, tensor: Tensor) -> Resources:
        """What a handle or a reference may refer to. Empty for any other tensor."""
        return self._aliases.get(tensor, _NONE)

    def _analyse(self, scope: Scope) -> None:
        # With no handle in or out, these have no effect. Most nodes are of this kind.
        idle = set(filter(_is_pure, scope.ops())) - scope.graph.functions.keys()
        if not self._has_resources:
            for node in scope.with_op(*set(scope.ops()) - idle - traits.FLOW_OPS):
                self._visit(node)
            return
        order = walk.topological_order(scope)
        is_unaliased = self._aliases.keys().isdisjoint
        for node in order:
            has_handles = node.types.gives_handle or not is_unaliased(node.inputs)
            if node.op not in idle or has_handles or (self.views and self.views.read_by(node)):
                self._visit(node)
        # A handle that changes as a loop goes round is not known on the first walk.
        changed = [
            node
            for node in scope.with_op(*traits.MERGE_OPS)
            if self._handles(node.inputs) != self.resources(Tensor(node))
        ]
        if changed:
            self._aliases.update((Tensor(node), frozenset([ANY])) for node in changed)
            for node in order:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        call = calls_of(node)
        effects = self._call_effects(node, call) if call else self._own_effects(node)
        if effects:
            self._effects[node] = effects
        for port, dtype in enumerate(node.output_dtypes or ()):
            if is_handle(dtype):
                tensor = Tensor(node, port)
                found = self._call_result(tensor, call) if call else self._origin(tensor)
                self._aliases[tensor] = self.resources(tensor) | (found or frozenset([ANY]))

    def _handles(self, tensors: Iterable[Tensor]) -> Resources:
        return _NONE.union(*(self._resources_of_input(tensor) for tensor in tensors))

    def _resources_of_input(self, tensor: Tensor) -> Resources:
        if tensor.node.op_def is None and tensor.dtype == DT_RESOURCE:
            return frozenset([ANY])
        return self.resources(tensor)

    def _origin(self, tensor: Tensor) -> Resources:
        node = tensor.node
        if effect_of(node.op) == Effect.MAKER or node.op in ("_Arg", "Placeholder"):
            return frozenset([resource_made_by(node)])
        if node.op == "IdentityN":
            return self._handles(node.inputs[tensor.port : tensor.port + 1])
        if node.op in traits.MERGE_OPS or node.op == "TPUReplicatedInput":
            return self._handles(node.inputs)
        if node.op in _FORWARDING_OPS or effect_of(node.op) == Effect.WRITER:
            return self._handles(node.inputs[:1])
        return _NONE

    def _own_effects(self, node: Node) -> Effects:
        kind = effect_of(node.op)
        if node.op in ("Print", "PrintV2"):
            return Effects(self._dereferenced(node), frozenset([_OUTPUT_STREAM]))
        if node.op in traits.REPLICATION_OPS:
            return _PURE
        if kind is None or node.called_functions():
            return _UNKNOWN
        if kind in (Effect.RANDOM, Effect.CHECK) or node.op in traits.IN_PLACE_OPS:
            return Effects(self._dereferenced(node), frozenset([node]))
        if kind == Effect.WRITER:
            wanted = zip(node.inputs, node.input_dtypes or (), strict=False)
            written = [t for t, dtype in wanted if is_handle(dtype)]
            reads = self._handles(node.inputs) | self._dereferenced(node)
            return Effects(reads, self._handles(written) or frozenset([ANY]))
        if kind == Effect.READER:
            return Effects(self._handles(node.inputs) | self._dereferenced(node))
        if kind == Effect.MAKER and node.op.startswith(("TensorArray", "Stack", "Temporary")):
            return Effects(writes=frozenset([node]))
        reads = self._dereferenced(node)
        return Effects(reads) if reads else _PURE

    def _dereferenced(self, node: Node) -> Resources:
        """An op that takes a plain tensor reads any reference variable or view that it gets."""
        if node.op.startswith("Ref"):
            return _NONE
        aliased = (tensor for tensor in node.inputs if tensor in self._aliases)
        direct = self._handles(tensor for tensor in aliased if tensor.dtype != DT_RESOURCE)
        return (
            direct.union(map(resource_made_by, self.views.read_by(node))) if self.views else direct
        )

    def _call_effects(self, node: Node, call: Call) -> Effects:
        effects = Effects(self._dereferenced(node))
        for function in call.functions:
            summary = self._summaries.get(function, _UNKNOWN)
            reads, writes = (
                self._at_call_site(found, function, call, node)
                for found in (summary.reads, summary.writes)
            )
            effects |= Effects(reads, writes, summary.unknown)
        return effects

    def _call_result(self, tensor: Tensor, call: Call) -> Resources:
        found = _NONE
        for function in call.returning:
            results = function.results.inputs[tensor.port : tensor.port + 1]
            if function not in self._summaries:
                return _NONE
            found |= self._at_call_site(self._handles(results), function, call, tensor.node)
        return found | self._handles(call.arguments[tensor.port :][:1]) if call.is_loop else found

    def _at_call_site(
        self, resources: Resources, function: Function, call: Call, node: Node
    ) -> Resources:
        """What a function's resources are to its caller."""
        passed = dict(zip(function.arguments, call.arguments, strict=False))
        shifting = self._shifting_arguments(call) if call.is_loop else ()
        found: set[Resource] = set()
        for resource in resources:
            if not isinstance(resource, Node):
                found.add(resource)
            elif resource in passed and passed[resource] not in shifting:
                found |= self._resources_of_input(passed[resource])
            else:
                found.add(ANY if resource.op == "_Arg" else node)
        return frozenset(found)

    def _shifting_arguments(self, loop: Call) -> Sequence[Tensor]:
        """The handles that a loop's body replaces with others for the next iteration."""
        [body] = loop.returning
        return [
            passed
            for passed, argument, result in zip(
                loop.arguments, body.arguments, body.results.inputs, strict=False
            )
            if self.resources(result) - {argument}
        ]


def _is_pure(op: str) -> bool:
    """Whether an op has no effect of its own. None of these takes a function."""
    return effect_of(op) == Effect.PURE and op not in traits.IN_PLACE_OPS


def resource_made_by(node: Node) -> Resource:
    """The resource that a variable, a table or an argument stands for."""
    shared_name = node.attr("shared_name")
    if not shared_name and node.attr("use_node_name_sharing"):
        shared_name = node.name.encode()
    if not isinstance(shared_name, bytes) or shared_name in (b"", ANONYMOUS_NAME):
        return node
    return (bytes(node.attr("container") or b"localhost"), shared_name)


def _summarize(function: Function, effects: Iterable[Effects]) -> Effects:
    reads: set[Resource] = set()
    writes: set[Resource] = set()
    unknown = function.is_template
    for effect in effects:
        reads |= effect.reads
        writes |= effect.writes
        unknown |= effect.unknown
    return Effects(frozenset(reads), frozenset(writes), unknown)
