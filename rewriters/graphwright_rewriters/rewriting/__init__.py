"""The one way to edit a graph, and what passes import. `patterns` has the whole language."""

from graphwright_rewriters.rewriting.builder import Builder, New, Value
from graphwright_rewriters.rewriting.facts import Facts
from graphwright_rewriters.rewriting.log import Log
from graphwright_rewriters.rewriting.matcher import GraphView, Match, Pattern
from graphwright_rewriters.rewriting.passes import GraphPass, HloPass, LitePass, Pass, Skip, option
from graphwright_rewriters.rewriting.patterns import constant, either, op, single_use
from graphwright_rewriters.rewriting.rewriter import Rewriter
from graphwright_rewriters.rewriting.rules import (
    Declined,
    DeclinedError,
    Outcome,
    PatternPass,
    Rule,
    RuleSet,
)

__all__ = [
    "Builder",
    "Declined",
    "DeclinedError",
    "Facts",
    "GraphPass",
    "GraphView",
    "HloPass",
    "LitePass",
    "Log",
    "Match",
    "New",
    "Outcome",
    "Pass",
    "Pattern",
    "PatternPass",
    "Rewriter",
    "Rule",
    "RuleSet",
    "Skip",
    "Value",
    "constant",
    "either",
    "op",
    "option",
    "single_use",
]
