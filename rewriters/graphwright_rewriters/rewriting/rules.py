"""Peephole rewrite rules: a pattern, and what replaces the node at its root."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.rewriting.builder import Builder, Value
from graphwright_rewriters.rewriting.facts import Facts
from graphwright_rewriters.rewriting.matcher import GraphView, Match, Pattern
from graphwright_rewriters.rewriting.passes import GraphPass
from graphwright_rewriters.rewriting.rewriter import Rewriter
from graphwright_rewriters.rewriting.validate import PluginValidator


class Declined(NamedTuple):
    """Why a match is left as it is. The report gives the reason, for the root or another node."""

    reason: str
    node: Node | None = None


class DeclinedError(Exception):
    """`Declined`, from deep inside a check. The message is the reason."""


Outcome: TypeAlias = Value | Declined | None
"""None says that the rule has nothing to do here, and so nothing to report."""


class Rule(ABC):
    """Match, check and build. Its docstring gives the algebra."""

    pattern: Pattern
    counts_as: ClassVar[str] = "nodes rewritten"
    """What the report calls its changes: a plural noun, and then a participle."""

    def check_match(self, match: Match) -> bool | Declined:
        """Whether to rewrite it. After False, the pattern's next way of matching is tried."""
        return True

    @abstractmethod
    def rewrite(self, match: Match, build: Builder) -> Outcome:
        """A value that equals the root's. It may be any tensor of the match, or new nodes."""

    def counted_as(self, match: Match) -> str:
        """For a rule whose changes are of several kinds."""
        return self.counts_as


@dataclass(frozen=True)
class RuleSet(GraphPass):
    """A pass that applies rules until none matches. At each node, the first to answer decides.

    No match holds a node that callers feed, that is malformed, or that an in-place op overwrites.
    Only its root may read a reference variable, and the root's later outputs are not in use.
    A set with a `chain` among its patterns looks at each node once in each run.
    """

    @abstractmethod
    def rules(self) -> Sequence[Rule]: ...

    def admits(self, node: Node, facts: Facts) -> bool:
        """Whether a node may be part of a match."""
        return facts.is_plain(node)

    def apply(self, rewriter: Rewriter) -> None:
        by_op, view = _rules_by_op(self), GraphView(rewriter.facts, self.admits)
        patterns = [rule.pattern for rules in by_op.values() for rule in rules]
        if any(pattern.is_chain for pattern in patterns):
            # The worklist follows the edits before a node, and a chain rests on those after it.
            nodes = rewriter.nodes(*by_op)
        else:
            nodes = rewriter.visit(by_op.keys(), max(pattern.depth for pattern in patterns))
        validator = PluginValidator(rewriter.graph.node_count) if self.plugin else None
        for node in nodes:
            for rule in by_op[node.op]:
                if _try(rule, node, view, rewriter, validator):
                    break


@dataclass(frozen=True)
class PatternPass(Rule, RuleSet):
    """A pass that is one rule."""

    def rules(self) -> Sequence[Rule]:
        return [self]


@functools.lru_cache(maxsize=256)
def _rules_by_op(rule_set: RuleSet) -> dict[str, list[Rule]]:
    by_op = defaultdict(list)
    for rule in rule_set.rules():
        for op in rule.pattern.ops:
            by_op[op].append(rule)
    return by_op


def _try(
    rule: Rule, start: Node, view: GraphView, rewriter: Rewriter, validator: PluginValidator | None
) -> bool:
    """Whether the rule had an answer for this node."""
    facts = view.facts
    for match in view.matches(rule.pattern, start):
        root = match.root
        if gives_later_outputs(root) or (outcome := _outcome(rule, match)) is None:
            continue
        if isinstance(outcome, Declined):
            rewriter.declined(outcome.node or start, outcome.reason)
        elif refusal := validator and validator.refusal(outcome, root):
            rewriter.declined(root, refusal)
        elif (
            isinstance(outcome, Tensor)
            and facts.may_change(outcome)
            and not facts.may_change(Tensor(root))
        ):
            rewriter.declined(root, "it copies a reference variable, which a write may change")
        else:
            rewriter.changed(rule.counted_as(match))
            rewriter.replace(root, outcome)
        return True
    return False


def _outcome(rule: Rule, match: Match) -> Outcome:
    try:
        verdict = rule.check_match(match)
        if isinstance(verdict, Declined):
            return verdict
        return rule.rewrite(match, Builder(match.root)) if verdict else None
    except DeclinedError as error:
        return Declined(str(error))


def gives_later_outputs(node: Node) -> bool:
    """Whether anything reads, feeds or fetches an output after its first."""
    if len(node.output_dtypes or ()) < 2:
        return False
    graph = node.scope.graph
    named = (*graph.inputs, *graph.outputs) if node in node.scope.pinned else ()
    return any(t.node is node and t.port for t in (*named, *(use.tensor for use in node.uses)))
