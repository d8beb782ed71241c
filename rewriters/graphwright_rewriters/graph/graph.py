"""A whole GraphDef: its top level, its functions, and what callers feed and fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import NamedTuple, Self

from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.function import Function
from graphwright_rewriters.graph.node import Node, Tensor
from graphwright_rewriters.graph.ops import Op, definition_of
from graphwright_rewriters.graph.scope import Scope
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.weights import Weights

# Optimizers swap these functions for one another, and find them by name alone.
_SIBLING_ATTRS = ("backward_function_name", "forward_function_name")


class Entrance(NamedTuple):
    """The tensors of one signature."""

    key: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class Graph:
    """An index over a `GraphDef`, which it edits in place. `store` brings the message up to date.

    Used as a context manager, it frees the index on exit without waiting for the collector.
    """

    def __init__(self, proto: GraphDef, weights: Weights | None = None) -> None:
        self.proto = proto
        self.weights = Weights() if weights is None else weights
        """What the handles in large constants stand for."""
        self.holds_weights_apart = weights is not None
        """False if the message came with no store, and so has to stay whole."""
        self.main = Scope(self, proto.node)
        self.functions: dict[str, Function] = {}
        self.inputs: list[Tensor] = []
        """What callers feed: the tensors that were named, and the placeholders in use."""
        self.named_inputs: list[Tensor] = []
        """The inputs that the request or the model named, which may be any tensor."""
        self.outputs: list[Tensor] = []
        """What callers fetch. An op that is only run, and has no output, is given as port 0."""
        self.spare_outputs: set[Node] = set()
        """The outputs that nobody named, and that are there only because nothing consumes them."""
        self.entrances: list[Entrance] = []
        """The signatures that are to be served, each of which callers run by itself."""
        self.fed_by_loader: list[Tensor] = []
        """What a model's loader feeds, such as the paths of its checkpoint and its assets."""
        self.pinned_functions: list[str] = []
        """Functions that something outside the graph calls."""
        self.variables: dict[str, Array] = {}
        """The values that a checkpoint gives, by the variable's node."""
        self.added_bytes: Counter[str] = Counter()
        """What each pass has added so far, so that its limit holds however often it runs."""
        self.max_bytes: int | None = None
        """The size past which no shared weight is copied. It is set when one first would be."""
        self.unchecked_removals: set[str] = set()
        """Functions that were removed since the last structural check."""
        self._ops: dict[str, Op | None] = {}
        for function_proto in proto.library.function:
            function = Function(self, function_proto)
            known = self.functions.setdefault(function.name, function)
            # TensorFlow accepts a function that is listed twice, if both copies agree.
            if known.proto != function_proto:
                raise InvalidInputError(
                    ErrorReason.DUPLICATE_NAME,
                    f"Two different functions are named {function.name!r}. Rename one of them.",
                )
        for scope in self.all_scopes():
            scope.load()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for scope in self.all_scopes():
            scope.release()
        vars(self).clear()

    def all_scopes(self) -> list[Scope]:
        return [self.main, *self.functions.values()]

    def scopes(self) -> list[Scope]:
        """The scopes that a pass may edit."""
        return [self.main, *(body for body in self.functions.values() if not body.is_template)]

    def with_op(self, *ops: str) -> Iterator[Node]:
        """The nodes that have one of these ops, in any scope."""
        wanted = set(ops)
        for scope in self.all_scopes():
            yield from scope.with_op(*wanted.intersection(scope.possible_ops()))

    @property
    def node_count(self) -> int:
        return sum(map(len, self.all_scopes()))

    def op(self, name: str) -> Op | None:
        """The function or the registered op that has this name."""
        if name not in self._ops:
            function = self.functions.get(name)
            definition = function.proto.signature if function else definition_of(name)
            self._ops[name] = definition and Op(definition)
        return self._ops[name]

    def reachable_functions(
        self, nodes: Iterable[Node], named: Iterable[str] = ()
    ) -> dict[str, Function]:
        """The functions that running or differentiating these nodes can call, at any depth."""
        if not self.functions:
            return {}
        gradients = {g.function_name: g.gradient_func for g in self.proto.library.gradient}
        reached: dict[str, Function] = {}
        pending = [*named, *(name for node in nodes for name in node.called_functions())]
        while pending:
            function = self.functions.get(pending.pop())
            if function is None or function.name in reached:
                continue
            reached[function.name] = function
            pending += [name for node in function for name in node.called_functions()]
            pending += attrs.function_names(function.proto)
            pending.append(gradients.get(function.name, ""))
            for key in _SIBLING_ATTRS:
                if sibling := function.proto.attr.get(key):
                    pending.append(sibling.s.decode(errors="replace"))
        return reached

    def remove_functions(self, names: Iterable[str]) -> None:
        """Remove functions that nothing calls, with their entries in the gradient tables."""
        gone = set(names)
        self.unchecked_removals |= gone
        library = self.proto.library
        for name in gone:
            self.functions.pop(name).release()
            self._ops.pop(name, None)
        for entries, is_gone in (
            (library.function, lambda function: function.signature.name in gone),
            (library.gradient, lambda g: g.function_name in gone or g.gradient_func in gone),
            (library.registered_gradients, lambda gradient: gradient.gradient_func in gone),
        ):
            if count := sum(map(is_gone, entries)):
                entries.sort(key=is_gone)
                del entries[-count:]

    def store(self) -> GraphDef:
        """Bring the message up to date, and return it."""
        for scope in self.all_scopes():
            scope.store()
        if len(self.proto.library.function) > len(self.functions):
            for copy in self.proto.library.function:
                if copy is not (current := self.functions[copy.signature.name].proto):
                    copy.CopyFrom(current)
        return self.proto
