"""The backtracking matcher behind `patterns`, and the view of a graph in which it looks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.traits import COMMUTATIVE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting.facts import Facts

PREVIOUS = "<previous>"
"""In a step of a chain, the result of the step before."""
_CHAIN = "nodes"
_MAX_REGION_NODES = 16

NodeTest: TypeAlias = Callable[[Node, Facts], object]
Bindings: TypeAlias = dict[str, Any]
"""What each name stands for."""
Found: TypeAlias = Iterator[Bindings]
Edge: TypeAlias = tuple[Node, int]
"""A `Use`, as a plain tuple, which is quicker to make."""


class Match:
    """The root, the graph's facts, and an attribute for each name in the pattern."""

    def __init__(self, root: Node, facts: Facts, bound: Bindings) -> None:
        vars(self).update(bound)
        self.root, self.facts = root, facts

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The pattern has no name {name!r}")


class GraphView:
    """How a graph looks to a pattern. By default it is as it stands, less the nodes not plain."""

    def __init__(self, facts: Facts, allows: NodeTest | None = None) -> None:
        self.facts = facts
        self._allows = allows or (lambda node, facts: facts.is_plain(node))

    def matches(self, pattern: Pattern, start: Node) -> Iterator[Match]:
        """Each way in which the pattern matches at a node, which is the first if it is a chain."""
        for bound in pattern.match_node(start, {}, self):
            root = bound[_CHAIN][-1] if pattern.is_chain else start
            if self.allows(root) if root is start else self.admits(start):
                yield Match(root, self.facts, {**pattern.names, **bound})

    def find(self, pattern: Pattern, start: Node) -> Match | None:
        return next(self.matches(pattern, start), None)

    def source(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for this one. A view may see through some ops."""
        return tensor

    def value(self, tensor: Tensor) -> Array | None:
        return self.facts.constant(tensor)

    def allows(self, node: Node) -> bool:
        """Whether a node may be part of a match."""
        return bool(self._allows(node, self.facts))

    def admits(self, node: Node) -> bool:
        """The same for one before the root, whose variables a replacement may read later."""
        return self.allows(node) and not any(map(self.facts.may_change, node.inputs))

    def is_only_reader(self, reader: Node, node: Node) -> bool:
        return node.has_single_use and node.device == reader.device


class Pattern:
    """Each method yields the bindings, with its own added, for each way in which it matches."""

    ops: frozenset[str] = frozenset()
    """Those of the node that it is tried on, if it matches no other."""
    names: Mapping[str, None] = {}
    depth = 0
    """How many nodes before a tensor it reads."""
    is_chain = False

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        raise TypeError("A step of a chain cannot be an operand.")

    def match_node(self, node: Node, bound: Bindings, view: GraphView) -> Found:
        raise TypeError("A pattern has to start with op(...).")

    def extend_chain(self, bound: Bindings, view: GraphView) -> Found:
        raise TypeError("A step of a chain has to be made by op(...) or region(...).")

    def _summarize(self, name: str, parts: Sequence[Pattern] = ()) -> None:
        self.names = dict.fromkeys(filter(None, [name, *(n for p in parts for n in p.names)]))
        self.depth = max((part.depth for part in parts), default=0)


class TensorPattern(Pattern):
    def __init__(self, name: str) -> None:
        self._name = name
        self._summarize(name)

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        if bound.get(self._name, tensor) == tensor:
            yield bound | {self._name: tensor}


class ConstantPattern(Pattern):
    def __init__(self, name: str, where: Callable[[Array], object] | None) -> None:
        self._name, self._where = name, where
        self._summarize(name)

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        value = view.value(tensor)
        if value is None or (self._where and not self._where(value)):
            return
        if self._name not in bound or _is_same(bound[self._name], value):
            yield bound | {self._name: value}


class EdgePattern(Pattern):
    def __init__(self, name: str, inner: Pattern) -> None:
        self._name, self._inner, self.ops = name, inner, inner.ops
        self._summarize(name, [inner])

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        for found in self._inner.match_input(tensor, use, bound, view):
            yield found | {self._name: Use(*use)}


@dataclass
class OpPattern(Pattern):
    op_names: frozenset[str]
    operands: Sequence[Pattern]
    has_more_inputs: bool
    attrs: Mapping[str, Any]
    name: str
    where: NodeTest | None
    commutes: bool
    has_single_use: bool = False

    def __post_init__(self) -> None:
        self._summarize(self.name, self.operands)
        self.ops, self.depth = self.op_names, self.depth + 1

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        node, port = tensor
        if node.op not in self.ops or port or not view.admits(node):
            return
        if not self.has_single_use or view.is_only_reader(use[0], node):
            yield from self.match_node(node, bound, view)

    def match_node(self, node: Node, bound: Bindings, view: GraphView) -> Found:
        inputs, count = node.inputs, len(self.operands)
        spare = len(inputs) - count
        if node.op not in self.ops or spare < 0 or (spare and not self.has_more_inputs):
            return
        is_free = self.commutes or node.op in COMMUTATIVE_OPS
        first_ops = count and self.operands[0].ops
        places = range(len(inputs))
        for slots in itertools.permutations(places, count) if is_free else [places]:
            # Most attempts fail on the op before the node, which is the quickest thing to see.
            if first_ops and view.source(inputs[slots[0]]).node.op not in first_ops:
                continue
            if (self.attrs or self.where or self.name) and not self._fits(node, bound, view):
                return
            named = bound | {self.name: node} if self.name else bound
            yield from self._match_operands(node, slots, 0, named, view) if count else [named]

    def extend_chain(self, bound: Bindings, view: GraphView) -> Found:
        last = bound[_CHAIN][-1]
        for node, slot in last.uses if len(last.uses) == 1 else ():
            is_next = node.op in self.ops and not node.inputs[slot].port
            if is_next and view.is_only_reader(node, last) and view.admits(node):
                yield from self.match_node(node, _extended(bound, [node]), view)

    def _fits(self, node: Node, bound: Bindings, view: GraphView) -> bool:
        return (
            bound.get(self.name, node) is node
            and all(node.attr(name) == value for name, value in self.attrs.items())
            and bool(not self.where or self.where(node, view.facts))
        )

    def _match_operands(
        self, node: Node, slots: Sequence[int], index: int, bound: Bindings, view: GraphView
    ) -> Found:
        tensor = view.source(node.inputs[slot := slots[index]])
        for found in self.operands[index].match_input(tensor, (node, slot), bound, view):
            if index + 1 < len(self.operands):
                yield from self._match_operands(node, slots, index + 1, found, view)
            else:
                yield found


class Alternatives(Pattern):
    def __init__(self, choices: Sequence[Pattern]) -> None:
        self._choices = choices
        self._summarize("", choices)
        if all(choice.ops for choice in choices):
            self.ops = frozenset(op for choice in choices for op in choice.ops)

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        for choice in self._choices:
            yield from choice.match_input(tensor, use, bound, view)

    def match_node(self, node: Node, bound: Bindings, view: GraphView) -> Found:
        for choice in self._choices:
            if choice.is_chain:
                raise TypeError("Alternatives go inside a chain, and not round it.")
            yield from choice.match_node(node, bound, view)

    def extend_chain(self, bound: Bindings, view: GraphView) -> Found:
        for choice in self._choices:
            yield from choice.extend_chain(bound, view)


class Chain(Pattern):
    is_chain = True

    def __init__(self, steps: Sequence[Pattern]) -> None:
        self._steps = steps
        self._summarize("", steps)
        self.ops = steps[0].ops if steps else frozenset()

    def match_node(self, node: Node, bound: Bindings, view: GraphView) -> Found:
        for found in self._steps[0].match_node(node, bound, view):
            yield from self.extend_chain({_CHAIN: [node], **found}, view, start=1)

    def extend_chain(self, bound: Bindings, view: GraphView, start: int = 0) -> Found:
        if start == len(self._steps):
            yield bound
            return
        for found in self._steps[start].extend_chain(bound, view):
            yield from self.extend_chain(found, view, start + 1)


class Region(Pattern):
    """A single-entry, single-exit region, which ends at the post-dominator of the chain so far."""

    def __init__(self, last: OpPattern, name: str, where: NodeTest | None) -> None:
        self._last, self._name, self._where = last, name, where
        self._summarize(name, [last])

    def extend_chain(self, bound: Bindings, view: GraphView) -> Found:
        if nodes := self._nodes_after(bound[_CHAIN][-1], view):
            named = {self._name: nodes} if self._name else {}
            yield from self._last.match_node(nodes[-1], _extended(bound, nodes) | named, view)

    def _nodes_after(self, fork: Node, view: GraphView) -> list[Node]:
        inside, facts = [fork], view.facts
        for node in inside if len(fork.uses) > 1 else ():
            for user, _ in node.uses if len(node.uses) <= _MAX_REGION_NODES else ():
                if (
                    user not in inside
                    and len(inside) <= _MAX_REGION_NODES
                    and all(t.node in inside or facts.constant_path(t) for t in user.inputs)
                    and (not self._where or self._where(user, facts))
                    and view.admits(user)
                ):
                    inside.append(user)
                    if all(_is_needed_only_by(inside, earlier) for earlier in inside[:-1]):
                        return inside[1:]
        return []


def _extended(bound: Bindings, nodes: list[Node]) -> Bindings:
    return bound | {PREVIOUS: Tensor(bound[_CHAIN][-1]), _CHAIN: bound[_CHAIN] + nodes}


def _is_needed_only_by(readers: list[Node], node: Node) -> bool:
    is_named = node in node.scope.pinned or node.control_users
    return not is_named and all(user in readers for user, _ in node.uses)


def _is_same(first: Array, second: Array) -> bool:
    """Numbers are compared by their bits: 0.0 is not -0.0."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.dtype.hasobject:
        return bool(first.tolist() == second.tolist())
    return first.tobytes() == second.tobytes()
