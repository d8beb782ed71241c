"""Attributes of a `NodeDef`, and the argument types that they decide."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.types_pb2 import DT_RESOURCE

REF_OFFSET = 100
"""What TensorFlow adds to a `DataType` to make its reference type."""

# A list argument's length is a number in the file, so it must not be trusted with memory.
_MAX_LIST_LENGTH = 1 << 22
_SCALAR_KINDS = frozenset({"s", "i", "f", "b", "type"})


def is_handle(dtype: int) -> bool:
    """Whether a tensor of this dtype is a resource or a reference."""
    return bool(dtype == DT_RESOURCE or dtype > REF_OFFSET)


def lookup(proto: NodeDef, op_def: OpDef | None, name: str) -> AttrValue | None:
    """The node's attribute, or the op's default for it."""
    # Indexing a protobuf map with a missing key would add the key.
    value = proto.attr.get(name)
    if value is not None or op_def is None:
        return value
    for attr in op_def.attr:
        if attr.name == name and attr.HasField("default_value"):
            return attr.default_value
    return None


def unwrap(value: AttrValue, wanted: str | None = None) -> Any:
    """The Python value inside, or None if it is not in the wanted field, such as "i" or "list.i".

    Shapes, tensors and functions stay messages.
    """
    # A value that is neither zero nor empty is there, and asking whether it is takes longer.
    if wanted in _SCALAR_KINDS and (scalar := getattr(value, wanted)):
        return scalar
    if wanted == "list.i" and (numbers := value.list.i[:]):
        return numbers
    kind = value.WhichOneof("value")
    if kind != "list":
        return getattr(value, kind) if kind and wanted in (None, kind) else None
    found = []
    for field, items in value.list.ListFields():
        if wanted not in (None, f"list.{field.name}"):
            return None
        found += items[:]
    return found if found or (wanted or "list").startswith("list") else None


def length_of(arg: OpDef.ArgDef, proto: NodeDef, op_def: OpDef) -> int | None:
    """How many tensors an argument of the op stands for at this node, if that is known."""
    if arg.number_attr:
        number = lookup(proto, op_def, arg.number_attr)
        known = number is not None and number.HasField("i") and 0 <= number.i <= _MAX_LIST_LENGTH
        return int(number.i) if number is not None and known else None
    if arg.type_list_attr:
        types = lookup(proto, op_def, arg.type_list_attr)
        return None if types is None or types.placeholder else len(types.list.type)
    return 1


def count_of(args: Iterable[OpDef.ArgDef], proto: NodeDef, op_def: OpDef) -> int | None:
    """How many tensors the arguments stand for together, if that is known."""
    lengths = [length_of(arg, proto, op_def) for arg in args]
    return None if None in lengths else sum(filter(None, lengths))


def dtypes_of(args: Iterable[OpDef.ArgDef], proto: NodeDef, op_def: OpDef) -> list[int] | None:
    """The dtype of each tensor that the arguments stand for, if all are known."""
    dtypes: list[int] = []
    for arg in args:
        length = length_of(arg, proto, op_def)
        if length is None:
            return None
        offset = REF_OFFSET if arg.is_ref else 0
        named = lookup(proto, op_def, arg.type_list_attr or arg.type_attr)
        if arg.type_list_attr and named is not None:
            dtypes += [dtype + offset for dtype in named.list.type]
        elif dtype := arg.type or (named is not None and named.type):
            dtypes += [dtype + offset] * length
        else:
            return None
    return dtypes


def function_names(owner: Any) -> list[str]:
    """The functions that the attributes of a node or function name, at any depth."""
    names: list[str] = []
    pending = [owner]
    while pending:
        attributes = pending.pop().attr
        # A map's order varies from one process to the next.
        for key in sorted(attributes):
            value = attributes[key]
            kind = value.WhichOneof("value")
            if kind == "func" or kind == "list":
                found = [value.func] if kind == "func" else value.list.func
                names += [function.name for function in found]
                pending += found
    return names
