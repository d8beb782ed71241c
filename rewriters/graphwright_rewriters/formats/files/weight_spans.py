"""Zero-copy parsing: a binary file's weights stay in it while the rest is parsed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_rewriters.graph.protowire import DamagedError, fields, varint
from graphwright_rewriters.graph.weights import MIN_WEIGHT_BYTES, Weight, Weights
from graphwright_rewriters.support import limits

# Python steps over a field in about the time that it takes to copy this much a few times.
_BYTES_A_FIELD = 1024
_MAP_KEY, _MAP_VALUE = 1, 2


@dataclass(frozen=True)
class _Route:
    """The way from a message to the weights in it. One that leads nowhere is at a weight."""

    onward: Mapping[int, _Route] = field(default_factory=dict)
    only_if: tuple[int, bytes] | None = None
    """A field's number, and what it has to hold."""


_TENSOR = _Route({TensorProto.TENSOR_CONTENT_FIELD_NUMBER: _Route()})
_VALUE = _Route(
    {_MAP_VALUE: _Route({AttrValue.TENSOR_FIELD_NUMBER: _TENSOR})}, (_MAP_KEY, b"value")
)
_CONST = _Route({NodeDef.ATTR_FIELD_NUMBER: _VALUE}, (NodeDef.OP_FIELD_NUMBER, b"Const"))
_FUNCTION = _Route({FunctionDef.NODE_DEF_FIELD_NUMBER: _CONST})
_LIBRARY = _Route({FunctionDefLibrary.FUNCTION_FIELD_NUMBER: _FUNCTION})
_GRAPH = _Route({GraphDef.NODE_FIELD_NUMBER: _CONST, GraphDef.LIBRARY_FIELD_NUMBER: _LIBRARY})
_META_GRAPH = _Route({MetaGraphDef.GRAPH_DEF_FIELD_NUMBER: _GRAPH})
_ROUTES = {
    GraphDef: _GRAPH,
    MetaGraphDef: _META_GRAPH,
    SavedModel: _Route({SavedModel.META_GRAPHS_FIELD_NUMBER: _META_GRAPH}),
}


class _NotWorthItError(Exception):
    """The file has so few bytes a node that protobuf's own parser is quicker."""


def lift_weights(file: Weight, message_type: Any) -> tuple[bytes | memoryview, Weights]:
    """The message with handles in the place of its weights, and the store that resolves them.

    A damaged file comes back as it is, for protobuf to refuse.
    """
    lifter = _Lifter(file)
    if MIN_WEIGHT_BYTES <= file.size <= limits.MAX_PROTO_BYTES:
        try:
            pieces = lifter.lift(_ROUTES[message_type], 0, file.size)
        except (DamagedError, _NotWorthItError):
            return file.view(), Weights()
        if lifter.weights:
            return b"".join(pieces), lifter.weights
    return file.view(), Weights()


class _Lifter:
    def __init__(self, file: Weight) -> None:
        self.weights = Weights()
        self._file, self._view = file, file.view()
        self._steps_left = file.size // _BYTES_A_FIELD

    def lift(self, route: _Route, at: int, end: int) -> list[bytes | memoryview]:
        view, large = self._view, []
        if not route.onward:
            return [self.weights.add(self._file.part(at, end - at))]
        decisive, wanted = route.only_if or (None, b"")
        is_on_route = decisive is None
        for number, head, start, stop in fields(view, at, end):
            self._steps_left -= 1
            if self._steps_left < 0:
                raise _NotWorthItError
            if number == decisive:
                is_on_route = view[start:stop] == wanted
            elif stop - start >= MIN_WEIGHT_BYTES and number in route.onward:
                large.append((route.onward[number], head, start, stop))
        pieces: list[bytes | memoryview] = []
        for onward, head, start, stop in large if is_on_route else ():
            inner = self.lift(onward, start, stop)
            pieces += [view[at:head], varint(sum(map(len, inner))), *inner]
            at = stop
        return [*pieces, view[at:end]]
