"""What a pass is, and how it says what it did."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

from graphwright_protos.v1.report_pb2 import Count, Declined, PassReport
from graphwright_protos.v1.rewriter_pb2 import CheckOptions, RewriteOptions
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.support.limits import MAX_LISTED
from graphwright_rewriters.support.ordering import Labelled

_MAX_DECLINED_NAMES = 20

_Value = TypeVar("_Value")


def option(default: _Value, description: str, *, minimum: int | None = None) -> _Value:
    """Declare an option of a pass. Parsing, help and the manual all come from this."""
    return field(default=default, metadata={"description": description, "minimum": minimum})


class Log:
    """Collects what one pass changed, declined and found."""

    def __init__(self) -> None:
        self.product: object = None
        """What a pass that ends the pipeline has made of the program."""
        self._changes: Counter[str] = Counter()
        self._declined: dict[str, Declined] = {}
        self._notes: list[str] = []

    def changed(self, what: str, count: int = 1) -> None:
        """Count changes of one kind. `what` reads well after a number: "constants cloned"."""
        if count:
            self._changes[what] += count

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def measured(self, what: str, count: int) -> None:
        """Give a figure that is worth showing even if it is 0."""
        self._changes[what] = count

    def declined(self, candidate: Labelled, reason: str) -> None:
        """Say why a candidate was left alone. Candidates with equal reasons are grouped."""
        if reason not in self._declined:
            self._declined[reason] = Declined(reason=reason)
        group = self._declined[reason]
        group.count += 1
        if len(group.nodes) < _MAX_DECLINED_NAMES:
            group.nodes.append(candidate.label)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def to_report(self, **fields: Any) -> PassReport:
        return PassReport(
            changes=[Count(name=what, count=count) for what, count in self._changes.items()],
            declined=self._declined.values(),
            notes=self._notes[:MAX_LISTED],
            note_count=len(self._notes),
            **fields,
        )


@dataclass(frozen=True)
class Pass(ABC):
    """A rewrite. Subclasses are frozen dataclasses whose fields, made by `option`, are its options.

    The docstring is the user's documentation: a line of summary, then Markdown.
    """

    name: ClassVar[str]
    collects_other_keys: ClassVar[str] = ""
    """The option, if any, that takes each unknown `key=value` as one of its values."""
    ends_training: ClassVar[bool] = False
    """Whether a SavedModel or MetaGraph is cut down to its signatures for this pass."""
    ends_pipeline: ClassVar[bool] = False
    keeps_shapes: ClassVar[bool] = False
    """Whether the shapes inferred before the pass are still true after it, and as good."""

    def for_request(self, options: RewriteOptions) -> Self:
        """The pass, with any option that the request decides filled in."""
        return self

    def with_aliases(self, aliases: Mapping[str, Sequence[str]]) -> Self:
        """The pass, with tensors' names wherever its options use a signature's names for them."""
        return self

    def assumptions(self) -> CheckOptions:
        """The values and shapes to which the pass narrows inputs, and verification must too."""
        return CheckOptions()

    @abstractmethod
    def run(self, program: Any, log: Log, /) -> None:
        """Edit the program. Where a change cannot be shown to be safe, decline it in the log."""


@dataclass(frozen=True)
class GraphPass(Pass):
    @abstractmethod
    def run(self, graph: Graph, log: Log, /) -> None: ...


@dataclass(frozen=True)
class HloPass(Pass):
    @abstractmethod
    def run(self, module: Module, log: Log, /) -> None: ...
