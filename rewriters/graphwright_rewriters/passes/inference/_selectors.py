"""Constant propagation for predicates and branch indices, across calls, branches and loops."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from graphwright_rewriters.graph import Function, Graph, Node, Tensor
from graphwright_rewriters.graph.calls import calls_of
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.traits import IDENTITY_OPS
from graphwright_rewriters.graph.values import Array, constant

# Each hands a scalar on as it is. `tf.cond` squeezes a predicate whose rank is not known.
_FORWARDING_OPS = IDENTITY_OPS | {"Snapshot", "Squeeze", "Switch", "Enter"}
_LOGIC: dict[str, Callable[..., Array]] = {
    "LogicalNot": np.logical_not,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
}


class ConditionValues:
    """Follows scalars from constants through identities, branches, loops and calls."""

    def __init__(self, graph: Graph) -> None:
        self._fed = fed_nodes(graph)
        self._origins: dict[Tensor, Tensor] = {}
        self._known: dict[Tensor, Array] = {}
        self._callers: defaultdict[str, list[Node]] = defaultdict(list)
        library = graph.proto.library
        # Saved objects and differentiation call these, with arguments that the graph does not show.
        called_from_outside = [
            *graph.pinned_functions,
            *(entry.gradient_func for entry in (*library.gradient, *library.registered_gradients)),
        ]
        functions = graph.reachable_functions(graph.main, called_from_outside)
        for node in graph.callers(itertools.chain(graph.main, *functions.values())):
            for name in node.called_functions():
                self._callers[name].append(node)
        for name in called_from_outside:
            self._callers.pop(name, None)

    def value(self, tensor: Tensor) -> Array | None:
        """The scalar that a tensor holds whenever it is computed, if that is known."""
        origin = self._origin(tensor)
        if origin.node in self._fed:
            return None
        value = self._known.get(origin, constant(origin, max_elements=1))
        return (
            value if value is not None and not value.ndim and value.dtype.kind in "biuf" else None
        )

    def enter(self, function: Function) -> None:
        """Learn which arguments are the same constant in every call. Enter callers first."""
        calls = [
            self._passed(node, function)
            for node in self._callers[function.name]
            if node.is_live and function.name in node.called_functions()
        ]
        for argument, values in zip(function.arguments, zip(*calls, strict=True), strict=False):
            if _all_same(values):
                self._known[Tensor(argument)] = values[0]

    def evaluate(self, node: Node) -> None:
        """Learn the value of a logical op, if its operands are known."""
        if node.op in _LOGIC and node.is_well_formed:
            operands = [value for value in map(self.value, node.inputs) if value is not None]
            if len(operands) == len(node.inputs):
                self._known[Tensor(node)] = np.asarray(_LOGIC[node.op](*operands))

    def forward(self, merge: Node, live: Tensor) -> None:
        """Learn that a `Merge` only ever hands on this input."""
        if merge not in self._fed:
            self._origins[Tensor(merge)] = self._origin(live)

    def _passed(self, node: Node, function: Function) -> list[Array | None]:
        call, count = calls_of(node), len(function.arguments)
        if call is None or function not in call.functions or len(call.arguments) != count:
            return [None] * count
        values = list(map(self.value, call.arguments))
        if not call.is_loop:
            return values
        [body] = call.returning
        if not len(body.arguments) == len(body.results.inputs) == count:
            return [None] * count
        return [
            value if self._origin(result) == Tensor(argument) else None
            for value, argument, result in zip(
                values, body.arguments, body.results.inputs, strict=True
            )
        ]

    def _origin(self, tensor: Tensor) -> Tensor:
        path = []
        while tensor not in self._origins and self._forwards(tensor):
            path.append(tensor)
            tensor = tensor.node.inputs[tensor.port if tensor.node.op == "IdentityN" else 0]
        origin = self._origins.get(tensor, tensor)
        self._origins.update(dict.fromkeys(path, origin))
        return origin

    def _forwards(self, tensor: Tensor) -> bool:
        node = tensor.node
        return (
            node.op in _FORWARDING_OPS
            and tensor.port >= 0
            and node not in self._fed
            and node.is_well_formed
        )


def _all_same(values: Sequence[Array | None]) -> bool:
    bits = {None if value is None else value.tobytes() for value in values}
    return len(bits) == 1 and None not in bits
