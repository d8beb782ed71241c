"""An exact model, run as if some of its weights had been rounded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.context import Rounding, fingerprint
from graphwright_rewriters.graph.values import Array, constant_of, spelled_out, write_constant
from graphwright_rewriters.graph.weights import Weight
from graphwright_rewriters.runtimes.base import Reloader
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.runs.executable import executable_of
from graphwright_rewriters.verify.runs.lite import LiteRunner
from graphwright_rewriters.verify.state.side import Side

Opener = Callable[[Collection[str]], Reloader]
"""Gives the model with just these weights rounded."""


class Variants(Protocol):
    @property
    def sizes(self) -> Mapping[str, int]:
        """The weights that can be rounded, each with its number of elements."""

    def opener(self, pair: Pair) -> Opener:
        """The second model of the pair is the exact one."""


@dataclass
class Search:
    """What the signatures of a model share. Each adds the weights that it needs."""

    variants: Variants
    kept: list[str] = field(default_factory=list)


class GraphVariants(NamedTuple):
    roundings: Mapping[str, Rounding]

    @property
    def sizes(self) -> Mapping[str, int]:
        return {label: rounding.elements for label, rounding in self.roundings.items()}

    def opener(self, pair: Pair) -> Opener:
        side, variables = pair.sides[1], pair.sides[1].variables
        places = {node: variable.value for node, variable in variables.items()}
        for node in side.graph.with_op("Const"):
            if constant_of(node).dtype == DT_FLOAT:
                places[node] = spelled_out(node, 0)
        by_value = {rounding.fingerprint: rounding for rounding in self.roundings.values()}
        found = [
            (node, key, value, by_value[key].rounded(value))
            for node, value in places.items()
            if value is not None and value.dtype == np.float32 and value.size > 1
            if (key := fingerprint(value)) in by_value
        ]

        def write(keys: Collection[str], *, is_rounded: bool) -> None:
            for node, key, value, rounded in found:
                if key in keys:
                    _set_value(side, node, rounded if is_rounded else value)

        def open_with(labels: Collection[str]) -> Reloader:
            keys = {self.roundings[label].fingerprint for label in labels}
            write(keys, is_rounded=True)
            executable = executable_of(side, pair.plan.outputs, pair.plan.inputs)
            write(keys, is_rounded=False)
            return SessionRunner(executable, pair.runners[1].settings)

        return open_with


class LiteVariants(NamedTuple):
    sizes: Mapping[str, int]
    quantized: Callable[[Collection[str]], bytes]
    """Gives the file with these weights kept in float."""
    kept: Collection[str]

    def opener(self, pair: Pair) -> Opener:
        runner = pair.second
        assert isinstance(runner, LiteRunner)

        def open_with(labels: Collection[str]) -> Reloader:
            content = self.quantized({*self.sizes, *self.kept}.difference(labels))
            return LiteRunner(replace(runner.model, file=Weight.of_file(content)), runner.binding)

        return open_with


def _set_value(side: Side, node: Node, value: Array) -> None:
    if node in side.variables:
        side.variables[node] = side.variables[node]._replace(value=value)
    else:
        del node.edit_attrs()["value"]
        write_constant(node, value, DT_FLOAT)
