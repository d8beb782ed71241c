"""Arithmetic that the loader rearranges once some of its operands are constants."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.traits import ADD_OPS, SCALE_OPS, SUM_OPS, SWITCH_OPS
from graphwright_rewriters.passes.inference._affine import EPSILON_RATIO, FLOATS
from graphwright_rewriters.passes.inference._hazards.hazard import Scaled, hazard
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.rewriting import Match
from graphwright_rewriters.rewriting.patterns import edge, op

_CONVOLUTION = op(("Conv2D", "Conv3D"), "x", "filter", name="convolution")
_MAX_TERMS = 16
_EXPONENTS_WITH_AN_OP = (2, 3, 0.5, -0.5, -1)


@hazard("biases", op("BiasAdd", ...))
def swapped_out_of_bias(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """A constant that is added later takes the place of an input of `BiasAdd`, fit or not."""
    bias_add = match.root
    bias, channel = bias_add.inputs[1], _channel_axis(bias_add)
    for node, slot in graph.readers(bias_add, (*SUM_OPS, "BiasAdd")):
        constant = node.inputs[1 - slot]
        if not graph.is_constant(constant):
            continue
        shape, channels = graph.shape(constant), graph.shape(bias)
        if shape is None:
            fits = False
        elif len(shape) > 1:
            fits = (shape[channel],) == channels
        else:
            stays = not shape or graph.is_constant(bias)
            fits = stays or (shape == channels and _channel_axis(node) == channel)
        if not fits:
            yield from bias_add.uses


@hazard("biases", op("BiasAdd", edge("edge", op(ADD_OPS, "vector", ...)), "bias"))
def swapped_into_bias(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """A constant bias changes places with a computed vector that was added just before it."""
    if not graph.is_constant(match.bias) or graph.is_constant(match.vector):
        return
    shape = graph.shape(match.vector) or ()
    if len(shape) == 1 and (shape != graph.shape(match.bias) or _channel_axis(match.root) != -1):
        yield match.edge


@hazard("constants", op(SUM_OPS | SCALE_OPS, ...))
def lossy_regrouping(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """The constants of a sum or a product are combined first, even if that loses one of them."""
    first, is_sum = match.root, match.root.op in SUM_OPS
    later = [use.node for use in graph.readers(first, SUM_OPS if is_sum else SCALE_OPS)]
    kind = FLOATS.get(Tensor(first).dtype or 0)
    if not later or not kind or (own := _magnitude(first, graph)) is None:
        return
    for other in filter(None, (_magnitude(node, graph) for node in later)):
        if _sum_loses(own, other) if is_sum else _overflows(own, other, kind):
            yield from first.uses


@hazard("constants", op(SCALE_OPS, Scaled(_CONVOLUTION, "factors"), "factor"))
def second_scale_of_convolution(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """Regrouping leaves the loader stale shapes, on which it may abort as it scales the filter."""
    if len(match.factors) == 1 and all(map(graph.is_constant, (match.factor, match.filter))):
        yield from match.convolution.uses


@hazard("sums", op((*ADD_OPS, "AddN"), ...))
def doubled_in_branch(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """`x + x` becomes `2 * x`. If x is a `Switch`'s true output, the 2 waits for its false one.

    The argument of a branch or a loop's body becomes such an output as the graph is loaded, and the
    terms of a longer sum are grouped by their shapes first.
    """
    edges = [Use(match.root, slot) for slot in range(len(match.root.inputs))]
    readings: defaultdict[Tensor, list[Use]] = defaultdict(list)
    for use in itertools.islice(edges, _MAX_TERMS):
        node, port = term = graph.unreshaped(use.tensor)
        if node.op in (*ADD_OPS, "AddN"):
            edges += [Use(node, slot) for slot in range(len(node.inputs[:_MAX_TERMS]))]
        elif (node.op in SWITCH_OPS and port) or node.op == "_Arg":
            readings[term].append(use)
    for uses in readings.values():
        yield from uses[:-1]


@hazard("constants", op("Pow", "base", "exponent"))
def broadcasting_exponent(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """`Pow` becomes an op of its base alone, such as `Square`, though the exponent is larger."""
    base, exponent = match.base, match.exponent
    if not graph.is_constant(exponent):
        return
    value = graph.value(exponent)
    if value is not None and not any(np.all(value == n) for n in _EXPONENTS_WITH_AN_OP):
        return
    shape, sizes = graph.shape(base) or (), graph.shape(exponent)
    fits = sizes is not None and all(
        axis <= len(shape) and sizes[-axis] in (1, shape[-axis])
        for axis in range(1, len(sizes) + 1)
    )
    if not fits:
        yield Use(match.root, 1)


def _magnitude(node: Node, graph: LoadedGraph) -> float | None:
    """The largest size of what the node adds, or multiplies by."""
    slot = graph.constant_slot(node)
    value = None if slot is None else graph.value(node.inputs[slot])
    if value is None or value.dtype.kind != "f":
        return None
    sizes = abs(value.astype(np.float64))
    largest = float((1 / sizes if node.op == "RealDiv" and slot else sizes).max(initial=0))
    return largest if 0 < largest < np.inf else None


def _sum_loses(first: float, second: float) -> bool:
    """Whether the second is an epsilon beside the first, or may undo the rounding that it does."""
    return min(second, abs(first - second)) < first * EPSILON_RATIO


def _overflows(first: float, second: float, kind: type[np.float32 | np.float64]) -> bool:
    return not float(np.finfo(kind).tiny) <= first * second <= float(np.finfo(kind).max)


def _channel_axis(node: Node) -> int:
    return 1 if node.attr("data_format") == b"NCHW" else -1
