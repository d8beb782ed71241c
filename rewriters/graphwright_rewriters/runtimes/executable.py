"""A sanitized slice of a graph as plain data: all that a session in any process needs to run it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_rewriters.graph.tensors import placeholder_shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.weights import MIN_WEIGHT_BYTES, Weight, Weights
from graphwright_rewriters.isolation.sanitize import Place, all_nodes
from graphwright_rewriters.isolation.session import private_copy

_MARK = "\0"


class Assign(NamedTuple):
    """The op that gives a variable its starting value, which is fed at `place`."""

    variable: str
    op: str
    place: Place
    value: Array
    alter: Callable[[Array], None] | None = None
    """Changes each copy of the value in place, before it is assigned."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A value that lies in a file crosses to another process as its place there."""
        value = self.value
        if value.nbytes < MIN_WEIGHT_BYTES or value.dtype.hasobject:
            return Assign, tuple(self)
        return _assign_from, (self._replace(value=value[:0]), Weight.of_array(value), value.shape)

    def fresh_value(self) -> Array:
        copy = private_copy(self.value)
        if self.alter:
            self.alter(copy)
        return copy


def _assign_from(empty: Assign, weight: Weight, shape: tuple[int, ...]) -> Assign:
    return empty._replace(value=weight.array(empty.value.dtype, shape))


@dataclass
class Executable:
    graph_def: GraphDef
    """It has been sanitized, and has the ops that set and read the state."""
    weights: Weights
    is_random: bool
    inputs: dict[str, Place] = field(default_factory=dict)
    outputs: dict[str, Place] = field(default_factory=dict)
    targets: dict[str, str] = field(default_factory=dict)
    """The outputs that have no value to compare, and only have to run."""
    assigns: list[Assign] = field(default_factory=list)
    setup: list[list[str]] = field(default_factory=list)
    variables: dict[str, Place] = field(default_factory=dict)
    """Where to read each variable, under a key that no output has."""
    tables: dict[str, str] = field(default_factory=dict)
    """The op that exports each table that a run may change."""
    is_large: bool = False
    """Whether its sessions take turns."""
    assigned_constants: int = 0
    """How many of its constants TensorFlow is given as variables."""
    has_xla: bool = True

    @functools.cached_property
    def _ops(self) -> set[str]:
        return {node.op for node in all_nodes(self.graph_def)}

    def has_op(self, pattern: str) -> bool:
        """Whether the pattern is found in the op of any node, in functions too."""
        return any(re.search(pattern, op) for op in self._ops)

    def shaped_inputs(self) -> set[str]:
        """The placeholders that are fed, and that declare a shape."""
        fed = {name for name, _ in self.inputs.values()}
        return {
            node.name
            for node in self.graph_def.node
            if node.op in ("Placeholder", "PlaceholderV2")
            and node.name in fed
            and placeholder_shape(node, self.graph_def.versions.producer) is not None
        }


def state_key(owner: str, part: str = "") -> str:
    return f"{owner}{_MARK}{part}"


def state_owner(key: str) -> str:
    """The variable or table that a key belongs to. Empty for an output's label."""
    return key.rpartition(_MARK)[0]
