"""The values from which a job's step starts, made up to be like those of a job under way.

Large slots would hide where an epsilon goes, and with slots of zero an optimizer turns the mere
rounding of a gradient into a whole step.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.traits import MEASURING_OPS, Effect, effect_of
from graphwright_rewriters.graph.values import Array, small_constant
from graphwright_rewriters.inputs.usage import UsageAnalysis
from graphwright_rewriters.verify.state.variables import made_up

# What reaches one of these is part of the model, and not of its optimizer or its metrics.
_LAYER_OPS = re.compile("MatMul|Conv|Einsum|BiasAdd|BatchNorm|Relu|Softmax|Tanh|Sigmoid|XlaCall")
_MOMENT_SIZE = 0.01
_SQUARES = (1e-5, 1e-3)
# A sum over every pixel is rounded far more, and dividing by a small root would magnify that.
_SQUARES_WITH_IMAGES = (2e-3, 2e-2)
_RATE_SHARE = 0.01
_MAX_PERIOD = 1 << 20


class Kind(enum.Enum):
    """The updates of variables of one kind are in one unit."""

    WEIGHT = enum.auto()
    MOMENT = enum.auto()
    SQUARES = enum.auto()
    OTHER = enum.auto()
    """Such as a counter, a metric or a moving average, each of which has a unit of its own."""


class InitialValue(NamedTuple):
    kind: Kind
    value: Array


def start_of(variable: Node, usages: UsageAnalysis, rng: Generator) -> InitialValue:
    value, uses = made_up(variable, rng), []
    for use in usages.follow(Tensor(variable), lambda op: op not in MEASURING_OPS):
        if _LAYER_OPS.search(use.node.op):
            return InitialValue(Kind.WEIGHT, value)
        uses.append(use)
    if not is_float(value.dtype):
        is_counter = value.dtype.kind in "iu" and not value.ndim
        return InitialValue(Kind.OTHER, _counter(value, uses) if is_counter else value)
    if not value.ndim:
        return InitialValue(Kind.OTHER, np.asarray(value * _RATE_SHARE, value.dtype))
    draws = rng.random(value.shape, np.float32)
    if any(use.node.op in ("Sqrt", "Rsqrt") for use in uses):
        has_images = variable.scope.graph.has_op("Conv2D", "Conv3D", "DepthwiseConv2dNative")
        low, high = map(math.log, _SQUARES_WITH_IMAGES if has_images else _SQUARES)
        return InitialValue(Kind.SQUARES, np.exp(low + (high - low) * draws).astype(value.dtype))
    kind = Kind.MOMENT if _moves_another(uses) else Kind.OTHER
    return InitialValue(kind, (_MOMENT_SIZE * (2 * draws - 1)).astype(value.dtype))


def _moves_another(uses: Sequence[Use]) -> bool:
    writes = [use for use in uses if effect_of(use.node.op) == Effect.WRITER]
    own = {node for node, slot in writes if not slot}
    return any(node not in own for node, _ in writes)


def _counter(value: Array, uses: Sequence[Use]) -> Array:
    """What happens every so many steps, such as applying summed gradients, is due at the first."""
    divisors = [node.inputs[1] for node, slot in uses if node.op == "FloorMod" and not slot]
    divisors = [t.node.inputs[0] if t.node.op == "Cast" else t for t in divisors]
    constants = (small_constant(tensor) for tensor in divisors)
    periods = [c.item() for c in constants if c is not None and c.size == 1 and c.dtype.kind == "i"]
    period = math.lcm(*periods)
    return np.array(period - 1).astype(value.dtype) if 1 < period <= _MAX_PERIOD else value
