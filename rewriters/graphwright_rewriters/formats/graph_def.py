"""A GraphDef in one file."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Interface, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.analysis.import_error import import_error
from graphwright_rewriters.diff.graphs import diff_graphs
from graphwright_rewriters.diff.inspection import inspect_graph
from graphwright_rewriters.formats.bundle import Signature
from graphwright_rewriters.formats.files.encoding import Source, describe_form, encode, is_misread
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.interface.annotate import declare_interface
from graphwright_rewriters.formats.model import Draft, IRKind, Model, Purpose, Resolved
from graphwright_rewriters.formats.target_record import recorded_target, take_record, write_record
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.check import check_scope
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.traits import VARIABLE_OPS
from graphwright_rewriters.graph.weights import Weights
from graphwright_rewriters.options import Options

# A SavedModel begins so. Trying to parse one as a GraphDef could copy all its weights.
_SCHEMA_VERSION_TAG = b"\x08"

_Model = TypeVar("_Model", bound="GraphModel")


@dataclass(frozen=True)
class GraphModel(Model):
    """A graph, and what is needed to return it in the form that it came in."""

    ir_kind = IRKind.GRAPH
    default_pipeline = "training"
    precedence = 10

    graph_def: GraphDef
    weights: Weights
    name: str
    form: Form.ValueType

    @classmethod
    def read(cls, source: Source, others: Files, options: Options) -> Model | None:
        if not (others or source.is_text or source.content[:1] == _SCHEMA_VERSION_TAG):
            with contextlib.suppress(InvalidInputError):
                return parse_graph_def(source)
        return None

    @property
    def description(self) -> str:
        return f"{describe_form(self.form)} GraphDef"

    @property
    def signatures(self) -> list[Signature]:
        return []

    @property
    def is_narrowed(self) -> bool:
        """Whether the request chose among its signatures."""
        return False

    @property
    def files_nearby(self) -> Files:
        """Those that it finds by their paths, as does whatever is made from it."""
        return {}

    def copy(self) -> Self:
        """A model whose graph may be edited. The weights are shared."""
        graph_def = GraphDef()
        graph_def.CopyFrom(self.graph_def)
        return replace(self, graph_def=graph_def, weights=self.weights.copy())

    def open(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Graph:
        """A checked index over the model's own message, which knows its interface."""
        bodies = (function.node_def for function in self.graph_def.library.function)
        with self._opening(len(self.graph_def.node) + sum(map(len, bodies))):
            graph = load_graph(self.graph_def, self.weights)
            for scope in graph.all_scopes():
                check_scope(scope)
            declare_interface(graph, self.signatures_for(inputs, outputs))
        return graph

    def signatures_for(self, inputs: Sequence[str], outputs: Sequence[str]) -> list[Signature]:
        """The ways in which callers run it. Outputs that the request names replace its own."""
        if outputs or not self.signatures:
            return [Signature("", list(inputs), list(outputs))]
        return [Signature(key, [*fed, *inputs], fetched) for key, fed, fetched in self.signatures]

    def check(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
        with self.open(inputs, outputs):
            pass

    def inspect(self, size: int) -> Inspection:
        with self.open() as graph:
            found = inspect_graph(graph, self.description, size, declared=bool(self.signatures))
        found.recorded_target = recorded_target(self.graph_def)
        return found

    def resolve(self, options: Options, *, ends_training: bool) -> Resolved:
        return Resolved(self, options, Interface.SOURCE_UNCONSUMED)

    def draft(self, purpose: Purpose, report: Report) -> Draft:
        return GraphDraft(self, purpose, report)

    def rejection(self) -> str | None:
        with load_graph(self.graph_def, self.weights) as graph:
            return import_error(graph)

    def explain_failure(self) -> InvalidInputError | None:
        if not (reason := self.rejection()):
            return None
        return InvalidInputError(
            ErrorReason.INVALID_NODE,
            f"{self.name}: TensorFlow does not accept this graph: {reason}. Correct that node, or "
            "export the model again.",
        )

    def save(self, form: Form.ValueType) -> Files:
        return {self.name: encode(self.graph_def, form or self.form, self.weights)}

    def diff_from(self, before: Model, sizes: tuple[int, int]) -> Diff:
        assert isinstance(before, GraphModel)
        return diff_graphs(before.graph_def, self.graph_def, sizes, before.weights | self.weights)


def parse_graph_def(source: Source) -> GraphModel:
    graph_def, weights = source.parse_with_weights(GraphDef)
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
    return GraphModel(graph_def, weights, source.name, source.form)


class GraphDraft(Draft, Generic[_Model]):
    program: Graph

    def __init__(self, original: _Model, purpose: Purpose, report: Report) -> None:
        super().__init__(purpose, report)
        self.original, self.model = original, original.copy()
        self.record = take_record(self.model.graph_def, purpose.options.target)
        self.program = self.model.open(purpose.options.inputs, purpose.options.outputs)
        self.inputs = list(self.program.inputs)
        self.is_lowered = purpose.lowers and purpose.is_complete

    def __exit__(self, *exception: object) -> None:
        self.program.__exit__(*exception)

    def finish(self) -> Model:
        self.store()
        write_record(self.model.graph_def, self.record)
        return self.model

    def store(self) -> None:
        store_graph(self.program)
        self.report_tensors(self.inputs)
        if self.is_lowered and any(self.program.main.with_op(*VARIABLE_OPS)):
            self.report.warnings.append(
                "The program uses variables, which its runtime has to set first."
            )

    def report_tensors(self, inputs: Sequence[Tensor]) -> None:
        self.report_interface([t.name for t in inputs], [t.name for t in self.program.outputs])
