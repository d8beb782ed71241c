"""Small transposes, kept on one thread.

The loader gives oneDNN every transpose of floats, and none of the same bits as integers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_INT32
from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.rewriting import Builder, New
from graphwright_rewriters.rewriting.patterns import constant, op

ROW_TRANSPOSE = op(
    "Transpose",
    "x",
    constant("order", lambda order: order.size and order.argmax() == order.size - 1),
)


def as_integers(transpose: Node) -> New:
    build, (data, order) = Builder(transpose), transpose.inputs
    moved = build.like(transpose, build.op("Bitcast", data, type=DT_INT32), order)
    return build.op("Bitcast", moved, type=DT_FLOAT)


def would_hide_gradient(transposes: Collection[Node], scope: Scope) -> bool:
    """Whether, with these as integers, a gradient would come out wrong instead of failing.

    TensorFlow takes the gradient of a `Bitcast` for 0, and refuses one through oneDNN's kernels.
    """

    def after(nodes: Iterable[Node], skipped: Collection[Node] = ()) -> dict[Node, None]:
        return reach(nodes, lambda node: (n for n in _float_readers(node) if n not in skipped))

    for source in scope.with_op(*PLACEHOLDER_OPS, "_Arg"):
        cut = after(node for node in after([source]) if node in transposes)
        kernels = (node for node in after([source], transposes) if node.op.startswith("_Mkl"))
        refused = after(kernels, transposes)
        if any(_is_float_result(node) and node not in refused for node in cut):
            return True
    return False


def _float_readers(node: Node) -> Iterator[Node]:
    return (use.node for use in node.uses if _is_float(use.tensor))


def _is_float_result(node: Node) -> bool:
    is_result = node in node.scope.pinned or not node.uses
    return is_result and (node.op == "_Retval" or any(map(_is_float, node.outputs)))


def _is_float(tensor: Tensor) -> bool:
    return not tensor.dtype or bool(as_dtype(tensor.dtype).is_floating)
