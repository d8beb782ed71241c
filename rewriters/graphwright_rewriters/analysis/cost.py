"""A cost model: a rough cost for each op, in elements handled."""

from __future__ import annotations

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Node, Tensor, traits
from graphwright_rewriters.graph.tensors import element_count

# These hand on a buffer or look at a shape, whatever the size of the tensor.
_TRIVIAL_OPS = (
    traits.ALIASING_OPS
    | traits.MEASURING_OPS
    | traits.PLACEHOLDER_OPS
    | traits.VARIABLE_OPS
    | {"Const", "_Arg", "_Retval", "NoOp", "LoopCond", "ReadVariableOp"}
)
# A matrix kernel does about this many multiplications in the time of one elementwise step.
_PRODUCTS_A_STEP = 8


def op_cost(node: Node, shapes: Shapes) -> int | None:
    """At least 1. None for a call, an unknown op, or one whose shapes are not known."""
    if node.op in _TRIVIAL_OPS:
        return 1
    if node.op_def is None or node.called_functions():
        return None
    output = element_count(shapes[Tensor(node)]) if node.output_dtypes else 0
    if output is None:
        return None
    if node.op.startswith(("Gather", "ResourceGather", "Slice", "StridedSlice")):
        return max(1, output)
    sizes = [element_count(shapes[tensor]) for tensor in node.inputs]
    if None in sizes:
        return None
    products = output * _products_an_output(node, shapes) // _PRODUCTS_A_STEP
    return max(1, output, products, sum(filter(None, sizes)))


def _products_an_output(node: Node, shapes: Shapes) -> int:
    weights = (len(node.inputs) > 1 and shapes[node.inputs[1]]) or ()
    if len(weights) < 2:
        return 0
    if "MatMul" in node.op:
        return weights[-1 if node.attr("transpose_b") or node.attr("adj_y") else -2] or 0
    if node.op in ("Conv2D", "Conv3D"):
        return element_count(weights[:-1]) or 0
    return (element_count(weights[:2]) or 0) if node.op == "DepthwiseConv2dNative" else 0
