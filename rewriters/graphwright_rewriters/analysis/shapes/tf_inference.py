"""TensorFlow's own inference for one node, in a graph that holds nothing else."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_VARIANT

from graphwright_rewriters.analysis.shapes.rules import Sizes, whole
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET, is_handle
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.allowlist import is_allowed
from graphwright_rewriters.isolation.sanitize import SanitizedGraph
from graphwright_rewriters.isolation.session import Imported, RunError

# No shape depends on the values of a larger constant.
MAX_CONSTANT_ELEMENTS = 1024
_MAX_FLOAT_ELEMENTS = 4
_MAX_HANDLE_NODES = 16
# These only tell one resource or frame from another.
_NAMING_ATTRS = ("shared_name", "container", "debug_name", "tensor_array_name")


class Operand(NamedTuple):
    shape: Shape | None
    value: Array | Sizes | None


Operands = Callable[[Tensor], Operand]


class TensorFlowInference:
    """Shows TensorFlow a node with stand-ins for its inputs. Equal questions are asked once."""

    def __init__(self, graph: Graph) -> None:
        self._producer = graph.proto.versions.producer
        self._answers: dict[Hashable, Sequence[Shape | None] | None] = {}

    def shapes(
        self, node: Node, operand: Operands, is_transparent: Callable[[Node], bool]
    ) -> Sequence[Shape | None] | None:
        """None if TensorFlow rejects the node, or may not be shown it.

        What a handle refers to has a shape too, so the nodes that it comes through are shown as
        well, as far as they are transparent.
        """
        if not node.is_well_formed or not is_allowed(node):
            return None
        graph_def, names = GraphDef(versions={"producer": self._producer}), dict[Node, str]()
        for member in reversed(_with_handles(node, is_transparent)):
            inputs = [
                f"{names[t.node]}:{t.port}"
                if t.node in names
                else _stand_in(t, operand(t), graph_def)
                for t in member.inputs
            ]
            names[member] = _add(graph_def, member.op, inputs)
            copied = graph_def.node[-1].attr
            for key, value in member.proto.attr.items():
                if key[:1] != "_" and key not in _NAMING_ATTRS:
                    copied[key].CopyFrom(value)
        question = graph_def.SerializeToString(deterministic=True)
        if question not in self._answers:
            self._answers[question] = _ask(graph_def, names[node], node)
        return self._answers[question]

    def shapes_of_call(
        self, call: Node, operand: Operands, forbidden: Collection[Node]
    ) -> Sequence[Shape | None]:
        """TensorFlow looks into the function of a call that has the function's name for its op."""
        stand_ins = {tensor: operand(tensor).shape for tensor in call.inputs}
        question = call.op, *(call.input_dtypes or ()), *map(stand_ins.get, call.inputs)
        if question not in self._answers:
            sanitized = SanitizedGraph(call.scope.graph, [call], forbidden, stand_ins)
            self._answers[question] = _ask(sanitized.graph_def, sanitized.protos[call].name, call)
        return self._answers[question] or ()


def _with_handles(root: Node, is_transparent: Callable[[Node], bool]) -> list[Node]:
    """The node, and then the nodes that its handles come through, the nearest first."""
    members = [root]
    for node in members:
        for tensor in node.inputs:
            source, dtype = tensor.node, tensor.dtype or 0
            if (
                (is_handle(dtype) or dtype == DT_VARIANT)
                and len(members) < _MAX_HANDLE_NODES
                and source not in members
                and source.op != "Const"
                and is_transparent(source)
                and source.is_well_formed
                and is_allowed(source)
            ):
                members.append(source)
    return members


def _stand_in(tensor: Tensor, operand: Operand, graph_def: GraphDef) -> str:
    shape, value = operand
    dtype = (tensor.dtype or DT_FLOAT) % REF_OFFSET
    if isinstance(value, tuple) and shape is not None:
        if None not in value:
            return _constant(graph_def, np.array(value).reshape(whole(shape)), dtype)
        if len(shape) == 1:
            return _partly_known(graph_def, value, dtype)
    elif isinstance(value, np.ndarray):
        most = _MAX_FLOAT_ELEMENTS if dtype == DT_FLOAT else MAX_CONSTANT_ELEMENTS
        if value.size <= most and value.dtype.kind in "biuf":
            return _constant(graph_def, value, dtype)
    return _placeholder(graph_def, shape, dtype)


def _ask(graph_def: GraphDef, name: str, node: Node) -> Sequence[Shape | None] | None:
    try:
        imported = Imported(graph_def)
    except RunError:
        return None
    return [imported.shape((name, port)) for _, port in node.outputs]


def _add(graph_def: GraphDef, op: str, inputs: Sequence[str] = (), **attrs: object) -> str:
    name = f"n{len(graph_def.node)}"
    graph_def.node.add(name=name, op=op, input=inputs, attr=attrs)
    return name


def _constant(graph_def: GraphDef, value: Array, dtype: int) -> str:
    kind = tf.as_dtype(dtype).as_numpy_dtype
    content = np.asarray(value, kind).tobytes()
    stored = {
        "dtype": dtype,
        "tensor_shape": shape_to_proto(value.shape),
        "tensor_content": content,
    }
    return _add(graph_def, "Const", dtype={"type": dtype}, value={"tensor": stored})


def _placeholder(graph_def: GraphDef, shape: Shape | None, dtype: int) -> str:
    # Unlike `Placeholder`, this op takes an empty shape for a scalar in a graph of any age.
    is_legacy_scalar = shape == () and graph_def.versions.producer < 23
    op = "PlaceholderV2" if is_legacy_scalar else "Placeholder"
    return _add(graph_def, op, dtype={"type": dtype}, shape={"shape": shape_to_proto(shape)})


def _partly_known(graph_def: GraphDef, sizes: Sizes, dtype: int) -> str:
    parts = [
        _placeholder(graph_def, (), dtype)
        if n is None
        else _constant(graph_def, np.array(n), dtype)
        for n in sizes
    ]
    return _add(graph_def, "Pack", parts, T={"type": dtype}, N={"i": len(parts)})
