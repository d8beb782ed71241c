"""Alias analysis for `freeze`: tensors that carry the same variables, and must change together."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from graphwright_rewriters.analysis.effects import Resource, resource_made_by
from graphwright_rewriters.graph import Function, Graph, Node, Tensor, Use
from graphwright_rewriters.graph.attrs import REF_OFFSET, is_handle
from graphwright_rewriters.graph.calls import calls_of, externally_called
from graphwright_rewriters.graph.handles import call_sites, handed_on
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.traits import HANDLE_CARRYING_OPS, VARIABLE_OPS

_READERS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "DisableCopyOnRead"}
    | {"VarIsInitializedOp", "IsVariableInitialized"}
)


@dataclass
class HandleGroup:
    variables: list[Node] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    refusal: str | None = None


def handle_groups(graph: Graph) -> list[HandleGroup]:
    links = _Links(graph)
    groups, seen = [], set()
    for variable in graph.main.with_op(*VARIABLE_OPS):
        if Tensor(variable) in seen:
            continue
        group = HandleGroup(tensors=[Tensor(variable)])
        seen.add(Tensor(variable))
        for tensor in group.tensors:
            new = [other for other in dict.fromkeys(links.neighbours[tensor]) if other not in seen]
            seen.update(new)
            group.tensors += new
            group.readers += links.readers[tensor]
            group.refusal = group.refusal or links.refusals.get(tensor)
            if tensor.node.op in VARIABLE_OPS:
                group.variables.append(tensor.node)
        if len({node.attr("dtype") for node in group.variables}) > 1:
            group.refusal = "a function takes it and a variable of another dtype"
        groups.append(group)
    return groups


class _Links:
    def __init__(self, graph: Graph) -> None:
        self.neighbours: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        self.readers: defaultdict[Tensor, list[Node]] = defaultdict(list)
        self.refusals: dict[Tensor, str] = {}
        self._sites = call_sites(graph)
        self._fed = fed_nodes(graph)
        self._closed = externally_called(graph)
        aliases: dict[Resource, Tensor] = {}
        for node in graph.nodes():
            if node.op in VARIABLE_OPS:
                self._link(aliases.setdefault(resource_made_by(node), Tensor(node)), Tensor(node))
            for port, dtype in enumerate(node.output_dtypes or ()):
                if is_handle(dtype):
                    self._visit(Tensor(node, port), is_reference=dtype != DT_RESOURCE)

    def _link(self, first: Tensor, second: Tensor) -> None:
        self.neighbours[first].append(second)
        self.neighbours[second].append(first)

    def _visit(self, tensor: Tensor, *, is_reference: bool) -> None:
        node, scope = tensor.node, tensor.node.scope
        if node in self._fed or (not is_reference and tensor in scope.graph.outputs):
            self.refusals[tensor] = "callers feed it, or fetch its handle"
        elif scope.name in self._closed or (isinstance(scope, Function) and scope.is_template):
            self.refusals[tensor] = "a function takes it whose signature cannot change"
        elif not self._has_known_source(node):
            self.refusals[tensor] = "it meets a handle of unknown origin"
        for use in tensor.uses:
            wanted = use.node.input_dtypes or []
            dereferences = use.slot < len(wanted) and wanted[use.slot] < REF_OFFSET
            if not (is_reference and dereferences):
                self._follow(tensor, use)

    def _has_known_source(self, node: Node) -> bool:
        if node.op in VARIABLE_OPS:
            return node.scope is node.scope.graph.main
        is_argument = node.op == "_Arg" and isinstance(node.scope, Function)
        return (
            is_argument
            or node.op in HANDLE_CARRYING_OPS
            or node.op == "IdentityN"
            or bool(calls_of(node))
        )

    def _follow(self, tensor: Tensor, use: Use) -> None:
        node = use.node
        onward = handed_on(use, self._sites)
        if onward is not None:
            for other in onward:
                self._link(tensor, other)
        elif node.op in _READERS and node.is_well_formed:
            self.readers[tensor].append(node)
        else:
            self.refusals[tensor] = "the outputs need an op that may write to it"
