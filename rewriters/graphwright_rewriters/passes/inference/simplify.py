from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_rewriters.graph import Graph, Node, Tensor, edits
from graphwright_rewriters.graph.tensors import (
    Shape,
    as_reshape_argument,
    dtype_name,
    element_count,
)
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes._facts import (
    RESHAPE_OPS,
    Facts,
    op_attributes,
    replace,
)
from graphwright_rewriters.passes.base import GraphPass, Log
from graphwright_rewriters.passes.inference._reshapes import may_hold_zero_and_wildcard

_MAX_INT32 = 2**31 - 1
# For each dtype, those that hold every one of its values.
_WIDER = {
    "bool": ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
    "uint8": ("uint16", "int16", "int32", "int64", "float16", "float32", "float64"),
    "int8": ("int16", "int32", "int64", "float16", "float32", "float64"),
    "uint16": ("int32", "int64", "float32", "float64"),
    "int16": ("int32", "int64", "float32", "float64"),
    "int32": ("int64", "float64"),
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}


@dataclass(frozen=True)
class Simplify(GraphPass):
    """Shorten reshapes, transposes, casts and pads, without changing any value.

    - One that does nothing becomes an `Identity`, for `remove_identities` to take away.
    - A chain of reshapes, of transposes or of zero pads becomes one op. Two reshapes stay if the
      second may be asked for both 0 and -1, since an empty tensor would get another shape.
    - A cast to a wider dtype and back goes. One through a narrower dtype stays.
    - A computed shape in which only one size is unknown becomes a constant with -1.
    - A zero `Pad` before a convolution goes, where it adds just what `SAME` padding does.
    """

    name = "simplify"
    keeps_shapes = True

    def run(self, graph: Graph, log: Log) -> None:
        for facts in Facts.of_scopes(graph):
            rules = _Simplifier(facts, log).rules()
            for node in facts.order:
                if node.op in rules and facts.is_plain(node):
                    rules[node.op](node)


class _Simplifier:
    def __init__(self, facts: Facts, log: Log) -> None:
        self._facts = facts
        self._log = log

    def rules(self) -> dict[str, Callable[[Node], None]]:
        return {
            "Transpose": self._transpose,
            "Cast": self._cast,
            **dict.fromkeys(RESHAPE_OPS, self._reshape),
            **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), self._pad),
            **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative"), self._convolution),
        }

    def _reshape(self, node: Node) -> None:
        facts = self._facts
        inner = self._inner(node, *RESHAPE_OPS)
        sizes = as_reshape_argument(facts.shape(Tensor(node)))
        source = (inner or node).inputs[0]
        if sizes is not None and as_reshape_argument(facts.shape(source)) == sizes:
            self._become_identity(node, inner, "reshapes removed")
        elif sizes is not None and (
            not facts.constant_path(node.inputs[1])
            if node.op == "Reshape"
            else inner and facts.is_private(inner)
        ):
            attributes = {"T": AttrValue(type=node.attr("T")), "Tshape": AttrValue(type=DT_INT32)}
            self._become(node, inner, "Reshape", np.array(sizes), attributes)
            self._log.changed("reshapes given a constant shape")
        elif inner and node.op == "Reshape":
            if inner.op == "Reshape" and self._may_depend_on_input(node, source):
                self._log.declined(node, "if its input is empty, that shape decides what -1 means")
                return
            inputs = [source, node.inputs[1]]
            replace(node, "Reshape", inputs, op_attributes(node), self._waits_of(inner))
            self._log.changed("reshapes joined")

    def _may_depend_on_input(self, reshape: Node, source: Tensor) -> bool:
        facts = self._facts
        return not element_count(facts.shape(source)) and may_hold_zero_and_wildcard(
            reshape.inputs[1], facts.constant, facts.is_plain
        )

    def _transpose(self, node: Node) -> None:
        order = self._permutation(node)
        if order is None:
            return
        inner = self._inner(node, "Transpose")
        first = self._permutation(inner) if inner else None
        if first is not None and first.size == order.size:
            order = first[order]
        else:
            inner = None
        if (order == np.arange(order.size)).all():
            self._become_identity(node, inner, "transposes removed")
        elif inner:
            attributes = op_attributes(node) | {"Tperm": AttrValue(type=DT_INT32)}
            self._become(node, inner, "Transpose", order, attributes)
            self._log.changed("transposes joined")

    def _cast(self, node: Node) -> None:
        source, target = node.attr("SrcT"), node.attr("DstT")
        if source == target:
            self._become_identity(node, None, "casts removed")
        elif (inner := self._inner(node, "Cast")) and inner.attr("SrcT") == target:
            if dtype_name(source) in _WIDER.get(dtype_name(target), ()):
                self._become_identity(node, inner, "casts removed")
            else:
                self._log.declined(node, "the dtype in between does not hold every value")

    def _pad(self, node: Node) -> None:
        amounts = self._amounts(node)
        if amounts is None:
            return
        if not amounts.any():
            self._become_identity(node, None, "pads removed")
        elif node.op == "Pad" and (inner := self._inner(node, "Pad")):
            first = self._amounts(inner)
            if first is not None and first.shape == amounts.shape:
                attributes = op_attributes(node) | {"Tpaddings": AttrValue(type=DT_INT32)}
                self._become(node, inner, "Pad", first + amounts, attributes)
                self._log.changed("pads joined")

    def _convolution(self, node: Node) -> None:
        pad = self._inner(node, "Pad")
        if pad is None or node.attr("padding") != b"VALID":
            return
        amounts, weights = self._amounts(pad), self._facts.weights(node.inputs[1])
        # Kernels differ in whether they multiply their own padding, which shows with an infinity.
        if weights is None or weights.dtype.kind != "f" or not np.isfinite(weights).all():
            self._log.declined(pad, "the filter after it is not known to be finite")
        elif amounts is None or amounts.tolist() != _same_padding(
            node, self._facts.shape(pad.inputs[0]), weights.shape
        ):
            self._log.declined(pad, "it is not known to add just what SAME padding does")
        else:
            attributes = op_attributes(node) | {"padding": AttrValue(s=b"SAME")}
            replace(node, node.op, [pad.inputs[0], node.inputs[1]], attributes, self._waits_of(pad))
            self._log.changed("pads folded into convolutions")

    def _inner(self, node: Node, *ops: str) -> Node | None:
        """The op that gives the node its data, if the node may read that op's data instead."""
        inner = node.inputs[0].node
        if inner.op not in ops or not self._facts.is_plain(inner):
            return None
        return None if self._facts.may_change(inner.inputs[0]) else inner

    def _integers(self, tensor: Tensor) -> Array | None:
        value = self._facts.constant(tensor)
        return value if value is not None and value.dtype.kind == "i" else None

    def _permutation(self, node: Node) -> Array | None:
        order = self._integers(node.inputs[1])
        is_valid = order is not None and order.ndim == 1 and sorted(order) == [*range(order.size)]
        return order if is_valid else None

    def _amounts(self, pad: Node) -> Array | None:
        amounts = self._integers(pad.inputs[1])
        if amounts is None or amounts.shape[1:] != (2,):
            return None
        return amounts if ((amounts >= 0) & (amounts <= _MAX_INT32 // 2)).all() else None

    def _waits_of(self, node: Node | None) -> list[Node]:
        """What a node waits for, apart from its data."""
        return [*node.controls, *self._facts.waits(node.inputs[1:])] if node else []

    def _become_identity(self, node: Node, inner: Node | None, change: str) -> None:
        dtype = AttrValue(type=Tensor(node).dtype)
        waits = [*self._waits_of(inner), *self._waits_of(node)]
        replace(node, "Identity", (inner or node).inputs[:1], {"T": dtype}, waits)
        self._log.changed(change)

    def _become(
        self,
        node: Node,
        inner: Node | None,
        op: str,
        argument: Array,
        attributes: Mapping[str, AttrValue],
    ) -> None:
        """Make the node an op of the data and one new constant, skipping `inner`."""
        data = (inner or node).inputs[0]
        # With nothing else to wait for, the data is what keeps the constant in its loop.
        waits = [*self._waits_of(inner), *self._waits_of(node)] or self._facts.waits([data])
        value = argument.astype(np.int32)
        constant = edits.add_constant(node, f"{node.name}/argument", value, DT_INT32, waits)
        replace(node, op, [data, constant], attributes)


def _same_padding(
    convolution: Node, shape: Shape | None, filter_shape: tuple[int, ...]
) -> list[list[int]] | None:
    """What `SAME` adds before and after each axis, if that is known."""
    spatial = {b"NHWC": (1, 2), b"NCHW": (2, 3)}.get(convolution.attr("data_format"))
    strides, shape = convolution.attr("strides", []), (None,) * 4 if shape is None else shape
    if spatial is None or not len(shape) == len(strides) == len(filter_shape) == 4:
        return None
    # Not every kernel that reads `SAME` takes account of dilation.
    if convolution.attr("dilations") != [1] * 4:
        return None
    amounts = [[0, 0] for _ in shape]
    for axis, window in zip(spatial, filter_shape, strict=False):
        size, stride = shape[axis], strides[axis]
        if stride < 1 or size == 0 or (size is None and stride > 1):
            return None
        total = max(window - ((size or 0) % stride or stride), 0)
        amounts[axis] = [total // 2, total - total // 2]
    return amounts
