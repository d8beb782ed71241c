"""Local rewrites: a pattern, and what replaces the node at its root."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting.builder import Builder, Value
from graphwright_rewriters.rewriting.facts import Facts
from graphwright_rewriters.rewriting.passes import GraphPass
from graphwright_rewriters.rewriting.patterns import Match, Op, matches, names_in
from graphwright_rewriters.rewriting.rewriter import Rewriter
from graphwright_rewriters.rewriting.validate import Vetter


class Declined(NamedTuple):
    """Why a match is left as it is. The report gives the reason, for the root or another node."""

    reason: str
    node: Node | None = None


Outcome: TypeAlias = Value | Declined | None
"""None says that the rule has nothing to do here, and so nothing to report."""


class Rule(ABC):
    pattern: Op
    counts_as: ClassVar[str] = "nodes rewritten"
    """What the report calls its changes. It reads well after a number."""

    @abstractmethod
    def rewrite(self, match: Match, build: Builder) -> Outcome:
        """A value that equals the root's. It may be any tensor of the match, or new nodes."""


@dataclass(frozen=True)
class RuleSet(GraphPass):
    """A pass that applies rules until none matches. At each node, the first to answer decides.

    No match holds a node that callers feed, that is malformed, or that an in-place op overwrites.
    Only its root may read a reference variable, and the root's later outputs are not in use.
    """

    @abstractmethod
    def rules(self) -> Sequence[Rule]: ...

    def admits(self, node: Node, facts: Facts) -> bool:
        """Whether a node may be part of a match."""
        return facts.is_plain(node)

    def apply(self, rewriter: Rewriter) -> None:
        (by_op, depth), view = _index(self), _View(self, rewriter.facts)
        vetter = Vetter(rewriter.graph.node_count) if self.plugin else None
        for node in rewriter.visit(by_op.keys(), depth):
            for rule, names in by_op[node.op]:
                if _try(rule, names, node, view, rewriter, vetter):
                    break


@dataclass(frozen=True)
class PatternPass(Rule, RuleSet):
    """A pass that is one rule."""

    def rules(self) -> Sequence[Rule]:
        return [self]


@functools.lru_cache(maxsize=256)
def _index(rule_set: RuleSet) -> tuple[dict[str, list[tuple[Rule, dict[str, None]]]], int]:
    """For each op, the rules that start at it, with their names, and the greatest depth."""
    rules = rule_set.rules()
    by_op = defaultdict(list)
    for rule in rules:
        for op in rule.pattern.ops:
            by_op[op].append((rule, dict.fromkeys(names_in(rule.pattern))))
    return by_op, max(rule.pattern.depth for rule in rules)


class _View(NamedTuple):
    rules: RuleSet
    facts: Facts

    def source(self, tensor: Tensor) -> Tensor:
        return tensor

    def value(self, tensor: Tensor) -> Array | None:
        return self.facts.constant(tensor)

    def admits(self, node: Node) -> bool:
        # The replacement may read a variable later than this node did.
        return self.rules.admits(node, self.facts) and not any(
            map(self.facts.may_change, node.inputs)
        )


def _try(
    rule: Rule,
    names: dict[str, None],
    root: Node,
    view: _View,
    rewriter: Rewriter,
    vetter: Vetter | None,
) -> bool:
    """Whether the rule had an answer for this node."""
    facts = view.facts
    for bound in matches(rule.pattern, root, view):
        if not view.rules.admits(root, facts) or _gives_later_outputs(root):
            return False
        outcome = rule.rewrite(Match(root, facts, names | bound), Builder(root))
        if outcome is None:
            continue
        if isinstance(outcome, Declined):
            rewriter.declined(outcome.node or root, outcome.reason)
        elif refusal := vetter and vetter.refusal(outcome, root):
            rewriter.declined(root, refusal)
        elif (
            isinstance(outcome, Tensor)
            and facts.may_change(outcome)
            and not facts.may_change(Tensor(root))
        ):
            rewriter.declined(root, "it copies a reference variable, which a write may change")
        else:
            rewriter.replace(root, outcome)
            rewriter.changed(rule.counts_as)
        return True
    return False


def _gives_later_outputs(node: Node) -> bool:
    if len(node.output_dtypes or ()) < 2:
        return False
    graph = node.scope.graph
    named = (*graph.inputs, *graph.outputs) if node in node.scope.pinned else ()
    return any(t.node is node and t.port for t in (*named, *(use.tensor for use in node.uses)))
