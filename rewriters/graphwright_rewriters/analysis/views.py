"""The tensors that may share the buffer of a reference variable, and so change when it is written.

`w/read` is an `Identity` of the variable. It copies nothing, so its users do the reading.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.graph import Function, Graph, Node, Scope, Tensor, Use, walk
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.calls import Call, callees_first, calls_of

REFERENCE_VARIABLE_OPS = ("Variable", "VariableV2", "TemporaryVariable")

_ALWAYS_SHARING = frozenset(
    {"Identity", "IdentityN", "StopGradient", "PreventGradient", "DebugGradientIdentity"}
    | {"PlaceholderWithDefault", "GuaranteeConst", "EnsureShape", "Bitcast"}
    | {"Reshape", "Squeeze", "ExpandDims", *walk.SWITCH_OPS, *walk.MERGE_OPS}
    | {*walk.ENTER_OPS, *walk.EXIT_OPS, *walk.NEXT_ITERATION_OPS}
)
# The kernels of these hand their data on, or an aligned part of it, where they have nothing to do.
_SOMETIMES_SHARING = frozenset(
    {"Slice", "StridedSlice", "Split", "SplitV", "Unpack", "Transpose", "ConjugateTranspose"}
    | {"Tile", "BroadcastTo", "Pad", "PadV2", "MirrorPad", "Reverse", "ReverseV2", "Cast"}
    | {"Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "SpaceToBatchND", "BatchToSpaceND"}
    | {"CheckNumerics", "CheckNumericsV2", "Print", "RandomShuffle"}
)
_SHARING_A_SOLE_OPERAND = ("Pack", "AddN", "ConcatV2", "Einsum")
_MEASURING = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_NONE: frozenset[Node] = frozenset()


class Views:
    """As the graph stands now. In a function, an argument stands for whatever it is passed."""

    def __init__(self, graph: Graph) -> None:
        self._owners: dict[Tensor, frozenset[Node]] = {}
        self._shared_arguments: set[Node] = set()
        if not any(graph.with_op(*REFERENCE_VARIABLE_OPS)):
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
        owners = self._owners.get(tensor, _NONE)
        return any(owner.op != "_Arg" or owner in self._shared_arguments for owner in owners)

    def read_by(self, node: Node) -> list[Node]:
        """The variables of its own scope whose values the node looks at."""
        owners = (
            owner
            for slot, tensor in enumerate(node.inputs)
            if node.op not in _MEASURING
            and not (node.op in _ALWAYS_SHARING and _is_data(node, slot))
            for owner in self._owners.get(tensor, _NONE)
        )
        return [owner for owner in owners if owner.op != "_Arg"]

    def _spread(self, scope: Scope) -> None:
        arguments = scope.arguments if isinstance(scope, Function) else ()
        pending = [Tensor(node) for node in (*scope.with_op(*REFERENCE_VARIABLE_OPS), *arguments)]
        self._owners.update((tensor, frozenset([tensor.node])) for tensor in pending)
        uses: dict[Tensor, list[Use]] = {}
        for node in scope.nodes():
            for slot, tensor in enumerate(node.inputs):
                uses.setdefault(tensor, []).append(Use(node, slot))
        for tensor in pending:
            owners = self._owners[tensor]
            for view in (view for use in uses.get(tensor, ()) for view in self._made_of(use)):
                if not owners <= (known := self._owners.get(view, _NONE)):
                    self._owners[view] = known | owners if known else owners
                    pending.append(view)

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
            ports = [0] if node.op in walk.MERGE_OPS else list(range(len(dtypes)))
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


def _is_data(node: Node, slot: int) -> bool:
    takes_any = node.op in walk.MERGE_OPS or node.op in ("IdentityN", "RefSelect")
    return takes_any or slot == (node.op == "Split")


def _shares(node: Node) -> bool:
    if node.op == "Cast":
        return bool(node.attr("SrcT") == node.attr("DstT"))
    if node.op in _SHARING_A_SOLE_OPERAND:
        return bool(node.attr("N") == 1)
    return node.op in _ALWAYS_SHARING or node.op in _SOMETIMES_SHARING
