"""What a request tells its passes about the result, and what they leave for its check."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from graphwright_rewriters.graph.weights import Array, Weight, digest
from graphwright_rewriters.options import Check
from graphwright_rewriters.targets import DEFAULT_TARGET, Target


class Rounding(NamedTuple):
    """A weight that a lossy pass has changed."""

    fingerprint: str
    """That of its exact value, by which it is found wherever a model keeps it."""
    elements: int
    rounded: Callable[[Array], Array]


class Precision(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"


class Encoding(NamedTuple):
    """How a tensor is held in bytes. The arrays have a value for each channel."""

    steps: Array
    zero: int
    means: Array


class Mix(NamedTuple):
    """What `lower_precision` is to do. It is found by running the model."""

    precisions: Mapping[str, Precision] = {}
    """By a node's label. Any other stays in float32."""
    encodings: Mapping[str, Encoding] = {}
    """By a tensor's label."""


@dataclass
class PassContext:
    target: Target = DEFAULT_TARGET
    mix: Mix = field(default_factory=Mix)
    assumed: Check = field(default_factory=Check)
    """The inputs to which passes have narrowed the model, and verification must too."""
    cut_inputs: set[str] = field(default_factory=set)
    """The names of the nodes that were not placeholders until the graph was cut at them."""
    foreign_ops: set[str] = field(default_factory=set)
    """Those that the user asked for, which are for another runtime."""
    may_drop_nan: bool = False
    """Whether the user has asked for kernels that may turn a NaN into a number."""
    roundings: dict[str, Rounding] = field(default_factory=dict)

    def assume(self, narrowing: Check) -> None:
        self.assumed = self.assumed.narrowed_by(narrowing)


def fingerprint(value: Array) -> str:
    return f"{value.shape}{digest([Weight.of_array(value)])}"
