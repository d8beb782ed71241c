"""Layer and instance normalisation, which oneDNN fuses once the gain and offset are constants."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.traits import ADD_OPS, SUM_OPS
from graphwright_rewriters.passes.inference._affine import varying_axes
from graphwright_rewriters.passes.inference._hazards.hazard import hazard
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.rewriting import Match
from graphwright_rewriters.rewriting.patterns import op

_DEVIATION = op("SquaredDifference", "x", op("Mean", "centred", "axes"))
_INVERSE = op("Rsqrt", op(ADD_OPS, op("Mean", _DEVIATION, "variance_axes"), "epsilon"))
_SCALE = op("Mul", _INVERSE, "gain")
_NORM = op(
    ADD_OPS, op("Mul", "x", _SCALE), op("Sub", "offset", op("Mul", op("Mean", "x", "axes"), _SCALE))
)

# The axes are compared as they are written, so negative ones never match.
_FUSED_AXES = ([1], [2], [1, 2], [2, 3], [1, 2, 3], [2, 3, 4])
_LAYER_NORM_EPSILON = np.float32(1e-3)
"""What the fused layer norm uses, whatever the graph says."""


@hazard("normalisations", _INVERSE)
def misread_norm(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """The fused kernels assume much that the optimizer does not check."""
    rsqrt, axes = match.root, graph.value(match.axes)
    if axes is not None and axes.reshape(-1).tolist() not in _FUSED_AXES:
        return
    result = _result_of(rsqrt, graph)
    if result is None or not _fuses_rightly(result, graph):
        yield Use(rsqrt, 0)


def _result_of(rsqrt: Node, graph: LoadedGraph) -> Node | None:
    """The addition that would end `_NORM`."""
    scale = next(graph.readers(rsqrt, ("Mul",)), None)
    if scale is None or len(scale.node.uses) != 2:
        return None
    sums = (use.node for product, _ in scale.node.uses for use in product.uses)
    return next((node for node in sums if node.op in ADD_OPS), None)


def _fuses_rightly(result: Node, graph: LoadedGraph) -> bool:
    found = graph.find(_NORM, result)
    if found is None or Tensor(result).dtype != DT_FLOAT:
        return False
    axes, variance_axes, epsilon, gain, offset = map(
        graph.value, (found.axes, found.variance_axes, found.epsilon, found.gain, found.offset)
    )
    if axes is None or variance_axes is None or epsilon is None or gain is None or offset is None:
        return False
    # A constant that is added next would be folded into the offset, and could change its shape.
    if any(graph.constant_slot(use.node) is not None for use in graph.readers(result, SUM_OPS)):
        return False
    if epsilon.size != 1 or gain.shape != offset.shape or not np.array_equal(axes, variance_axes):
        return False
    shape = graph.shape(found.x)
    channel = -1 if axes.size == 1 or axes.flat[0] == 1 else -1 - axes.size
    return (
        graph.is_first_output(found.x)
        and (axes.size > 1 or (gain.ndim == 1 and epsilon.item() == _LAYER_NORM_EPSILON))
        and varying_axes(gain) == [channel]
        and shape is not None
        and len(shape) >= gain.ndim
        and shape[channel] == gain.size
    )
