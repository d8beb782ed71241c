"""The one way to edit a graph, and all that a pass has to import."""

from graphwright_rewriters.rewriting.builder import Builder, New, Value
from graphwright_rewriters.rewriting.facts import Facts
from graphwright_rewriters.rewriting.log import Log
from graphwright_rewriters.rewriting.matcher import PREVIOUS, GraphView, Match, Pattern
from graphwright_rewriters.rewriting.passes import GraphPass, HloPass, LitePass, Pass, Skip, option
from graphwright_rewriters.rewriting.patterns import (
    chain,
    constant,
    edge,
    either,
    op,
    optional,
    region,
    repeated,
    single_use,
)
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
    "PREVIOUS",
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
    "chain",
    "constant",
    "edge",
    "either",
    "op",
    "option",
    "optional",
    "region",
    "repeated",
    "single_use",
]
