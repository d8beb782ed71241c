"""Buffer aliasing: the tensors that share a reference variable's buffer, and so change with it.

`w/read` is an `Identity` of the variable. It copies nothing, so its users do the reading.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.graph import Function, Graph, Node, Scope, Tensor, Use, traits
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.calls import Call, callees_first, calls_of
from graphwright_rewriters.graph.traits import ALIASING_OPS, MERGE_OPS, REFERENCE_VARIABLE_OPS
from graphwright_rewriters.graph.walk import data_sources, reach

_MEASURING = traits.MEASURING_OPS | {"ZerosLike", "OnesLike"}
_NONE: frozenset[Node] = frozenset()


class Views:
    """The aliases of reference variables. An argument stands for whatever it is passed.

    It takes in the views that edits add, and goes on counting those that they have removed.
    """

    def __init__(self, graph: Graph) -> None:
        self._owners: dict[Tensor, frozenset[Node]] = {}
        self._shared_arguments: set[Node] = set()
        self._edits, self._edits_seen = graph.edits, len(graph.edits)
        if not graph.has_op(*REFERENCE_VARIABLE_OPS):
            return
        scopes = [*callees_first(graph), graph.main]
        for scope in scopes:
            self._spread(scope)
        for scope in reversed(scopes):
            for call in filter(None, map(calls_of, scope.nodes())):
                for function in call.functions:
                    passed = zip(function.arguments, call.arguments, strict=False)
                    self._shared_arguments.update(a for a, t in passed if self.may_change(t))

    def __bool__(self) -> bool:
        return bool(self._owners)

    def may_change(self, tensor: Tensor) -> bool:
        if not self._owners:
            return False
        self._catch_up()
        owners = self._owners.get(tensor, _NONE)
        return any(owner.op != "_Arg" or owner in self._shared_arguments for owner in owners)

    def read_by(self, node: Node) -> list[Node]:
        """The variables of its own scope whose values the node looks at."""
        if not self._owners:
            return []
        self._catch_up()
        owners = (
            owner
            for slot, tensor in enumerate(node.inputs)
            if node.op not in _MEASURING and not (node.op in ALIASING_OPS and _is_data(node, slot))
            for owner in self._owners.get(tensor, _NONE)
        )
        return [owner for owner in owners if owner.op != "_Arg"]

    def _spread(self, scope: Scope) -> None:
        arguments = scope.arguments if isinstance(scope, Function) else ()
        pending = [Tensor(node) for node in (*scope.with_op(*REFERENCE_VARIABLE_OPS), *arguments)]
        self._owners.update((tensor, frozenset([tensor.node])) for tensor in pending)
        self._follow(pending)

    def _catch_up(self) -> None:
        edited, self._edits_seen = self._edits[self._edits_seen :], len(self._edits)
        uses = (
            Use(node, slot) for node in dict.fromkeys(edited) for slot in range(len(node.inputs))
        )
        self._follow(
            [view for use in uses if use.tensor in self._owners for view in self._take(use)]
        )

    def _follow(self, pending: list[Tensor]) -> None:
        for tensor in pending:
            pending += [view for use in tensor.uses for view in self._take(use)]

    def _take(self, use: Use) -> Iterator[Tensor]:
        """Record what a node makes of a view, and give the outputs of which that is news."""
        owners = self._owners[use.tensor]
        for view in self._made_of(use):
            if not owners <= (known := self._owners.get(view, _NONE)):
                self._owners[view] = known | owners if known else owners
                yield view

    def _made_of(self, use: Use) -> Iterator[Tensor]:
        """The outputs of a node that may share the buffer of this input."""
        node, slot = use
        dtypes = node.output_dtypes or ()
        if call := calls_of(node):
            ports = self._returning(call, slot - len(node.inputs) + len(call.arguments))
        elif node.op == "IdentityN":
            ports = [slot]
        elif not _is_data(node, slot):
            ports = []
        elif _shares(node):
            ports = [0] if node.op in MERGE_OPS else list(range(len(dtypes)))
        else:
            ports = [port for port, dtype in enumerate(dtypes) if dtype > REF_OFFSET]
        return (Tensor(node, port) for port in ports)

    def _returning(self, call: Call, index: int) -> list[int]:
        """The results of a call that may be its argument. A loop may also not run at all."""
        return [index] * call.is_loop + [
            port
            for function in call.returning
            for argument in function.arguments[index : index + 1]
            for port, result in enumerate(function.results.inputs)
            if argument in self._owners.get(result, _NONE)
        ]


def overwritten_nodes(graph: Graph) -> set[Node]:
    """An in-place op writes to its input's buffer, which any node before it may share."""
    targets = (node for op in graph.with_op(*traits.IN_PLACE_OPS) for node in data_sources(op)[:1])
    return set(reach(targets, data_sources))


def _is_data(node: Node, slot: int) -> bool:
    takes_any = node.op in MERGE_OPS or node.op in ("IdentityN", "RefSelect")
    return takes_any or slot == (node.op == "Split")


def _shares(node: Node) -> bool:
    if node.op == "Cast":
        return bool(node.attr("SrcT") == node.attr("DstT"))
    if node.op in traits.SOLE_OPERAND_ALIASING_OPS:
        return bool(node.attr("N") == 1)
    return node.op in ALIASING_OPS or node.op in traits.SOMETIMES_ALIASING_OPS
