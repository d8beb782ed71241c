"""What a plug-in pass imports. Unlike `graphwright` itself, this module imports TensorFlow."""

from graphwright._integrations.check_pass import check_pass
from graphwright_rewriters.rewriting import (
    Builder,
    Declined,
    Match,
    Outcome,
    PatternPass,
    constant,
    either,
    op,
    option,
    single_use,
)

__all__ = [
    "Builder",
    "Declined",
    "Match",
    "Outcome",
    "PatternPass",
    "check_pass",
    "constant",
    "either",
    "op",
    "option",
    "single_use",
]
