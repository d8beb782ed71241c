"""Whether a graph computes in half precision, as a Keras model with a mixed policy does."""

from __future__ import annotations

from collections.abc import Iterable

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_HALF

from graphwright_rewriters.graph import Node, traits

HALF_DTYPES = (DT_BFLOAT16, DT_HALF)
"""The coarser first."""

_HOLDING_OPS = (
    traits.PLACEHOLDER_OPS
    | traits.IDENTITY_OPS
    | traits.FUNCTIONAL_OPS
    | traits.FLOW_OPS
    | {"Cast", "Const", "ReadVariableOp", "_Arg"}
)


def half_precision(nodes: Iterable[Node]) -> int | None:
    """The coarsest such dtype that an op computes. Values that are only stored in one are exact."""
    ops = (node for node in nodes if node.op not in _HOLDING_OPS)
    given = {dtype for node in ops for dtype in node.output_dtypes or ()}
    return next((dtype for dtype in HALF_DTYPES if dtype in given), None)
