"""A copy of a graph with new names. It is built field by field, so what is not copied is gone."""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.reduce.public_data import MARKS

# They describe the user's machines, and their defaults work anywhere.
_SETTINGS = ("allowed_devices", "config", "config_proto", "executor_type", "output_stream")
_USUAL_ATTRS = ("T", "N", "dtype")
_SLOT = b"{}"


def numbering(prefix: str) -> Callable[[object], str]:
    """Gives each thing a name of its own, and the same one again."""
    numbers: dict[object, int] = {}
    return lambda thing: f"{prefix}{numbers.setdefault(thing, len(numbers))}"


def renamed(reference: str, names: Mapping[str, str]) -> str:
    name = reference.lstrip("^").partition(":")[0]
    return reference.replace(name, names.get(name, name), 1)


class RenamedGraph:
    """Nodes are named after their ops. Functions and ops that TensorFlow lacks are numbered."""

    def __init__(self, source: GraphDef) -> None:
        self._signatures = {f.signature.name: f.signature for f in source.library.function}
        self._function, self._custom_op = numbering("function_"), numbering("CustomOp")
        self._parameter, self._port = numbering("attr_"), numbering("result_")
        versions = {name: getattr(source.versions, name) for name in ("producer", "min_consumer")}
        self.graph_def = GraphDef(versions=versions)
        self.names = self._copy_nodes(source.node, self.graph_def.node, {})[0]
        """The new name of each node outside the functions."""
        for body in source.library.function:
            self._copy_function(body, self.graph_def.library.function.add())
        self.graph_def.DiscardUnknownFields()

    def _copy_function(self, old: Any, new: Any) -> None:
        signature = new.signature
        signature.name = self._function(old.signature.name)
        signature.is_stateful = old.signature.is_stateful
        arguments = {a.name: f"argument_{n}" for n, a in enumerate(old.signature.input_arg)}
        names, reference = self._copy_nodes(old.node_def, new.node_def, arguments)
        for argument in old.signature.input_arg:
            self._copy_argument(argument, signature.input_arg.add(name=arguments[argument.name]))
        for result in old.signature.output_arg:
            self._copy_argument(result, signature.output_arg.add(name=self._port(result.name)))
            new.ret[self._port(result.name)] = reference(old.ret[result.name])
        signature.control_output[:] = [names[name] for name in sorted(old.control_ret.values())]
        new.control_ret.update({name: name for name in signature.control_output})
        for attr in old.signature.attr:
            parameter = signature.attr.add(name=self._parameter(attr.name), type=attr.type)
            if attr.HasField("default_value"):
                self._copy_value(attr.default_value, parameter.default_value)
        new.resource_arg_unique_id.update(old.resource_arg_unique_id)
        self._copy_attrs("", old.attr, new.attr)
        for index in old.arg_attr:
            self._copy_attrs("", old.arg_attr[index].attr, new.arg_attr[index].attr)

    def _copy_argument(self, old: Any, new: Any) -> None:
        new.type, new.is_ref = old.type, old.is_ref
        for field in ("type_attr", "number_attr", "type_list_attr"):
            setattr(new, field, getattr(old, field) and self._parameter(getattr(old, field)))
        for handle in old.handle_data:
            _forget_names(new.handle_data.add(dtype=handle.dtype, shape=handle.shape).shape)

    def _copy_nodes(
        self, old: Any, new: Any, arguments: Mapping[str, str]
    ) -> tuple[dict[str, str], Callable[[str], str]]:
        """The new names, and what turns an input into the new one."""
        ops = {node.name: self._op(node.op) for node in old}
        names = {name: f"{op.strip('_').lower()}_{n}" for n, (name, op) in enumerate(ops.items())}
        names |= arguments
        foreign = {node.name for node in old if ops[node.name] != node.op}

        def reference(text: str) -> str:
            parts = text.split(":")  # In a function, the second is the name of the op's output.
            if parts[0] in foreign and parts[1:] and not parts[1].isdecimal():
                parts[1] = self._port(parts[1])
            return renamed(":".join(parts), names)

        for node in old:
            copy = new.add(name=names[node.name], op=ops[node.name])
            copy.input.extend(map(reference, node.input))
            self._copy_attrs(node.op, node.attr, copy.attr)
            _rewrite_formulas(copy)
        return names, reference

    def _op(self, op: str) -> str:
        if op in self._signatures:
            return self._function(op)
        return op if op_def_registry.get(op) else self._custom_op(op)

    def _copy_attrs(self, op: str, old: Any, new: Any) -> None:
        definition = self._signatures.get(op) or op_def_registry.get(op)
        declared: Collection[str] = (
            [a.name for a in definition.attr] if definition else _USUAL_ATTRS
        )
        for key in sorted(old):
            if key in declared and op in self._signatures:
                self._copy_value(old[key], new[self._parameter(key)])
            elif key in MARKS or (key in declared and key not in _SETTINGS):
                self._copy_value(old[key], new[key])

    def _copy_value(self, old: Any, new: Any) -> None:
        new.CopyFrom(old)
        if old.placeholder:
            new.placeholder = self._parameter(old.placeholder)
        for tensor in held(new, "tensor"):
            _forget_names(tensor.tensor_shape)
        for shape in held(new, "shape"):
            _forget_names(shape)
        for source, function in zip(held(old, "func"), held(new, "func"), strict=True):
            function.Clear()
            function.name = self._op(source.name)
            self._copy_attrs(source.name, source.attr, function.attr)


def held(value: Any, kind: str) -> list[Any]:
    """What an attribute holds of one kind, alone or in a list."""
    return [getattr(value, kind)] if value.HasField(kind) else list(getattr(value.list, kind))


def _forget_names(shape: Any) -> None:
    for dimension in shape.dim:
        dimension.name = ""


def _rewrite_formulas(node: Any) -> None:
    """Of these texts, only the form is structure."""
    attrs = node.attr
    if "template" in attrs:
        slot = attrs["placeholder"].s if "placeholder" in attrs else b"%s"
        attrs["template"].s = b" ".join([_SLOT] * attrs["template"].s.count(slot))
    if "template" in attrs or "placeholder" in attrs:
        attrs["placeholder"].s = _SLOT
    if "equation" in attrs:
        labels = bytes(sorted(set(re.sub(rb"[.,>\s-]", b"", attrs["equation"].s))))
        letters = (string.ascii_letters.encode() * len(labels))[: len(labels)]
        attrs["equation"].s = attrs["equation"].s.translate(bytes.maketrans(labels, letters))
