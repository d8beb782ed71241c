"""The one way to edit a graph, and all that a pass has to import."""

from graphwright_rewriters.rewriting.builder import Builder, New, Value
from graphwright_rewriters.rewriting.facts import Facts
from graphwright_rewriters.rewriting.log import Log
from graphwright_rewriters.rewriting.passes import GraphPass, HloPass, LitePass, Pass, option
from graphwright_rewriters.rewriting.patterns import Match, constant, either, op, single_use
from graphwright_rewriters.rewriting.rewriter import Rewriter
from graphwright_rewriters.rewriting.rules import Declined, Outcome, PatternPass, Rule, RuleSet

__all__ = [
    "Builder",
    "Declined",
    "Facts",
    "GraphPass",
    "HloPass",
    "LitePass",
    "Log",
    "Match",
    "New",
    "Outcome",
    "Pass",
    "PatternPass",
    "Rewriter",
    "Rule",
    "RuleSet",
    "Value",
    "constant",
    "either",
    "op",
    "option",
    "single_use",
]
