"""Turning what a `Builder` described into nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any

from google.protobuf.message import Message
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.graph import Node, Scope, Tensor, edits
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.ops import OpInfo
from graphwright_rewriters.graph.tensors import recorded_shapes, shape_to_proto
from graphwright_rewriters.graph.values import write_constant
from graphwright_rewriters.rewriting.builder import New, NewOutput, Value

_KINDS = {bool: "b", int: "i", float: "f", str: "s", bytes: "s"}


def unmade(values: Iterable[Value]) -> tuple[list[New], dict[Tensor, None]]:
    """The nodes to make for these values, each after its inputs, and the tensors that they read."""
    order: dict[New, None] = {}
    read: dict[Tensor, None] = {}
    pending = [(value, False) for value in values][::-1]
    while pending:
        value, has_inputs = pending.pop()
        new = unmade_node(value)
        if new is None:
            read[tensor_of(value)] = None
        elif has_inputs or not new.inputs:
            order[new] = None
        elif new not in order:
            pending += [(new, True), *[(source, False) for source in reversed(new.inputs)]]
    return list(order), read


def unmade_node(value: Value) -> New | None:
    if isinstance(value, Tensor):
        return None
    new = value.new if isinstance(value, NewOutput) else value
    return None if new.node else new


def tensor_of(value: Value) -> Tensor:
    """What a value is in the graph, once it has been made."""
    if isinstance(value, Tensor):
        return value
    new, port = value if isinstance(value, NewOutput) else (value, 0)
    assert new.node
    return Tensor(new.node, port)


def make(new: New, scope: Scope, controls: Iterable[Node]) -> Node:
    """Add a node whose inputs have been made."""
    inputs = list(map(tensor_of, new.inputs))
    if new.like is None:
        node = edits.add_node(scope, new.op, new.name, inputs, controls=controls, device=new.device)
        return _define(node, new)
    node = edits.copy_node(new.like, new.name, scope)
    node.proto.device = new.device
    node.proto.ClearField("experimental_debug_info")
    if "_output_shapes" in node.proto.attr:
        del node.proto.attr["_output_shapes"]
    if new.like.scope is not scope:  # It names nodes of the other scope.
        node.proto.attr.pop("_class", None)
    edits.set_inputs(node, inputs)
    for source in controls:
        edits.add_control(node, source)
    return _define(node, new)


def make_in_place_of(node: Node, new: New) -> Node:
    """Make it under the name of a node, whose device, users and control inputs it takes."""
    inputs = list(map(tensor_of, new.inputs))
    if new.like is node and new.op == node.op:
        edits.set_inputs(node, inputs)
        return _define(node, new)
    # The attributes are copied first, in case they are the node's own.
    model = copy(new.like.proto).attr.items() if new.like else ()
    attrs = {key: value for key, value in model if key[:1] != "_" or key == "_kernel"}
    stored = node.proto.attr
    if "_kernel" in stored:  # A label belongs to its op.
        del stored["_kernel"]
    edits.redefine(node, new.op, inputs, attrs)
    _define(node, new)
    if recorded_shapes(node.proto):
        del stored["_output_shapes"].list.shape[len(node.output_dtypes or ()) :]
    return node


def _define(node: Node, new: New) -> Node:
    new.node = node
    if new.value is not None:
        write_constant(node, new.value, new.attrs["dtype"])
        new.value = None
    else:
        op, dtypes = node.scope.graph.op(new.op), [tensor.dtype or 0 for tensor in node.inputs]
        is_typed = new.like and dtypes == node.input_dtypes
        attrs = new.attrs if not op or is_typed else _derived_attrs(op, dtypes) | new.attrs
        stored = node.edit_attrs() if attrs else {}
        for name, value in attrs.items():
            _write(stored[name], op.kinds.get(name) if op else None, value)
    for source in new.controls:
        edits.add_control(node, source)
    return node


def _derived_attrs(op: OpInfo, inputs: Sequence[int]) -> dict[str, Any]:
    """The types and lengths that the inputs decide. The first list takes all the spare ones."""
    dtypes = [dtype % REF_OFFSET for dtype in inputs]
    attrs: dict[str, Any] = {}
    spare = len(inputs) - sum(not (number or types) for _, number, types in op.input_attrs)
    for type_attr, number_attr, list_attr in op.input_attrs:
        count, spare = (spare, 0) if number_attr or list_attr else (1, spare)
        own, dtypes = dtypes[:count], dtypes[count:]
        if own and number_attr:
            attrs[number_attr] = count
        if own and list_attr and all(own):
            attrs[list_attr] = own
        elif type_attr and any(own):
            attrs[type_attr] = max(own)
    return attrs


def _write(stored: AttrValue, kind: str | None, value: Any) -> None:
    if isinstance(value, AttrValue):
        stored.CopyFrom(value)
        return
    kind = kind or _KINDS[type(value)]
    if kind.startswith("list."):
        stored.CopyFrom(AttrValue(list={kind[5:]: [_stored(kind[5:], item) for item in value]}))
    elif isinstance(value := _stored(kind, value), Message):
        getattr(stored, kind).CopyFrom(value)
        getattr(stored, kind).SetInParent()
    else:
        setattr(stored, kind, value)


def _stored(kind: str, value: Any) -> Any:
    if kind == "shape":
        return shape_to_proto(value)
    return value.encode() if isinstance(value, str) else value
