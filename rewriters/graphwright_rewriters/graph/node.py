"""A node, and the two ends of a data edge. Edges are read here and edited through a `Scope`."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphwright_rewriters.graph import attrs

if TYPE_CHECKING:
    from graphwright_rewriters.graph.scope import Scope


class Tensor(NamedTuple):
    """One output of a node."""

    node: Node
    port: int = 0

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.port}" if self.port else self.node.name

    @property
    def uses(self) -> list[Use]:
        return [use for use in self.node.uses if use.tensor == self]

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
        return self.node.inputs[self.slot]


class Node:
    """A `NodeDef` and its edges."""

    __slots__ = (
        "_controls",
        "_inputs",
        "_uses",
        "_waiters",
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
        self.rank: float | None = None
        """The node's place in a topological order, as of the last structural check."""
        self._inputs: list[Tensor] = []
        # Dicts serve as sets that keep their order, so that results are reproducible.
        self._uses: dict[Use, None] = {}
        self._controls: dict[Node, None] = {}
        self._waiters: dict[Node, None] = {}

    def __repr__(self) -> str:
        return f"<{self.op} {self.label}>"

    @property
    def label(self) -> str:
        """The name to show a user, which says what function the node is in."""
        return f"{self.name}@{self.scope.name}" if self.scope.name else self.name

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self._inputs

    @property
    def uses(self) -> Collection[Use]:
        """The data edges out of this node, from any port."""
        return self._uses.keys()

    @property
    def controls(self) -> Collection[Node]:
        """The nodes that this one waits for by control edge."""
        return self._controls.keys()

    @property
    def waiters(self) -> Collection[Node]:
        """The nodes that wait for this one by control edge."""
        return self._waiters.keys()

    def predecessors(self) -> list[Node]:
        """The source of each edge into this node, data edges first."""
        sources = [tensor.node for tensor in self._inputs]
        sources += self._controls
        return sources

    def successors(self) -> list[Node]:
        """The target of each edge out of this node, data edges first."""
        return [*(use.node for use in self._uses), *self._waiters]

    @property
    def device(self) -> str:
        device: str = self.proto.device
        return device

    @property
    def op_def(self) -> Any:
        """The op's `OpDef` or the called function's signature. None for an unknown op."""
        return self.scope.graph.op_def(self.op)

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value, or the op's own default for it.

        Gives `default` if there is neither, or if the value is not of the kind that the op takes.
        """
        op_def = self.op_def
        value = attrs.lookup(self.proto, op_def, name)
        return attrs.unwrap(value) if value and attrs.fits(value, op_def, name) else default

    @property
    def output_dtypes(self) -> list[int] | None:
        """The `DataType` of each output, or None if the op or its attributes do not tell."""
        op_def = self.op_def
        return op_def and attrs.dtypes_of(op_def.output_arg, self.proto, op_def)

    @property
    def input_dtypes(self) -> list[int] | None:
        """The `DataType` that each input must have, or None if that is not known."""
        op_def = self.op_def
        return op_def and attrs.dtypes_of(op_def.input_arg, self.proto, op_def)

    def called_functions(self) -> list[str]:
        """The library functions that this node calls, or hands to its kernel."""
        functions = self.scope.graph.functions
        if not functions:
            return []
        return [name for name in (self.op, *attrs.function_names(self.proto)) if name in functions]
