"""A lowered program, as plain data. It holds exactly what its text says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

CHAIN = "!tfrt.chain"
TENSOR = "!corert.tensorhandle"
HANDLER = "!corert.ophandler"
CONTEXT = "!tfrt_dist.dist_context"
MANAGER = "!tfrt_dist.remote_chain_manager"
TASK = "!tfrt_dist.task_handle"
REMOTE_CHAIN = "!tfrt_dist.remote_object_id"


@dataclass(frozen=True)
class TypeAttr:
    """A dtype, as MLIR spells it."""

    name: str


@dataclass(frozen=True)
class ShapeAttr:
    """Sizes, with -1 for an unknown one. None if the rank is unknown."""

    sizes: tuple[int, ...] | None


@dataclass(frozen=True)
class FloatAttr:
    """A float32 by its bits, so that NaN equals itself."""

    bits: int


@dataclass(frozen=True)
class DenseAttr:
    """A tensor of numbers. `content` has every element, or one that stands for all."""

    type: TypeAttr
    sizes: tuple[int, ...]
    content: bytes


@dataclass(frozen=True)
class SymbolRefAttr:
    name: bytes


class Value(NamedTuple):
    """An argument or a result, numbered within its function."""

    number: int
    type: str


@dataclass
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    attrs: dict[str, Any]
    """Each value is a bool, an int, bytes, one of the classes above, or a list of values."""
    source: str = ""
    """The label of the node that it was made from, if any."""


@dataclass
class FuncOp:
    name: bytes
    arguments: list[Value]
    ops: list[Operation] = field(default_factory=list)
    """The last is `tfrt.return`."""


@dataclass
class Program:
    functions: list[FuncOp]
    """The first is the entry."""
    inputs: list[str]
    outputs: list[str]
    """The names that the entry's arguments and results had in the graph, after the chain."""
