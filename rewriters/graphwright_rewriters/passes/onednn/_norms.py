"""Layer normalisation as one kernel."""

from __future__ import annotations

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.onednn._kernels import LAYER_NORM, kernel
from graphwright_rewriters.passes.serving.shorten_norms import CENTRED, MEAN, mean
from graphwright_rewriters.rewriting import Builder, GraphView, Match, Value
from graphwright_rewriters.rewriting.patterns import (
    PREVIOUS,
    chain,
    constant,
    either,
    op,
    optional,
)


def _is_epsilon(value: Array) -> bool:
    return not value.ndim and bool(value > 0)


_SQUARES = either(op("Square", CENTRED), op("SquaredDifference", "x", MEAN))
_VARIANCE = op(ADD_OPS, mean(_SQUARES), constant("epsilon", _is_epsilon))
_NORM = chain(
    op(("Mul", "RealDiv"), CENTRED, op(("Rsqrt", "Sqrt"), _VARIANCE, name="spread"), name="normal"),
    optional(op("Mul", PREVIOUS, constant("gain"))),
    optional(
        either(
            op("BiasAdd", PREVIOUS, constant("offset"), data_format="NHWC"),
            op(ADD_OPS, PREVIOUS, constant("offset")),
        )
    ),
)


def find_norm(node: Node, view: GraphView) -> Match | None:
    """The norm whose centred data this node scales."""
    return next(filter(_fits, view.matches(_NORM, node)), None)


def norm_kernel(match: Match) -> Value:
    build, shape = Builder(match.normal), match.facts.shape(match.x) or ()
    width = shape[-1] or 0
    gain, offset = (
        build.constant(np.full(width, plain if value is None else value.ravel()), DT_FLOAT, role)
        for role, value, plain in (("gain", match.gain, 1.0), ("offset", match.offset, 0.0))
    )
    data = match.x if len(shape) < 4 else build.reshape(match.x, [-1, width])
    result = kernel(build, LAYER_NORM, data, gain, offset, epsilon=float(match.epsilon))
    return result if len(shape) < 4 else build.op("Reshape", result, build.op("Shape", match.x))


def _fits(match: Match) -> bool:
    shape = match.facts.shape(match.x) or ()
    if (
        len(shape) < 2
        or not shape[-1]
        or (match.normal.op == "Mul") != (match.spread.op == "Rsqrt")
    ):
        return False
    vectors = [value for value in (match.gain, match.offset) if value is not None]
    return match.axes.ravel().tolist() in ([-1], [len(shape) - 1]) and all(
        value.ndim <= len(shape) and value.shape[-1:] == shape[-1:] == (value.size,)
        for value in vectors
    )
