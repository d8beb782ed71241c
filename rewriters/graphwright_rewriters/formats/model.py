"""What the engine may ask of a model, whatever its format, and of a converter."""

from __future__ import annotations

import contextlib
import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Interface, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats.files.encoding import Source
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.options import Options
from graphwright_rewriters.support import limits
from graphwright_rewriters.targets import Target


class IRKind(enum.Enum):
    """Formats that hold one kind of IR take the same passes, and can be compared."""

    GRAPH = enum.auto()
    HLO = enum.auto()
    LITE = enum.auto()


class Resolved(NamedTuple):
    """What a format makes of a request."""

    model: Model
    options: Options
    output_source: Interface.Source.ValueType
    """Where the outputs come from, if the request names none."""
    warnings: Sequence[str] = ()
    needs_freezing: bool = False


class Purpose(NamedTuple):
    """What a format has to know about the pipeline that is to edit a model."""

    options: Options
    ends_training: bool
    lowers: bool
    is_complete: bool
    """False if it stops early, to show the model as it stood between two passes."""
    is_flat: bool = False
    """Whether the result is only for looking inside, so that each node stays where it is."""


class Draft(contextlib.AbstractContextManager["Draft"]):
    """A copy of a model that is open for passes to edit."""

    program: Graph | Module

    def __init__(self, purpose: Purpose, report: Report) -> None:
        self.purpose, self.report = purpose, report

    def __exit__(self, *exception: object) -> None:
        pass

    @abstractmethod
    def finish(self) -> Model:
        """The model as the passes have left it."""

    def report_interface(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.report.interface.CopyFrom(
            Interface(
                inputs=inputs[: limits.MAX_LISTED],
                input_count=len(inputs),
                outputs=outputs[: limits.MAX_LISTED],
                output_count=len(outputs),
            )
        )


class Artifact(ABC):
    """What a rewrite gives: a model, or a program that is written and never read."""

    @property
    def lowered_from(self) -> Model | None:
        """For a program, the model as it stood when it was lowered."""
        return None

    @abstractmethod
    def save(self, form: Form.ValueType) -> Files:
        """Its files, in this form or else its own. The same result always gives the same bytes."""

    @abstractmethod
    def diff_from(self, before: Model, sizes: tuple[int, int]) -> Diff:
        """What has changed since a model of the same IR. The sizes are those of the files."""


class Model(Artifact):
    """A model never changes. Each format is a frozen dataclass, in a file of its own."""

    ir_kind: ClassVar[IRKind]
    default_pipeline: ClassVar[str]
    precedence: ClassVar[int]
    """A binary message does not say what it is, so formats try a file in this order."""
    name: str

    @classmethod
    @abstractmethod
    def read(cls, source: Source, others: Files, options: Options) -> Model | None:
        """The model whose main file this is, or None if that is of another format."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def check(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
        """Raise unless the model is well formed, and has these inputs and outputs."""

    @abstractmethod
    def inspect(self, size: int) -> Inspection: ...

    @abstractmethod
    def draft(self, purpose: Purpose, report: Report) -> Draft:
        """The report gets the interface, and a warning for whatever the result loses."""

    @property
    def input_aliases(self) -> Mapping[str, Sequence[str]]:
        """For each key by which callers know an input, the tensors that have it."""
        return {}

    def resolve(self, options: Options, *, ends_training: bool) -> Resolved:
        """Fill in what the options leave open."""
        return Resolved(self, options, Interface.SOURCE_MODEL)

    def resolve_comparison(self, second: Model, options: Options) -> tuple[Model, Model, Options]:
        """The two models and the options, as the verifier is to get them."""
        return self, second, options

    def explain_failure(self) -> InvalidInputError | None:
        """After a pass has tripped: what is wrong with the model, if it is at fault."""
        return None

    @contextlib.contextmanager
    def _opening(self, nodes: int) -> Iterator[None]:
        """For indexing a model of this many nodes, with errors that name its file."""
        if nodes > limits.MAX_NODES:
            message = f"The model has {nodes:,} nodes, and the limit is {limits.MAX_NODES:,}."
            raise LimitError(ErrorReason.LIMIT_EXCEEDED, message)
        try:
            yield
        except InvalidInputError as error:
            reason = ErrorReason.Value(error.reason)
            raise InvalidInputError(reason, f"{self.name}: {error}") from None


class Converter(ABC):
    """Writes a model in a format that is not its own. It is found by its `form`."""

    form: ClassVar[Form.ValueType]
    name: ClassVar[str]
    """For messages, and for its row among the report's passes."""
    target: ClassVar[Target]
    default_pipeline: ClassVar[str]
    legalization: ClassVar[str] = ""
    """The passes that leave a frozen graph in ops that it takes."""

    @abstractmethod
    def resolve(self, model: Model, options: Options) -> Resolved:
        """As `Model.resolve`. It refuses a model that it cannot convert."""

    def source_for(self, model: Model, purpose: Purpose) -> Model:
        """The model that passes are to edit."""
        return model

    @abstractmethod
    def convert(self, edited: Artifact, original: Model, options: Options, report: Report) -> Files:
        """Raises `CANNOT_CONVERT`, with advice in terms of the original, if it gives no file."""
