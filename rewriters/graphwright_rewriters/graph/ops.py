"""What an op's definition says, in a form that is quick to ask once for every node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.types_pb2 import DT_RESOURCE
from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.graph import attrs

_KINDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}

_custom_op_finders: list[Callable[[str], bytes | None]] = []


def find_custom_ops_with(finder: Callable[[str], bytes | None]) -> None:
    """Ask this for the serialized `OpDef` of each op that the process has not registered."""
    _custom_op_finders.append(finder)


def definition_of(op: str) -> OpDef | None:
    if definition := op_def_registry.get(op):
        return definition
    found = (finder(op) for finder in _custom_op_finders)
    return next(map(OpDef.FromString, filter(None, found)), None)


class Types(NamedTuple):
    """The `DataType` of each input and output of a node. None where that is not known."""

    inputs: Sequence[int] | None = None
    outputs: Sequence[int] | None = None
    gives_handle: bool = False
    """Whether an output is a resource or a reference."""


class Op:
    """A registered op, or a function's signature."""

    def __init__(self, definition: OpDef) -> None:
        self.definition = definition
        self.kinds = {attr.name: _field_for(attr.type) for attr in definition.attr}
        """The field of `AttrValue` that holds each attribute."""
        self.defaults = {
            attr.name: attr.default_value
            for attr in definition.attr
            if attr.HasField("default_value")
        }
        arguments = (*definition.input_arg, *definition.output_arg)
        named = (n for a in arguments for n in (a.type_attr, a.type_list_attr, a.number_attr))
        self._typing_attrs = tuple(dict.fromkeys(filter(None, named)))
        self._types: dict[tuple[bytes | None, ...], Types] = {}

    def types_at(self, proto: NodeDef) -> Types:
        """Most nodes of an op agree on the attributes that decide their types, so they share."""
        stored = proto.attr
        key = tuple(
            [stored[n].SerializeToString() if n in stored else None for n in self._typing_attrs]
        )
        if (types := self._types.get(key)) is None:
            types = self._types[key] = types_of(proto, self.definition)
        return types


def _field_for(attr_type: str) -> str:
    element = attr_type.removeprefix("list(").removesuffix(")")
    field = _KINDS.get(element, element)
    return field if element == attr_type else f"list.{field}"


def types_of(proto: NodeDef, definition: OpDef) -> Types:
    outputs = attrs.dtypes_of(definition.output_arg, proto, definition)
    return Types(
        attrs.dtypes_of(definition.input_arg, proto, definition),
        outputs,
        any(dtype == DT_RESOURCE or dtype > attrs.REF_OFFSET for dtype in outputs or ()),
    )
