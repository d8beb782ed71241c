"""Arithmetic that the loader rearranges once some of its operands are constants."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.traits import ADD_OPS, SCALE_OPS, SUM_OPS, SWITCH_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._affine import EPSILON_RATIO, FLOATS
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph

_MAX_TERMS = 16
_EXPONENTS_WITH_AN_OP = (2, 3, 0.5, -0.5, -1)


def swapped_out_of_bias(bias_add: Node, graph: LoadedGraph) -> Iterator[Use]:
    """A constant that is added later takes the place of an input of `BiasAdd`, fit or not."""
    bias, channel = bias_add.inputs[1], _channel_axis(bias_add)
    for node, slot in graph.chain(bias_add, (*SUM_OPS, "BiasAdd")):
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


def swapped_into_bias(bias_add: Node, graph: LoadedGraph) -> Iterator[Use]:
    """A constant bias changes places with a computed vector that was added just before it."""
    data, bias = bias_add.inputs
    addition = graph.source(data).node
    if addition.op not in ADD_OPS or not graph.is_constant(bias):
        return
    shapes = (graph.shape(tensor) for tensor in addition.inputs if not graph.is_constant(tensor))
    for vector in (shape for shape in shapes if shape and len(shape) == 1):
        if vector != graph.shape(bias) or _channel_axis(bias_add) != -1:
            yield Use(bias_add, 0)


def lossy_regrouping(first: Node, graph: LoadedGraph) -> Iterator[Use]:
    """The constants of a sum or a product are combined first, even if that loses one of them."""
    is_sum = first.op in SUM_OPS
    later = [use.node for use in graph.chain(first, SUM_OPS if is_sum else SCALE_OPS)]
    kind = FLOATS.get(Tensor(first).dtype or 0)
    if not later or not kind or (own := _magnitude(first, graph)) is None:
        return
    for other in filter(None, (_magnitude(node, graph) for node in later)):
        if _sum_loses(own, other) if is_sum else _overflows(own, other, kind):
            yield from first.uses


def second_scale_of_convolution(scale: Node, graph: LoadedGraph) -> Iterator[Use]:
    """Regrouping leaves the loader stale shapes, on which it may abort as it scales the filter."""
    (node, _), factors = graph.unscaled(Tensor(scale))
    is_convolution = node.op in ("Conv2D", "Conv3D")
    if len(factors) == 2 and is_convolution and all(map(graph.is_constant, node.inputs[1:])):
        yield from node.uses


def doubled_in_branch(addition: Node, graph: LoadedGraph) -> Iterator[Use]:
    """`x + x` becomes `2 * x`. If x is a `Switch`'s true output, the 2 waits for its false one.

    The argument of a branch or a loop's body becomes such an output as the graph is loaded, and the
    terms of a longer sum are grouped by their shapes first.
    """
    edges = [Use(addition, slot) for slot in range(len(addition.inputs))]
    readings: defaultdict[Tensor, list[Use]] = defaultdict(list)
    for edge in itertools.islice(edges, _MAX_TERMS):
        node, port = term = graph.unreshaped(edge.tensor)
        if node.op in (*ADD_OPS, "AddN"):
            edges += [Use(node, slot) for slot in range(len(node.inputs[:_MAX_TERMS]))]
        elif (node.op in SWITCH_OPS and port) or node.op == "_Arg":
            readings[term].append(edge)
    for uses in readings.values():
        yield from uses[:-1]


def broadcasting_exponent(power: Node, graph: LoadedGraph) -> Iterator[Use]:
    """`Pow` becomes an op of its base alone, such as `Square`, though the exponent is larger."""
    base, exponent = power.inputs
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
        yield Use(power, 1)


def _magnitude(node: Node, graph: LoadedGraph) -> float | None:
    """The largest size of what the node adds, or multiplies by."""
    slot = graph.constant_slot(node)
    if slot is None:
        return None
    return _largest(graph.value(node.inputs[slot]), inverted=node.op == "RealDiv" and slot == 1)


def _largest(value: Array | None, *, inverted: bool = False) -> float | None:
    if value is None or value.dtype.kind != "f":
        return None
    sizes = abs(value.astype(np.float64))
    largest = float((1 / sizes if inverted else sizes).max(initial=0))
    return largest if 0 < largest < np.inf else None


def _sum_loses(first: float, second: float) -> bool:
    """Whether the second is an epsilon beside the first, or may undo the rounding that it does."""
    return min(second, abs(first - second)) < first * EPSILON_RATIO


def _overflows(first: float, second: float, kind: type[np.float32 | np.float64]) -> bool:
    return not float(np.finfo(kind).tiny) <= first * second <= float(np.finfo(kind).max)


def _channel_axis(node: Node) -> int:
    return 1 if node.attr("data_format") == b"NCHW" else -1
