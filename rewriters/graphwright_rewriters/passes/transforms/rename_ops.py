"""Renaming ops and attributes, for a runtime that knows them by other names."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from graphwright_rewriters.graph import Function, Node, attrs
from graphwright_rewriters.graph.ops import OpInfo
from graphwright_rewriters.passes.transforms._defaults import close_input
from graphwright_rewriters.rewriting import GraphPass, Rewriter, option

# No answer depends on these.
_HINTS = ("use_cudnn_on_gpu", "parallel_iterations", "swap_memory", "Placeholder.shape")


@dataclass(frozen=True)
class RemoveAttribute(GraphPass):
    """Remove an attribute, such as one that an older runtime does not know.

    It stays where the op needs it, and where it has a value other than its default. To remove one
    that only a newer version of an op has, rename the op first.
    """

    name = "remove_attribute"

    attribute_name: str = option("", "The attribute.")
    op_name: str = option("*", "Only from the nodes with this op.")

    def __post_init__(self) -> None:
        _require(self, "attribute_name")

    def apply(self, rewriter: Rewriter) -> None:
        for node in _holders(rewriter, self.op_name, self.attribute_name):
            if refusal := _need_for(node, self.attribute_name):
                rewriter.declined(node, refusal)
            else:
                del node.edit_attrs()[self.attribute_name]
                rewriter.changed("attributes removed")


@dataclass(frozen=True)
class RenameAttribute(GraphPass):
    """Give an attribute another name.

    It is declined where `remove_attribute` would be, unless the op also declares the new name. To
    follow an op to a version with other attributes, rename the op first.
    """

    name = "rename_attribute"
    is_unproven = True

    old_attribute_name: str = option("", "Its name now.")
    new_attribute_name: str = option("", "The name to give it.")
    op_name: str = option("*", "Only in the nodes with this op.")

    def __post_init__(self) -> None:
        _require(self, "old_attribute_name", "new_attribute_name")

    def apply(self, rewriter: Rewriter) -> None:
        old, new = self.old_attribute_name, self.new_attribute_name
        for node in _holders(rewriter, self.op_name, old):
            if new in node.proto.attr:
                rewriter.declined(node, f"it already has an attribute {new}")
            elif new not in node.attr_names and (refusal := _need_for(node, old)):
                rewriter.declined(node, refusal)
            else:
                stored = node.edit_attrs()
                stored[new].CopyFrom(stored[old])
                del stored[old]
                rewriter.changed("attributes renamed")


@dataclass(frozen=True)
class RenameOp(GraphPass):
    """Give every node with one op another, with the same inputs and attributes.

    It declines where the new op takes another number of inputs, or lacks an output that is read.
    Whether the two compute the same is left to verification. With an op that TensorFlow does not
    know, the result is written *not verified*.
    """

    name = "rename_op"
    is_unproven = True

    old_op_name: str = option("", "The op now.")
    new_op_name: str = option("", "The op to give them.")

    def __post_init__(self) -> None:
        _require(self, "old_op_name", "new_op_name")
        if {self.old_op_name, self.new_op_name} & {"_Arg", "_Retval"}:
            raise ValueError("_Arg and _Retval are parts of a function, and cannot be renamed")

    def apply(self, rewriter: Rewriter) -> None:
        op = rewriter.graph.op(self.new_op_name)
        for scope in rewriter.scopes if self.old_op_name != self.new_op_name else ():
            for node in scope.with_op(self.old_op_name):
                refusal = _misfit(node, self.new_op_name, op)
                if refusal := refusal or (close_input(node) if op else None):
                    rewriter.declined(node, refusal)
                else:
                    rewriter.redefine(node, self.new_op_name, node.inputs, copy(node.proto).attr)
                    rewriter.changed("ops renamed")
        if op is None:
            rewriter.graph.context.foreign_ops.add(self.new_op_name)


def _require(step: GraphPass, *names: str) -> None:
    if missing := [name for name in names if not getattr(step, name)]:
        raise ValueError(f"give {' and '.join(missing)}")


def _holders(rewriter: Rewriter, op: str, attribute: str) -> Iterator[Node]:
    for scope in rewriter.scopes:
        for node in scope if op == "*" else scope.with_op(op):
            if attribute in node.proto.attr and node.op != "_Arg":
                yield node


def _need_for(node: Node, name: str) -> str | None:
    op = node.scope.graph.op(node.op)
    if op is None or name not in op.kinds:
        return None
    if name not in op.defaults:
        return f"{node.op} needs its attribute {name}"
    if node.attr(name) != op.defaults[name] and {name, f"{node.op}.{name}"}.isdisjoint(_HINTS):
        return f"its {name} is not the default, so the answers could change"
    return None


def _misfit(node: Node, name: str, op: OpInfo | None) -> str | None:
    scope = node.scope
    fetched = (tensor for tensor in scope.graph.outputs if tensor.node is node and tensor.port)
    ports = {tensor.port for tensor in (*(use.tensor for use in node.uses), *fetched)}
    if op is None:
        is_spelled_by_op = isinstance(scope, Function) and any(port >= 0 for port in ports)
        return (
            f"a function names outputs by their op, and {name} is not known"
            if is_spelled_by_op
            else None
        )
    inputs, outputs = (
        attrs.count_of(arguments, node.proto, op.definition)
        for arguments in (op.definition.input_arg, op.definition.output_arg)
    )
    if inputs != len(node.inputs):
        return f"{name} does not take its {len(node.inputs)} inputs"
    for port in ports:
        spelling = scope.opaque_outputs[port] if port < 0 and isinstance(scope, Function) else None
        if spelling not in op.output_names if spelling else port >= (outputs or 0):
            return f"{name} lacks an output that is read"
    return None
