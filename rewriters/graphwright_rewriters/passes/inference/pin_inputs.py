from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import tensorflow as tf

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.interface import drop_input
from graphwright_rewriters.graph.literals import ADVICE, parse_literal
from graphwright_rewriters.graph.tensors import Shape, format_shape, merge_shapes
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.options import Check
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter, option
from graphwright_rewriters.support.phrases import did_you_mean


@dataclass(frozen=True)
class PinInputs(GraphPass):
    """Fix the value or the shape of an input, so that later passes can rely on it.

    `pin_inputs(is_training=false, shape="image=1,224,224,3") inference` removes the
    training branches and folds the shape arithmetic. A key that is not an option names an
    input, and either option may be repeated.

    An input with a fixed value becomes a constant, and is no longer an input. Write the value
    like `false`, `0.5` or `[1, 2]`. A single number fills the input's shape, which must then be
    known. In a shape, `?` or `-1` leaves a size as it is. Verification gives the original model
    the same values and shapes.
    """

    name = "pin_inputs"
    needs_guards = True
    ends_training = True
    collects_other_keys = "value"

    value: tuple[str, ...] = option((), "An input and its value, as `NAME=VALUE`.")
    shape: tuple[str, ...] = option((), "An input and its shape, as `NAME=1,224,224,3`.")

    def with_aliases(self, aliases: Mapping[str, Sequence[str]]) -> Self:
        def resolved(entries: tuple[str, ...]) -> tuple[str, ...]:
            parts = (entry.partition("=") for entry in entries)
            return tuple(
                f"{tensor}{equals}{rest}"
                for name, equals, rest in parts
                for tensor in aliases.get(name.strip()) or [name]
            )

        return replace(self, value=resolved(self.value), shape=resolved(self.shape))

    def assumptions(self) -> Check:
        return Check(hold=self._values(), shapes=self._shapes())

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        if not self.value and not self.shape:
            raise _invalid("Say what to fix, as in pin_inputs(is_training=false).")
        for name, shape in self._shapes().items():
            _pin_shape(_find(graph, name), shape, rewriter)
            rewriter.changed("shapes fixed")
        for name, text in self._values().items():
            _pin_value(_find(graph, name), text, rewriter)
            rewriter.changed("values fixed")

    def _values(self) -> dict[str, str]:
        return _by_name(self.value, 'value="is_training=false"')

    def _shapes(self) -> dict[str, Shape]:
        texts = _by_name(self.shape, 'shape="x=1,224,224,3"')
        return {name: _parse_shape(name, text) for name, text in texts.items()}


def _by_name(settings: tuple[str, ...], example: str) -> dict[str, str]:
    found = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        name = name.strip().removesuffix(":0")
        if not name or not equals:
            raise _invalid(f"{setting!r} does not name an input. Write it like {example}.")
        if name in found:
            raise _invalid(f"{name!r} is given twice. Remove one.")
        found[name] = text
    return found


def _parse_shape(name: str, text: str) -> Shape:
    try:
        return tensors.parse_shape(text)
    except ValueError:
        problem = f"The shape {text!r} of {name!r} does not parse. Write it like 1,?,3."
        raise _invalid(problem) from None


def _find(graph: Graph, name: str) -> Node:
    inputs = {tensor.name: tensor.node for tensor in graph.inputs}
    if name not in inputs:
        raise InvalidInputError(
            ErrorReason.UNKNOWN_INPUT,
            f"pin_inputs: {name!r} is not an input that the outputs need."
            f"{did_you_mean(name, inputs)} Name any other tensor with `inputs` first.",
        )
    if len(inputs[name].output_dtypes or ()) != 1:
        raise _invalid(f"{name!r} is not the only output of a known op, so it cannot be fixed.")
    return inputs[name]


def _declared_shape(node: Node) -> Shape | None:
    if node.op in PLACEHOLDER_OPS:
        return tensors.placeholder_shape(node.proto, node.scope.graph.proto.versions.producer)
    return Shapes.of(node.scope.graph)[Tensor(node)]


def _narrowed(node: Node, shape: Shape) -> Shape:
    declared = _declared_shape(node)
    merged = merge_shapes(declared, shape)
    if merged is None:
        raise _invalid(
            f"{format_shape(shape)} does not fit {node.name!r}, whose shape is "
            f"{format_shape(declared)}."
        )
    return merged


def _pin_shape(node: Node, shape: Shape, rewriter: Rewriter) -> None:
    if node.op not in PLACEHOLDER_OPS:
        raise _invalid(f"{node.name!r} is not a placeholder. Run prune first, to make it one.")
    shape = _narrowed(node, shape)
    for default in node.inputs:
        if merge_shapes(Shapes.of(node.scope.graph)[default], shape) is None:
            raise _invalid(f"The default value of {node.name!r} is not {format_shape(shape)}.")
    rewriter.declare_shape(node, shape)


def _pin_value(node: Node, text: str, rewriter: Rewriter) -> None:
    tensor = Tensor(node)
    dtype = tensor.dtype or 0
    if dtype > REF_OFFSET:
        raise _invalid(f"{node.name!r} is a variable. Use freeze to make it a constant.")
    value = _parse_value(node, text, tensors.dtype_name(dtype))
    shape = _narrowed(node, value.shape) if value.ndim else _declared_shape(node) or ()
    if None in shape:
        raise _invalid(
            f"One value cannot fill {node.name!r}, whose shape is {format_shape(shape)}. "
            "Fix its shape too."
        )
    proto = tf.make_tensor_proto(value, dtype)
    # A tensor that is given one value repeats it.
    proto.tensor_shape.CopyFrom(tensors.shape_to_proto(shape))
    rewriter.reset(node, Builder(node).op("Const", dtype=dtype, value=proto))
    drop_input(tensor)


def _parse_value(node: Node, text: str, dtype: str) -> Array:
    try:
        return _parse_strings(text) if dtype == "string" else _parse_numbers(text, dtype)
    except (ValueError, TypeError, OverflowError):
        raise _invalid(
            f"{text!r} is not a value for {node.name!r}, whose dtype is {dtype or 'unknown'}. "
            + ADVICE
        ) from None


def _parse_strings(text: str) -> Array:
    strings = parse_literal(text, is_text=True, is_float=False)
    return np.asarray(np.strings.encode(strings)).astype(object)


def _parse_numbers(text: str, dtype_name: str) -> Array:
    dtype = tf.as_dtype(dtype_name)
    rounds = dtype.is_floating or dtype.is_complex
    if not (rounds or dtype.is_integer or dtype.is_bool):
        raise TypeError(dtype_name)
    given = parse_literal(text, is_text=False, is_float=rounds)
    if given.dtype.kind not in "biuf":
        raise TypeError(given.dtype)
    value: Array = given.astype(dtype.as_numpy_dtype)
    if not rounds and not np.array_equal(value, given):
        raise ValueError(text)
    return value


def _invalid(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_OPTION, f"pin_inputs: {message}")
