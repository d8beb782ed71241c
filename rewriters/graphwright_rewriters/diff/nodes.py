"""A graph's nodes as bytes, and their totals, at almost no cost in Python for each node.

Messages that are joined parse as one, in which a repeated field lists what each of them had. So
protobuf's own parser can take one field out of a hundred thousand nodes.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

from graphwright_protos.v1.report_pb2 import Totals
from graphwright_rewriters.diff.builder import ranked
from graphwright_rewriters.graph.tensors import element_count, shape_from_proto, weight_shape
from graphwright_rewriters.graph.traits import VARIABLE_OPS

_MAX_UINT64 = 2**64 - 1
_HOLDERS = {op.encode() for op in ("Const", *VARIABLE_OPS)}
# Each step into a column copies it, so a larger constant is quicker to read by itself.
_SMALL_BYTES = 1024
# How the entry of the attribute "value" begins, and where an entry has its value.
_VALUE_KEY, _MAP_VALUE = b"\x0a\x05value", 2


class Nodes(NamedTuple):
    """Those of one scope, each of which has a name and an op."""

    protos: Sequence[NodeDef]
    names: list[bytes]
    ops: list[bytes]
    contents: list[bytes]
    """Deterministic bytes. Nodes with equal bytes are equal, and others may be too."""

    def not_in(self, other: Nodes | None) -> dict[str, NodeDef]:
        """By name, those that the other scope does not have byte for byte."""
        theirs = set(other.contents if other else ())
        is_apart = [content not in theirs for content in self.contents]
        names = map(bytes.decode, itertools.compress(self.names, is_apart))
        return dict(zip(names, itertools.compress(self.protos, is_apart), strict=True))


class Scopes(NamedTuple):
    main: Nodes
    functions: dict[str, tuple[FunctionDef, Nodes]]

    @classmethod
    def of(cls, graph_def: GraphDef) -> Scopes:
        functions = {
            f.signature.name: (f, _nodes_of(f, "node_def")) for f in graph_def.library.function
        }
        return cls(_nodes_of(graph_def, "node"), functions)

    def totals(self, size: int) -> Totals:
        scopes = [self.main, *(nodes for _, nodes in self.functions.values())]
        ops = Counter(itertools.chain.from_iterable(nodes.ops for nodes in scopes))
        small, parameters = [], 0
        for protos, _, kinds, contents in scopes:
            for at in itertools.compress(itertools.count(), map(_HOLDERS.__contains__, kinds)):
                if kinds[at] == b"Const" and len(contents[at]) < _SMALL_BYTES:
                    small.append(contents[at])
                else:
                    parameters += element_count(weight_shape(protos[at])) or 0
        parameters += _elements_in(small)
        return Totals(
            nodes=ops.total(),
            functions=len(self.functions),
            parameters=min(parameters, _MAX_UINT64),
            bytes=size,
            ops=ranked(Counter({op.decode(): count for op, count in ops.items()})),
        )


def _nodes_of(owner: Any, field: str) -> Nodes:
    number = owner.DESCRIPTOR.fields_by_name[field].number
    [contents] = _columns([owner.SerializeToString(deterministic=True)], number)
    names, ops = _columns(contents, NodeDef.NAME_FIELD_NUMBER, NodeDef.OP_FIELD_NUMBER)
    return Nodes(getattr(owner, field), names, ops, contents)


def _elements_in(constants: Iterable[bytes]) -> int:
    [found] = _columns(constants, NodeDef.ATTR_FIELD_NUMBER)
    found = [entry for entry in found if entry.startswith(_VALUE_KEY)]
    values = len(found)
    for number in (
        _MAP_VALUE,
        AttrValue.TENSOR_FIELD_NUMBER,
        TensorProto.TENSOR_SHAPE_FIELD_NUMBER,
    ):
        [found] = _columns(found, number)
    scalars = values - len(found)  # These state no shape.
    return scalars + sum(
        count * (element_count(shape_from_proto(TensorShapeProto.FromString(shape))) or 0)
        for shape, count in Counter(found).items()
    )


def _columns(messages: Iterable[bytes], *numbers: int) -> list[list[bytes]]:
    """For each of these fields, the payloads that the messages have in it."""
    parsed = _reader(numbers).FromString(b"".join(messages))
    return [getattr(parsed, f"field_{number}")[:] for number in numbers]


@functools.cache
def _reader(numbers: Sequence[int]) -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="columns.proto")
    file.message_type.add(name="Columns").field.extend(
        field(name=f"field_{n}", number=n, type=field.TYPE_BYTES, label=field.LABEL_REPEATED)
        for n in numbers
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Columns"))
