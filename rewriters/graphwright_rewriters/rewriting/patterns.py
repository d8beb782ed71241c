"""Patterns, which show the shape of graph that they match.

A string matches any tensor, and names it. A name that is used twice is one tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import Any, Protocol, TypeAlias

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import COMMUTATIVE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting.facts import Facts


@dataclass(frozen=True)
class Op:
    ops: Collection[str]
    operands: Sequence[Pattern]
    has_more_inputs: bool
    attrs: Mapping[str, Any]
    name: str
    has_single_use: bool = False

    @cached_property
    def first_ops(self) -> Collection[str]:
        """The ops that its first input must come from, if that is restricted."""
        first = self.operands[0] if self.operands and COMMUTATIVE_OPS.isdisjoint(self.ops) else None
        return first.ops if isinstance(first, Op) else ()

    @property
    def depth(self) -> int:
        """How many nodes before its own it reads."""
        return 1 + max(map(_depth, self.operands), default=0)


@dataclass(frozen=True)
class _Constant:
    name: str


@dataclass(frozen=True)
class _Either:
    choices: Sequence[Pattern]


Pattern: TypeAlias = str | Op | _Constant | _Either


def op(
    ops: str | Collection[str], *operands: Pattern | EllipsisType, name: str = "", **attrs: Any
) -> Op:
    """The first output of a node with one of these ops, and with these attributes.

    `name` names the node. A last `...` allows further inputs. Commutative ops match either way.
    """
    given = [operand for operand in operands if operand is not ...]
    wanted = {key: v.encode() if isinstance(v, str) else v for key, v in attrs.items()}
    ops = frozenset([ops] if isinstance(ops, str) else ops)
    return Op(ops, given, len(given) < len(operands), wanted, name)


def constant(name: str) -> Pattern:
    """A constant of at most 65,536 elements. The name is for its value, at each use."""
    return _Constant(name)


def single_use(pattern: Op) -> Op:
    """A node that nothing but its reader needs, and that is on the same device."""
    return replace(pattern, has_single_use=True)


def either(*choices: Pattern) -> Pattern:
    """Each of these in turn. A name that the matching one lacks is None."""
    return _Either(choices)


class View(Protocol):
    """How a graph looks to a pattern."""

    def source(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for this one."""

    def value(self, tensor: Tensor) -> Array | None: ...

    def admits(self, node: Node) -> bool:
        """Whether a node before the root may be part of a match."""


class Match:
    """The root, the graph's facts, and an attribute for each name in the pattern."""

    def __init__(self, root: Node, facts: Facts, bound: Mapping[str, Any]) -> None:
        vars(self).update(bound)
        self.root, self.facts = root, facts

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The pattern has no name {name!r}")


_Goal: TypeAlias = tuple[Pattern, Tensor, Node]
"""A pattern, the tensor that is to match it, and the node that reads that."""


def matches(pattern: Op, root: Node, view: View) -> Iterator[dict[str, Any]]:
    """What the names stand for, in each way in which the pattern matches."""
    return _match_node(pattern, root, [], {}, view)


def _match(goals: list[_Goal], bound: dict[str, Any], view: View) -> Iterator[dict[str, Any]]:
    if not goals:
        yield bound
        return
    (pattern, tensor, reader), *rest = goals
    tensor = view.source(tensor)
    if isinstance(pattern, str):
        if bound.get(pattern, tensor) == tensor:
            yield from _match(rest, bound | {pattern: tensor}, view)
    elif isinstance(pattern, Op):
        node, port = tensor
        if node.op not in pattern.ops or port or not view.admits(node):
            return
        if not pattern.has_single_use or (node.has_single_use and node.device == reader.device):
            yield from _match_node(pattern, node, rest, bound, view)
    elif isinstance(pattern, _Either):
        for choice in pattern.choices:
            yield from _match([(choice, tensor, reader), *rest], bound, view)
    elif (value := view.value(tensor)) is not None and (
        pattern.name not in bound or _is_same(bound[pattern.name], value)
    ):
        yield from _match(rest, bound | {pattern.name: value}, view)


def _is_same(first: Array, second: Array) -> bool:
    """Numbers are compared by their bits: 0.0 is not -0.0."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.dtype.hasobject:
        return bool(first.tolist() == second.tolist())
    return first.tobytes() == second.tobytes()


def _match_node(
    pattern: Op, node: Node, rest: list[_Goal], bound: dict[str, Any], view: View
) -> Iterator[dict[str, Any]]:
    spare = len(node.inputs) - len(pattern.operands)
    if node.op not in pattern.ops or spare < 0 or (spare and not pattern.has_more_inputs):
        return
    # Most attempts fail on the op before the node, which is the quickest thing to see.
    if pattern.first_ops and view.source(node.inputs[0]).node.op not in pattern.first_ops:
        return
    if pattern.attrs and any(node.attr(name) != value for name, value in pattern.attrs.items()):
        return
    if pattern.name:
        if bound.get(pattern.name, node) is not node:
            return
        bound = bound | {pattern.name: node}
    for inputs in [node.inputs, node.inputs[::-1]][: 1 + (node.op in COMMUTATIVE_OPS)]:
        goals = [(operand, t, node) for operand, t in zip(pattern.operands, inputs, strict=False)]
        yield from _match(goals + rest, bound, view)


def names_in(pattern: Pattern) -> set[str]:
    if isinstance(pattern, str | _Constant):
        return {pattern if isinstance(pattern, str) else pattern.name}
    if isinstance(pattern, _Either):
        return set().union(*map(names_in, pattern.choices))
    return {pattern.name}.union(*map(names_in, pattern.operands)) - {""}


def _depth(pattern: Pattern) -> int:
    if isinstance(pattern, _Either):
        return max(map(_depth, pattern.choices))
    return pattern.depth if isinstance(pattern, Op) else 0
