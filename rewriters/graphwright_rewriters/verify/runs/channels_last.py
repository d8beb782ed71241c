"""Lets channels-first ops run without oneDNN, whose absence leaves a CPU no kernels for them.

Each becomes its channels-last twin between transposes. That is only for the runs with optimizers
off: those under default settings are given the model as it is.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_INT32
from tensorflow.python.framework.tensor_util import make_tensor_proto


class _Ports(NamedTuple):
    """Which of an op's tensors follow its layout."""

    images: tuple[int, ...] = (0,)
    sizes: tuple[int, ...] = ()
    """Vectors with a number for each axis."""
    gives_image: bool = True


_OF_INPUT, _OF_FILTER = _Ports((2,), (0,)), _Ports((0, 2), gives_image=False)
_PORTS = {
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), _Ports()),
    **dict.fromkeys(("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D"), _Ports()),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _Ports()),
    "MaxPoolV2": _Ports(sizes=(1, 2)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _OF_INPUT),
    **dict.fromkeys(("Conv2DBackpropFilter", "Conv3DBackpropFilterV2"), _OF_FILTER),
    "DepthwiseConv2dNativeBackpropInput": _OF_INPUT,
    "DepthwiseConv2dNativeBackpropFilter": _OF_FILTER,
    **dict.fromkeys(("MaxPoolGrad", "MaxPool3DGrad"), _Ports((0, 1, 2))),
    **dict.fromkeys(("AvgPoolGrad", "AvgPool3DGrad"), _Ports((1,), (0,))),
}
_LAYOUTS = {b"NCHW": b"NHWC", b"NCDHW": b"NDHWC"}
_BY_AXIS = ("strides", "dilations", "ksize", "explicit_paddings")


def use_channels_last(graph_def: GraphDef) -> None:
    """In place. Each tensor keeps its name and its layout."""
    bodies = [(graph_def.node, False), *((f.node_def, True) for f in graph_def.library.function)]
    for nodes, is_function in bodies:
        if found := [node for node in nodes if _is_channels_first(node)]:
            body = _Body(nodes, is_function)
            for node in found:
                body.turn(node)


def _is_channels_first(node: NodeDef) -> bool:
    return (
        node.op in _PORTS
        and "data_format" in node.attr
        and node.attr["data_format"].s in _LAYOUTS
        and len(node.input) > max(_PORTS[node.op].images + _PORTS[node.op].sizes)
    )


class _Body:
    def __init__(self, nodes: Any, is_function: bool) -> None:
        self._nodes, self._is_function = nodes, is_function
        self._taken = {node.name for node in nodes}

    def turn(self, node: NodeDef) -> None:
        ports, layout = _PORTS[node.op], node.attr["data_format"].s
        twin = self._nodes.add()
        twin.CopyFrom(node)
        twin.name = self._name(f"{node.name}/channels_last")
        twin.attr["data_format"].s = _LAYOUTS[layout]
        order = [0, *range(2, len(layout)), 1]
        for name in _BY_AXIS:
            values = twin.attr[name].list.i if name in twin.attr else []
            if values and len(values) % len(order) == 0:
                values[:] = np.reshape(values, (len(order), -1))[order].ravel().tolist()
        # A pool leaves its type out where that is the default.
        dtype = node.attr["T"].type if "T" in node.attr else DT_FLOAT
        for port in ports.images:
            twin.input[port] = self._transpose(twin.name, node.input[port], order, dtype)
        for port in ports.sizes:
            size_type = node.attr["Tshape"].type if "Tshape" in node.attr else DT_INT32
            attrs = {"Tparams": {"type": size_type}, "Tindices": {"type": DT_INT32}}
            inputs = [node.input[port], self._constant(twin.name, node.input[port], order)]
            twin.input[port] = self._add(twin.name, "Gather", inputs, attrs)
        result = self._tensor(twin.name, "output")
        if ports.gives_image:
            result = self._transpose(twin.name, result, np.argsort(order).tolist(), dtype)
        node.CopyFrom(NodeDef(name=node.name, op="Identity", input=[result]))
        node.attr["T"].type = dtype

    def _transpose(self, stem: str, tensor: str, order: list[int], dtype: int) -> str:
        inputs = [tensor, self._constant(stem, tensor, order)]
        return self._add(stem, "Transpose", inputs, {"T": {"type": dtype}}, "y")

    def _constant(self, stem: str, beside: str, values: list[int]) -> str:
        """A control edge puts it in the loop that the tensor is in."""
        controls = [] if self._is_function else [f"^{beside.partition(':')[0]}"]
        attrs = {"dtype": {"type": DT_INT32}, "value": {"tensor": make_tensor_proto(values)}}
        return self._add(stem, "Const", controls, attrs)

    def _add(self, stem: str, op: str, inputs: list[str], attrs: Any, port: str = "output") -> str:
        node = self._nodes.add(name=self._name(f"{stem}/{op}"), op=op, input=inputs, attr=attrs)
        return self._tensor(node.name, port)

    def _tensor(self, name: str, port: str) -> str:
        return f"{name}:{port}:0" if self._is_function else name

    def _name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
