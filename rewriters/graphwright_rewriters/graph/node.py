"""A node, and the two ends of a data edge. Edges are read here and edited through a `Scope`."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.ops import Types, types_of

if TYPE_CHECKING:
    from graphwright_rewriters.graph.scope import Scope
    from graphwright_rewriters.graph.values import Constant

UNRANKED = math.inf
# A node with more has them indexed by port, or asking each port of a wide split is quadratic.
_MAX_SCANNED_USES = 32

NO_NODES: dict[Node, None] = {}
"""Stands for the control edges of each node that never had any, and is never written."""


class Tensor(NamedTuple):
    """One output of a node."""

    node: Node
    port: int = 0

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.port}" if self.port else self.node.name

    @property
    def uses(self) -> list[Use]:
        node = self.node
        if len(node._uses) <= _MAX_SCANNED_USES:
            return [use for use in node._uses if use.node._inputs[use.slot] == self]
        if node._uses_by_port is None:
            node._uses_by_port = defaultdict(dict)
            for use in node._uses:
                node._uses_by_port[use.tensor.port][use] = None
        return list(node._uses_by_port[self.port])

    @property
    def dtype(self) -> int | None:
        """The `DataType`, if the op tells or, for an unknown op, a reader does."""
        dtypes = self.node.output_dtypes
        if dtypes and 0 <= self.port < len(dtypes):
            return dtypes[self.port]
        for user, slot in self.uses:
            wanted = user.input_dtypes or []
            if slot < len(wanted):
                return wanted[slot]
        return None


class Use(NamedTuple):
    """One data input of a node."""

    node: Node
    slot: int

    @property
    def tensor(self) -> Tensor:
        return self.node._inputs[self.slot]


class Node:
    """A `NodeDef` and its edges."""

    __slots__ = (
        "_control_users",
        "_controls",
        "_inputs",
        "_types",
        "_uses",
        "_uses_by_port",
        "constant",
        "name",
        "op",
        "proto",
        "rank",
        "scope",
    )

    def __init__(self, scope: Scope, proto: NodeDef) -> None:
        self.scope = scope
        self.proto = proto
        self.name: str = proto.name
        self.op: str = sys.intern(proto.op)
        self.rank = UNRANKED
        """The node's place in a topological order, as of the last time that one was found."""
        self.constant: Constant | None = None
        self._types: Types | None = None
        self._inputs: list[Tensor] = []
        # Dicts serve as sets that keep their order, so that results are reproducible.
        self._uses: dict[Use, None] = {}
        self._uses_by_port: defaultdict[int, dict[Use, None]] | None = None
        self._controls = self._control_users = NO_NODES

    def __repr__(self) -> str:
        return f"<{self.op} {self.label}>"

    @property
    def label(self) -> str:
        """The name to show a user, which says what function the node is in."""
        return f"{self.name}@{self.scope.name}" if self.scope.name else self.name

    if TYPE_CHECKING:

        @property
        def inputs(self) -> Sequence[Tensor]: ...

        @property
        def uses(self) -> Collection[Use]:
            """The data edges out of this node, from any port."""

        @property
        def controls(self) -> Collection[Node]:
            """The nodes that this one waits for by control edge."""

        @property
        def control_users(self) -> Collection[Node]:
            """The nodes that wait for this one by control edge."""

    def predecessors(self) -> list[Node]:
        """The source of each edge into this node, data edges first."""
        sources = [tensor.node for tensor in self._inputs]
        sources += self._controls
        return sources

    def successors(self) -> list[Node]:
        """The target of each edge out of this node, data edges first."""
        targets = [use.node for use in self._uses]
        targets += self._control_users
        return targets

    @property
    def device(self) -> str:
        device: str = self.proto.device
        return device

    @property
    def op_def(self) -> Any:
        """The op's `OpDef` or the called function's signature. None for an unknown op."""
        op = self.scope.graph.op(self.op)
        return op and op.definition

    @property
    def attr_names(self) -> Collection[str]:
        """The attributes that the op declares."""
        op = self.scope.graph.op(self.op)
        return op.kinds.keys() if op else ()

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value, or the op's own default for it.

        Gives `default` if there is neither, or if the value is not of the kind that the op takes.
        """
        op, stored = self.scope.graph.op(self.op), self.proto.attr
        # Indexing a protobuf map with a missing key would add the key.
        value = stored[name] if name in stored else op and op.defaults.get(name)
        found = None if value is None else attrs.unwrap(value, op.kinds.get(name) if op else None)
        return default if found is None else found

    def edit_attrs(self) -> Any:
        """The attributes, for a change that may alter the node's dtypes or its constant value."""
        self._types = self.constant = None
        return self.proto.attr

    @property
    def types(self) -> Types:
        if self._types is None:
            graph = self.scope.graph
            if function := graph.functions.get(self.op):
                return types_of(self.proto, function.proto.signature)  # Freezing may change it.
            op = graph.op(self.op)
            self._types = op.types_at(self.proto) if op else Types()
        return self._types

    @property
    def output_dtypes(self) -> Sequence[int] | None:
        """The `DataType` of each output, or None if the op or its attributes do not tell."""
        return (self._types or self.types).outputs

    @property
    def input_dtypes(self) -> Sequence[int] | None:
        """The `DataType` that each input must have, or None if that is not known."""
        return (self._types or self.types).inputs

    def called_functions(self) -> list[str]:
        """The library functions that this node calls, or hands to its kernel."""
        functions = self.scope.graph.functions
        if not functions:
            return []
        return [name for name in (self.op, *attrs.function_names(self.proto)) if name in functions]


# To the type checker these are read-only. At run time they are the slots, which cost no call.
for _edges in ("inputs", "uses", "controls", "control_users"):
    setattr(Node, _edges, getattr(Node, f"_{_edges}"))
