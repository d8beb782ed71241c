"""Making the tensors that carried a handle carry a value, through calls, branches and loops."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from graphwright_rewriters.graph import Function, Node, Tensor, Use
from graphwright_rewriters.graph.calls import calls_of
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto
from graphwright_rewriters.rewriting import Builder, Rewriter

# These describe handles, and would be wrong for the values that take their place.
_STALE_ATTRS = (
    *("_output_shapes", "_input_shapes", "_read_only_resource_inputs"),
    *("_handle_dtypes", "_handle_shapes", "api_implements"),
)


def retype(
    tensors: Collection[Tensor], dtype: int, shape: Shape | None, rewriter: Rewriter
) -> None:
    """The caller replaces the ops that make the handle and those that use it."""
    uses = [use for tensor in tensors for use in tensor.uses]
    for tensor in tensors:
        _retype_output(tensor, dtype, shape, rewriter)
    for use in uses:
        _retype_input(use, dtype)


def _forget_handles(owner: Node | Function) -> None:
    for name in _STALE_ATTRS:
        owner.proto.attr.pop(name, None)
    if isinstance(owner, Node):
        owner.proto.ClearField("experimental_type")


def _retype_output(tensor: Tensor, dtype: int, shape: Shape | None, rewriter: Rewriter) -> None:
    node, port = tensor
    scope, attrs = node.scope, node.edit_attrs()
    _forget_handles(node)
    if isinstance(scope, Function) and node.op == "_Arg":
        index = scope.arguments.index(node)
        _retype_signature(scope, scope.proto.signature.input_arg[index], dtype)
        scope.proto.arg_attr.pop(index, None)
        scope.proto.resource_arg_unique_id.pop(index, None)
        attrs["_output_shapes"].list.shape.append(shape_to_proto(shape))
    if node.op.startswith("Ref"):
        plain = Builder.like(node, *node.inputs)
        plain.op = node.op.removeprefix("Ref")
        rewriter.replace(node, plain)
    if (
        types := attrs.get("Tout") or attrs.get("T")
    ) is not None and node.op not in scope.graph.functions:
        if types.HasField("list"):
            types.list.type[port] = dtype
        else:
            types.type = dtype
    if (shapes := attrs.get("output_shapes")) is not None and port < len(shapes.list.shape):
        shapes.list.shape[port].CopyFrom(shape_to_proto(shape))


def _retype_input(use: Use, dtype: int) -> None:
    node, slot = use
    if isinstance(node.scope, Function) and node is node.scope.results:
        _retype_signature(node.scope, node.scope.proto.signature.output_arg[slot], dtype)
    elif (call := calls_of(node)) and "Tin" in node.proto.attr:
        node.edit_attrs()["Tin"].list.type[slot - len(node.inputs) + len(call.arguments)] = dtype
        node.proto.attr.pop("_read_only_resource_inputs", None)


def _retype_signature(function: Function, argument: Any, dtype: int) -> None:
    argument.type = dtype
    argument.ClearField("handle_data")
    argument.ClearField("experimental_full_type")
    _forget_handles(function)
