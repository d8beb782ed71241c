"""A GraphDef in one file."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats.encoding import Source, describe_form, encode, is_misread


class Signature(NamedTuple):
    """One way in which callers run a graph."""

    key: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class GraphModel:
    """A graph, and what is needed to return it in the form that it came in."""

    graph_def: GraphDef
    name: str
    form: Form.ValueType

    @property
    def description(self) -> str:
        return f"{describe_form(self.form)} GraphDef"

    @property
    def signatures(self) -> list[Signature]:
        return []

    def copy(self) -> Self:
        graph_def = GraphDef()
        graph_def.CopyFrom(self.graph_def)
        return replace(self, graph_def=graph_def)

    def save(self, form: Form.ValueType) -> dict[str, bytes]:
        return {self.name: encode(self.graph_def, form or self.form)}


def load(source: Source) -> GraphModel:
    graph_def = source.parse(GraphDef)
    misread = is_misread(graph_def) or is_misread(graph_def.versions)
    if misread or (not source.is_text and not graph_def.ListFields()):
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"{source.name} is a protocol buffer, but not a GraphDef, a SavedModel, a MetaGraph "
            "or an HLO module. "
            "Export the graph with `graph.as_graph_def()`.",
        )
    if not graph_def.node and not graph_def.library.function:
        raise InvalidInputError(
            ErrorReason.EMPTY_MODEL, f"{source.name} holds no nodes. Export the model again."
        )
    return GraphModel(graph_def, source.name, source.form)
