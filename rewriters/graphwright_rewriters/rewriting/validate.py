"""Checking what a plug-in's rule gives, so that a slip is named where it is made."""

from __future__ import annotations

from graphwright_rewriters.graph import Function, Node, Tensor
from graphwright_rewriters.rewriting.builder import New, NewOutput, Value
from graphwright_rewriters.support.phrases import did_you_mean

_REWRITES_A_NODE, _SPARE_REWRITES = 16, 1000


class PluginValidator:
    """Validates the replacements of one run of a plug-in's pass."""

    def __init__(self, node_count: int) -> None:
        self._limit = _REWRITES_A_NODE * node_count + _SPARE_REWRITES
        self._count = 0

    def refusal(self, outcome: object, root: Node) -> str | None:
        """Raise for a mistake. An op that TensorFlow lacks may be meant, for another runtime."""
        self._count += 1
        if self._count > self._limit:
            raise ValueError(f"After {self._limit:,} rewrites it still matches what it has made.")
        graph, unknown = root.scope.graph, []
        pending, seen = [_value(outcome, "What the rule gave is")], set[New]()
        for value in pending:
            new = value.new if isinstance(value, NewOutput) else value
            if isinstance(new, Tensor) or new in seen:
                continue
            seen.add(new)
            pending += (_value(source, f"An input of {new.op} is") for source in new.inputs)
            if (op := graph.op(new.op)) is None:
                unknown.append(new.op)
                continue
            for name in new.attrs.keys() - op.kinds.keys():
                if not name.startswith("_"):
                    hint = did_you_mean(name, op.kinds)
                    raise ValueError(f"{new.op} has no attribute {name!r}.{hint}")
        if unknown and isinstance(root.scope, Function):
            return f"a function names outputs by their op, and {unknown[0]} is not known"
        graph.context.foreign_ops.update(unknown)
        return None


def _value(given: object, subject: str) -> Value:
    if isinstance(given, Tensor | New | NewOutput):
        return given
    raise TypeError(
        f"{subject} of type {type(given).__name__}. Give a tensor of the match, or what the "
        "builder makes, such as build.constant(array)."
    )
