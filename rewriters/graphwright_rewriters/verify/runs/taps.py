"""Sees, and can replace, what an op is given, such as one that jumps: in loops and calls too."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.types_pb2 import DT_INT32
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.python.ops.script_ops import _py_funcs

from graphwright_rewriters.graph import Graph, Node, Tensor, Use
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.edits import add_node, copy_node, set_input
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.runtimes.reference import SessionRunner

# The least change in a float that one of these is given may change its result by a whole step.
_JUMPING_OPS = re.compile(
    r"(Arg(Max|Min)|(Approx|In)?TopK|Unique\w*|ListDiff|Where|(Lower|Upper)Bound|Bucketize"
    r"|(Less|Greater)(Equal)?|(Not|Approximate)?Equal|Sign|Floor|Ceil|Round|Rint|Cast|Bitcast|Range"
    r"|(Floor|Truncate)?Mod|(Floor|Truncate)Div|Angle|Atan2|HistogramFixedWidth|\w*Multinomial"
    r"|\w*NonMaxSuppression\w*|CropAndResize|CTC\w*Decoder|MaxPool\w*(Grad|Argmax)"
    r"|(Leaky)?Relu6?Grad|\w*[qQ]uant\w*|AsString|StringFormat|SerializeTensor|EncodeWav|\w*Summary"
    r")(V[1-5])?"
)
_MANTISSA_BITS = {
    dtype.as_datatype_enum: bits
    for dtype, bits in ((tf.bfloat16, 7), (tf.float16, 10), (tf.float32, 23), (tf.float64, 52))
}


class Jump(NamedTuple):
    """An op that jumps, as far as another graph can have the same one."""

    op: str
    constant: tuple[bool, ...]
    """Which of its float operands are constants."""


class Tap(NamedTuple):
    key: Hashable
    """What a listener knows it by."""
    uses: Sequence[Use]
    """Some inputs of one node."""


Listener = Callable[[Any, Sequence[Array]], Sequence[Array]]
"""Is shown a tap's key and operands each time that its op runs, and returns those that it gets."""


def jumps_in(graph: Graph) -> list[Tap]:
    """Their keys are `Jump`s."""
    found = {node: uses for node in _jumping_nodes(graph) if (uses := _tapped_uses(node))}
    return [
        Tap(Jump(node.op, tuple(use.tensor.node.op == "Const" for use in uses)), uses)
        for node, uses in found.items()
    ]


def has_jumps(executable: Executable) -> bool:
    with load_graph(executable.graph_def) as graph:
        return bool(jumps_in(graph))


class TappedRunner(SessionRunner):
    """The taps are calls into this module, and are added after sanitizing."""

    def __init__(
        self,
        executable: Executable,
        settings: ConfigProto,
        taps: Callable[[Graph], Sequence[Tap]] = jumps_in,
    ) -> None:
        self.listener: Listener | None = None
        # TensorFlow's own references to these are weak.
        self._callbacks: list[Callable[..., Sequence[Array]]] = []
        graph_def = GraphDef()
        graph_def.CopyFrom(executable.graph_def)
        with load_graph(graph_def) as graph:
            for tap in taps(graph):
                self._tap(*tap)
            store_graph(graph)
        super().__init__(replace(executable, graph_def=graph_def), settings)

    def _tap(self, key: Hashable, uses: Sequence[Use]) -> None:
        node, operands = uses[0].node, [use.tensor for use in uses]
        self._callbacks.append(
            lambda *values: list(self.listener(key, values) if self.listener else values)
        )
        dtypes = AttrValue(list={"type": [_dtype(tensor) for tensor in operands]})
        token = AttrValue(s=_py_funcs.insert(self._callbacks[-1]).encode())
        attrs = {"token": token, "Tin": dtypes, "Tout": dtypes}
        tap = add_node(node.scope, "PyFuncStateless", f"{node.name}/tap", operands, attrs)
        if node.op in ("TopK", "TopKV2", "ApproxTopK", "MaxPoolWithArgmax"):
            # The values that it picks do not jump, so an error in them must get through.
            untapped = Tensor(copy_node(node, f"{node.name}/values"))
            for use in Tensor(node).uses:
                set_input(use, untapped)
        for port, use in enumerate(uses):
            set_input(use, _shaped_like(Tensor(tap, port), operands[port]))


def _shaped_like(tapped: Tensor, original: Tensor) -> Tensor:
    """TensorFlow's optimizers must still know the shape, or they do otherwise, and some crash."""
    scope, name = tapped.node.scope, tapped.node.name
    dtype, int32 = AttrValue(type=_dtype(original)), AttrValue(type=DT_INT32)
    shape = add_node(scope, "Shape", f"{name}/shape", [original], {"T": dtype, "out_type": int32})
    operands = [tapped, Tensor(shape)]
    return Tensor(
        add_node(scope, "Reshape", f"{name}/shaped", operands, {"T": dtype, "Tshape": int32})
    )


def _jumping_nodes(graph: Graph) -> list[Node]:
    return [
        node
        for scope in graph.scopes()
        for node in scope.with_op(*filter(_JUMPING_OPS.fullmatch, scope.ops()))
        if node.op not in graph.functions
    ]


def _tapped_uses(node: Node) -> list[Use]:
    uses = [Use(node, slot) for slot, t in enumerate(node.inputs) if _dtype(t) in _MANTISSA_BITS]
    if node.op == "Cast" and uses:
        result = node.attr("DstT")
        is_complex = result in (tf.complex64, tf.complex128)
        is_exact = _MANTISSA_BITS.get(result, 0) >= _MANTISSA_BITS[_dtype(uses[0].tensor)]
        return [] if is_complex or is_exact else uses
    if node.op.endswith("Grad") and "Relu" in node.op:
        return uses[1:]  # The gradient itself is only passed on.
    return uses[:2] if node.op.startswith("MaxPool") else uses


def _dtype(tensor: Tensor) -> int:
    return (tensor.dtype or 0) % REF_OFFSET
