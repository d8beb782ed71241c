"""The matcher behind `patterns`, and the view of a graph in which it looks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.arrays import is_identical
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
Found: TypeAlias = list[Bindings]
Edge: TypeAlias = tuple[Node, int]
"""A `Use`, as a plain tuple, which is quicker to make."""


class Match:
    """The root, the graph's facts, and an attribute for each name in the pattern.

    A rule's check may set further attributes, for what it has worked out.
    """

    def __init__(self, root: Node, facts: Facts, bound: Bindings) -> None:
        self.__dict__ = bound
        self.root, self.facts = root, facts

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The pattern has no name {name!r}")

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...


class GraphView:
    """How a graph looks to a pattern. By default it is as it stands, less the nodes not plain."""

    def __init__(self, facts: Facts, allows: NodeTest | None = None) -> None:
        self.facts = facts
        self._allows = allows or (lambda node, facts: facts.is_plain(node))

    def matches(self, pattern: Pattern, start: Node) -> Iterator[Match]:
        """Each way in which the pattern matches at a node, which is the first if it is a chain."""
        for bound in pattern.match_node(start, {}, self):
            nodes = bound[_CHAIN] if pattern.is_chain else [start]
            if all(map(self.admits, nodes)) if len(nodes) > 1 else self._allows(start, self.facts):
                yield Match(nodes[-1], self.facts, {**pattern.names, **bound})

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
        return self.allows(node) and not self.facts.reads_reference(node)

    def is_only_reader(self, reader: Node, node: Node) -> bool:
        return node.has_single_use and node.device == reader.device


class Pattern:
    """Each method gives the bindings, with its own added, for each way in which it matches."""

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
        return [bound | {self._name: tensor}] if bound.get(self._name, tensor) == tensor else []


class ConstantPattern(Pattern):
    def __init__(self, name: str, where: Callable[[Array], object] | None) -> None:
        self._name, self._where = name, where
        self._summarize(name)

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        value = view.value(tensor)
        if value is None or (self._where and not self._where(value)):
            return []
        is_consistent = self._name not in bound or is_identical(bound[self._name], value)
        return [bound | {self._name: value}] if is_consistent else []


class EdgePattern(Pattern):
    def __init__(self, name: str, inner: Pattern) -> None:
        self._name, self._inner, self.ops = name, inner, inner.ops
        self._summarize(name, [inner])

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        found = self._inner.match_input(tensor, use, bound, view)
        return found and [each | {self._name: Use(*use)} for each in found]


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
        if node.op not in self.ops or port:
            return []
        if self.has_single_use and not view.is_only_reader(use[0], node):
            return []
        found = self.match_node(node, bound, view)
        return found if found and view.admits(node) else []

    def match_node(self, node: Node, bound: Bindings, view: GraphView) -> Found:
        inputs, count = node.inputs, len(self.operands)
        spare = len(inputs) - count
        if node.op not in self.ops or spare < 0 or (spare and not self.has_more_inputs):
            return []
        if self.name:
            if bound.get(self.name, node) is not node:
                return []
            bound = bound | {self.name: node}
        found, places = [], range(len(inputs))
        is_free = count and (self.commutes or node.op in COMMUTATIVE_OPS)
        first_ops = count and self.operands[0].ops
        for slots in itertools.permutations(places, count) if is_free else [places]:
            # Most attempts fail on the op before the node, which is the quickest thing to see.
            if first_ops and view.source(inputs[slots[0]]).node.op not in first_ops:
                continue
            partial = [bound]
            for operand, slot in zip(self.operands, slots, strict=False):
                tensor, earlier, partial = view.source(inputs[slot]), partial, []
                for each in earlier:
                    partial += operand.match_input(tensor, (node, slot), each, view)
            found += partial
        is_tested = found and (self.attrs or self.where)
        return [] if is_tested and not self._passes(node, view.facts) else found

    def extend_chain(self, bound: Bindings, view: GraphView) -> Found:
        last = bound[_CHAIN][-1]
        for node, slot in last.uses if len(last.uses) == 1 else ():
            if (
                node.op in self.ops
                and not node.inputs[slot].port
                and view.is_only_reader(node, last)
            ):
                return self.match_node(node, _extended(bound, [node]), view)
        return []

    def _passes(self, node: Node, facts: Facts) -> object:
        if self.attrs and any(node.attr(name) != value for name, value in self.attrs.items()):
            return False
        return not self.where or (node.is_well_formed and self.where(node, facts))


class Alternatives(Pattern):
    def __init__(self, choices: Sequence[Pattern]) -> None:
        self._choices = choices
        self._summarize("", choices)
        if all(choice.ops and not choice.is_chain for choice in choices):
            self.ops = frozenset(op for choice in choices for op in choice.ops)

    def match_input(self, tensor: Tensor, use: Edge, bound: Bindings, view: GraphView) -> Found:
        return [each for c in self._choices for each in c.match_input(tensor, use, bound, view)]

    def match_node(self, node: Node, bound: Bindings, view: GraphView) -> Found:
        return [each for choice in self._choices for each in choice.match_node(node, bound, view)]

    def extend_chain(self, bound: Bindings, view: GraphView) -> Found:
        return [each for choice in self._choices for each in choice.extend_chain(bound, view)]


class Chain(Pattern):
    is_chain = True

    def __init__(self, steps: Sequence[Pattern]) -> None:
        self._steps = steps
        self._summarize("", steps)
        self.ops = steps[0].ops if steps else frozenset()

    def match_node(self, node: Node, bound: Bindings, view: GraphView) -> Found:
        first, *others = self._steps
        return _through(others, first.match_node(node, bound | {_CHAIN: [node]}, view), view)

    def extend_chain(self, bound: Bindings, view: GraphView) -> Found:
        return _through(self._steps, [bound], view)


class RegionPattern(Pattern):
    """A single-entry, single-exit region, which ends at the post-dominator of the chain so far."""

    def __init__(self, last: OpPattern, name: str, where: NodeTest | None) -> None:
        self._last, self._name, self._where = last, name, where
        self._summarize(name, [last])

    def extend_chain(self, bound: Bindings, view: GraphView) -> Found:
        if not (nodes := self._nodes_after(bound[_CHAIN][-1], view.facts)):
            return []
        return self._last.match_node(nodes[-1], _extended(bound, nodes) | {self._name: nodes}, view)

    def _nodes_after(self, fork: Node, facts: Facts) -> list[Node]:
        inside = [fork]
        for node in inside if len(fork.uses) > 1 else ():
            for user, _ in node.uses if len(node.uses) <= _MAX_REGION_NODES else ():
                if (
                    user not in inside
                    and len(inside) <= _MAX_REGION_NODES
                    and all(t.node in inside or facts.constant_path(t) for t in user.inputs)
                    and (not self._where or (user.is_well_formed and self._where(user, facts)))
                ):
                    inside.append(user)
                    if all(_is_needed_only_by(inside, earlier) for earlier in inside[:-1]):
                        return inside[1:]
        return []


def _through(steps: Sequence[Pattern], found: Found, view: GraphView) -> Found:
    for step in steps:
        found = found and [each for bound in found for each in step.extend_chain(bound, view)]
    return found


def _extended(bound: Bindings, nodes: list[Node]) -> Bindings:
    return bound | {PREVIOUS: Tensor(bound[_CHAIN][-1]), _CHAIN: bound[_CHAIN] + nodes}


def _is_needed_only_by(readers: list[Node], node: Node) -> bool:
    is_named = node in node.scope.pinned or node.control_users
    return not is_named and all(user in readers for user, _ in node.uses)
