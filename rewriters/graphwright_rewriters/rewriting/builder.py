"""Descriptions of new nodes. Nothing enters the graph until a `Rewriter` is given one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_STRING
from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.marks import GUARD_ATTR
from graphwright_rewriters.graph.values import Array


class New:
    """A node that is yet to be made. As an input or a result, it stands for its first output."""

    __slots__ = ("attrs", "controls", "device", "inputs", "like", "name", "node", "op", "value")

    def __init__(
        self, op: str, name: str, device: str, inputs: Sequence[Value], attrs: dict[str, Any]
    ) -> None:
        self.op, self.name, self.device, self.inputs, self.attrs = op, name, device, inputs, attrs
        self.controls: Sequence[Node] = ()
        self.like: Node | None = None
        """The node whose attributes it starts from."""
        self.value: Array | None = None
        self.node: Node | None = None
        """What it has become. It is made once, however often it is used."""

    def output(self, port: int) -> NewOutput:
        return NewOutput(self, port)

    def after(self, nodes: Iterable[Node]) -> New:
        """Make it wait for nodes that what it replaces did not wait for."""
        self.controls = [*self.controls, *nodes]
        return self

    def named(self, name: str) -> New:
        self.name = name
        return self

    def on(self, device: str) -> New:
        self.device = device
        return self


class NewOutput(NamedTuple):
    new: New
    port: int


Value: TypeAlias = Tensor | New | NewOutput


class Builder:
    """Describes nodes that go beside one that exists. Each is on its device, as `<name>/<role>`.

    Attributes are Python values. Those that the inputs decide, such as `T` and `N`, are filled in.
    """

    def __init__(self, beside: Node) -> None:
        self._beside = beside

    def op(self, op: str, *inputs: Value, role: str = "", **attrs: Any) -> New:
        beside = self._beside
        return New(op, f"{beside.name}/{role or op}", beside.device, inputs, attrs)

    @staticmethod
    def like(node: Node, *inputs: Value, role: str = "rewritten", **attrs: Any) -> New:
        """The op of this node, with its attributes and device, on other inputs."""
        new = New(node.op, f"{node.name}/{role}", node.device, inputs, attrs)
        new.like = node
        return new

    @staticmethod
    def replay(data: Value, nodes: Iterable[Node], role: str) -> Value:
        """The ops of these nodes in turn, each with the result so far as its first input."""
        for node in nodes:
            data = Builder.like(node, data, *node.inputs[1:], role=role)
        return data

    @staticmethod
    def clone(nodes: Sequence[Node], old: Tensor, new: Value, role: str) -> Value:
        """What the last of these nodes gives, if copies of them read `new` in place of `old`."""
        copies = {old: new}
        for node in nodes:
            inputs = [copies.get(tensor, tensor) for tensor in node.inputs]
            copies[Tensor(node)] = Builder.like(node, *inputs, role=role)
        return copies[Tensor(nodes[-1])]

    def constant(self, value: ArrayLike, dtype: int = 0, role: str = "constant") -> New:
        """Its dtype is the array's own, unless one is given. The array must not change later."""
        array = np.asarray(value)
        new = self.op("Const", role=role, dtype=dtype or as_dtype(array.dtype).as_datatype_enum)
        new.value = array
        return new

    def integers(self, values: ArrayLike, role: str) -> New:
        return self.constant(np.asarray(values, np.int32), DT_INT32, role)

    def reshape(self, data: Value, sizes: Sequence[int]) -> New:
        return self.op("Reshape", data, self.integers(sizes, "sizes"), role="reshaped")

    def transpose(self, data: Value, order: Sequence[int]) -> New:
        return self.op("Transpose", data, self.integers(order, "order"), role="transposed")

    def gather(self, data: Value, indices: Value, axis: int = 0, **attrs: Any) -> New:
        return self.op("GatherV2", data, indices, self.integers(axis, "axis"), **attrs)

    def size(self, data: Value, axis: int) -> New:
        """That of one axis, as a scalar."""
        bounds = (self.integers([n], "bound") for n in (axis, axis + 1, 1))
        shape = self.op("Shape", data, role="shape")
        return self.op("StridedSlice", shape, *bounds, role="size", shrink_axis_mask=1)

    def sizes(self, *sizes: Value | int) -> New:
        """Packed one by one, those that are known stay so for shape inference."""
        if all(isinstance(size, int) for size in sizes):
            return self.integers(cast("Sequence[int]", sizes), "sizes")
        parts = (self.integers(n, "size") if isinstance(n, int) else n for n in sizes)
        return self.op("Pack", *parts, role="sizes")

    def zeros(self, sizes: Sequence[Value | int | None], dtype: int) -> New:
        """A size that is left open is 0. Strings are empty."""
        kind = as_dtype(dtype).as_numpy_dtype
        zero = np.array(b"" if dtype == DT_STRING else 0, kind)
        known = (0 if size is None else size for size in sizes)
        return self.op("Fill", self.sizes(*known), self.constant(zero, dtype, "zero"))

    def guard(self, data: Value) -> New:
        """An `Identity` that keeps TensorFlow's optimizers from joining its neighbours."""
        marked: dict[str, Any] = {GUARD_ATTR: True}
        return self.op("Identity", data, role="guard", **marked)

    def forward(self, values: Sequence[Value], dtypes: Sequence[int]) -> New:
        """One node that hands on any number of values."""
        if len(values) == 1:
            return self.op("Identity", *values, T=dtypes[0])
        return self.op("IdentityN", *values, T=dtypes) if values else self.op("NoOp")
