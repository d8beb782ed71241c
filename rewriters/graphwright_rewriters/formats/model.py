"""What the engine may ask of a model, whatever its kind."""

from __future__ import annotations

import contextlib
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Interface, Report
from graphwright_protos.v1.rewriter_pb2 import (
    Choice,
    ErrorReason,
    Form,
    RewriteOptions,
    VerifyOptions,
)
from graphwright_rewriters.formats.files.encoding import Source
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.support import limits


class IRKind(enum.Enum):
    """Kinds of one family take the same passes and runtimes, and can be compared."""

    GRAPH = enum.auto()
    HLO = enum.auto()
    LITE = enum.auto()


class Settled(NamedTuple):
    """What a model makes of a request."""

    model: Model
    output_source: Interface.Source.ValueType
    """Where the outputs come from, if the request names none."""
    warnings: Sequence[str] = ()
    needs_freezing: bool = False


@dataclass(frozen=True)
class Edit:
    """A pipeline, as a model sees it."""

    options: RewriteOptions
    report: Report
    run: Callable[[Graph | Module], bool]
    """Runs the passes, and tells whether the last one lowered the program."""
    ends_training: bool
    lowers: bool
    is_complete: bool
    """False if it stops early, to show the model as it stood between two passes."""

    def report_interface(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.report.interface.CopyFrom(
            Interface(
                inputs=inputs[: limits.MAX_LISTED],
                input_count=len(inputs),
                outputs=outputs[: limits.MAX_LISTED],
                output_count=len(outputs),
            )
        )


class Result(ABC):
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
        """What has changed since a model of the same family. The sizes are those of the files."""


class Model(Result):
    """A model never changes. Each kind is a frozen dataclass, in a file of its own."""

    ir_kind: ClassVar[IRKind]
    default_pipeline: ClassVar[str]
    precedence: ClassVar[int]
    """A binary message does not say what it is, so kinds try a file in this order."""
    name: str

    @classmethod
    @abstractmethod
    def read(cls, source: Source, others: Files, choice: Choice) -> Model | None:
        """The model whose main file this is, or None if that is of another kind."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def check(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
        """Raise unless the model is well formed, and has these inputs and outputs."""

    @abstractmethod
    def inspect(self, size: int) -> Inspection: ...

    @abstractmethod
    def edit(self, edit: Edit) -> Model:
        """The model after the passes."""

    @property
    def input_aliases(self) -> Mapping[str, Sequence[str]]:
        """For each key by which callers know an input, the tensors that have it."""
        return {}

    def settle(self, options: RewriteOptions, *, ends_training: bool) -> Settled:
        """Fill in what the options leave open."""
        return Settled(self, Interface.SOURCE_MODEL)

    def settle_comparison(
        self, second: Model, options: VerifyOptions
    ) -> tuple[Model, Model, VerifyOptions]:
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
