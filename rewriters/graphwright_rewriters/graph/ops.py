"""What an op's definition says, in a form that is quick to ask once for every node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.traits import IN_PLACE_OPS, Effect, effect_of

_KINDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}
_MAX_REMEMBERED_TYPES = 64

_custom_op_finders: list[Callable[[str], bytes | None]] = []


def find_custom_ops_with(finder: Callable[[str], bytes | None]) -> None:
    """Ask this for the serialized `OpDef` of each op that the process has not registered."""
    _custom_op_finders.append(finder)


def find_op(name: str) -> OpInfo | None:
    """The registered or custom op of this name."""
    if op_def_registry.get(name):
        return _registered(name)
    found = filter(None, (finder(name) for finder in _custom_op_finders))
    return next((OpInfo(OpDef.FromString(content), is_function=False) for content in found), None)


@functools.cache
def _registered(name: str) -> OpInfo:
    return OpInfo(op_def_registry.get(name), is_function=False)


class Types(NamedTuple):
    """The `DataType` of each input and output of a node. None where that is not known."""

    inputs: Sequence[int] | None = None
    outputs: Sequence[int] | None = None
    gives_handle: bool = False
    """Whether an output is a resource or a reference."""


class OpInfo:
    """A registered op, or a function's signature."""

    def __init__(self, definition: OpDef, *, is_function: bool) -> None:
        self.definition, self.is_function = definition, is_function
        self.is_pure = not (
            is_function
            or definition.is_stateful
            or effect_of(definition.name) != Effect.PURE
            or definition.name in IN_PLACE_OPS
        )
        """Whether a node with it may be dropped, repeated or moved."""
        self.kinds = {attr.name: _field_for(attr.type) for attr in definition.attr}
        """The field of `AttrValue` that holds each attribute."""
        self.defaults = {
            attr.name: attrs.unwrap(attr.default_value, self.kinds[attr.name])
            for attr in definition.attr
            if attr.HasField("default_value")
        }
        arguments = (*definition.input_arg, *definition.output_arg)
        named = (n for a in arguments for n in (a.type_attr, a.type_list_attr, a.number_attr))
        self._typing_attrs = tuple(dict.fromkeys(filter(None, named)))
        self._has_lists = any(a.type_list_attr or a.number_attr for a in arguments)
        self._types: dict[Hashable, Types] = {}
        self.input_attrs = [
            (arg.type_attr, arg.number_attr, arg.type_list_attr) for arg in definition.input_arg
        ]
        """The attributes that give each argument's type, its length, and its list of types."""
        outputs = definition.output_arg
        has_fixed_outputs = not any(a.type_list_attr or a.number_attr for a in outputs)
        self.output_names = [f"{a.name}:0" for a in outputs] if has_fixed_outputs else []
        """How a function body names each port, unless attributes decide that."""

    def types_at(self, proto: NodeDef) -> Types:
        """Most nodes of an op agree on the attributes that decide their types, so they share."""
        stored = proto.attr
        names = self._typing_attrs
        key: Hashable
        if len(names) == 1 and not self._has_lists:
            key = stored[names[0]].type if names[0] in stored else None
        elif self._has_lists:
            key = tuple([stored[n].SerializeToString() if n in stored else None for n in names])
        else:
            key = tuple([stored[n].type if n in stored else None for n in names])
        if (types := self._types.get(key)) is None:
            if len(self._types) >= _MAX_REMEMBERED_TYPES:
                self._types.clear()
            types = self._types[key] = types_of(proto, self.definition)
        return types


def _field_for(attr_type: str) -> str:
    element = attr_type.removeprefix("list(").removesuffix(")")
    field = _KINDS.get(element, element)
    return field if element == attr_type else f"list.{field}"


def types_of(proto: NodeDef, definition: OpDef) -> Types:
    outputs = attrs.dtypes_of(definition.output_arg, proto, definition)
    inputs = attrs.dtypes_of(definition.input_arg, proto, definition)
    return Types(inputs, outputs, any(map(attrs.is_handle, outputs or ())))
