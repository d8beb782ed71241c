"""Escape analysis of tensor lists: where each goes, and what is done with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorflow.core.framework.types_pb2 import DT_VARIANT

from graphwright_rewriters.graph import Function, Graph, Node, Tensor, Use
from graphwright_rewriters.graph.calls import externally_called
from graphwright_rewriters.graph.handles import call_sites, handed_on
from graphwright_rewriters.graph.interface import fed_nodes

MAKING_OPS = ("TensorListReserve", "TensorListFromTensor")
WRITING_OP = "TensorListSetItem"
"""Its result is the list after the write."""


@dataclass(eq=False)
class TensorList:
    """The lists that meet in a loop, a branch or a function, and so must be of one type."""

    tensors: list[Tensor] = field(default_factory=list)
    """Those that carry it, in any scope."""
    makers: list[Node] = field(default_factory=list)
    users: list[Node] = field(default_factory=list)
    """The nodes that do more with it than hand it on."""
    escapes: bool = False
    """Whether it also comes from, or goes to, some place that cannot be seen or changed."""


def find_lists(graph: Graph) -> list[TensorList]:
    finder, seen, found = _Finder(graph), set[Tensor](), []
    for maker in graph.with_op(*MAKING_OPS):
        if maker.is_well_formed and Tensor(maker) not in seen:
            found.append(finder.list_of(Tensor(maker)))
            seen.update(found[-1].tensors)
    return found


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._sites, self._fed = graph, call_sites(graph), fed_nodes(graph)
        self._closed = externally_called(graph)
        self._sources: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        for node in graph.nodes():
            for slot, source in enumerate(node.inputs):
                for onward in self._onward(Use(node, slot)) or ():
                    self._sources[onward].append(source)

    def list_of(self, first: Tensor) -> TensorList:
        found, seen = TensorList([first]), {first}
        for tensor in found.tensors:
            found.escapes |= self._escapes(tensor)
            if tensor.node.op in MAKING_OPS:
                found.makers.append(tensor.node)
            for other in self._neighbours(tensor, found.users):
                if other not in seen:
                    seen.add(other)
                    found.tensors.append(other)
        return found

    def _neighbours(self, tensor: Tensor, users: list[Node]) -> Iterator[Tensor]:
        yield from self._sources[tensor]
        for use in tensor.uses:
            onward = self._onward(use)
            yield from onward or ()
            if onward is None or use.node.op == WRITING_OP:
                users.append(use.node)

    def _onward(self, use: Use) -> list[Tensor] | None:
        if use.node.op == WRITING_OP and not use.slot:
            return [Tensor(use.node)]
        return handed_on(use, self._sites) if use.tensor.dtype == DT_VARIANT else None

    def _escapes(self, tensor: Tensor) -> bool:
        node, scope = tensor.node, tensor.node.scope
        is_closed = scope.name in self._closed or (
            isinstance(scope, Function) and scope.is_template
        )
        is_made = node.op in MAKING_OPS and node.is_well_formed
        is_named = node in self._fed or tensor in self._graph.outputs
        return is_closed or is_named or not (is_made or self._sources[tensor])
