"""The base classes of passes, and the traits that the driver reads."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from graphwright_rewriters.graph import Graph, Scope
from graphwright_rewriters.graph.marks import functions_set_apart, undifferentiated_scopes
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.lite.file import LiteFile
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.rewriting.log import Log
from graphwright_rewriters.rewriting.rewriter import Rewriter
from graphwright_rewriters.rewriting.worklist import Worklist
from graphwright_rewriters.support.plugins import Plugin
from graphwright_rewriters.targets import NOTHING, Feature

DEFAULT_MAX_ERROR = 0.02

_Value = TypeVar("_Value")


def option(default: _Value, description: str, *, minimum: float | None = None) -> _Value:
    """Declare an option of a pass. Parsing, help and the manual all come from this."""
    return field(default=default, metadata={"description": description, "minimum": minimum})


@dataclass(frozen=True)
class Pass(ABC):
    """A rewrite. Subclasses are frozen dataclasses whose fields, made by `option`, are its options.

    The docstring is the user's documentation: a line of summary, then Markdown.
    """

    name: ClassVar[str]
    ignore_errors: bool = field(default=False, kw_only=True)
    """Whether the pipeline goes on without it if it fails. Any pass takes this."""
    spelled_options: ClassVar[Sequence[tuple[str, str]]] = ()
    """Each field that a pipeline knows by another key, with that key."""
    collects_other_keys: ClassVar[str] = ""
    """The option, if any, that takes each unknown `key=value` as one of its values."""
    ends_training: ClassVar[bool] = False
    """Whether a SavedModel or MetaGraph is cut down to its signatures for this pass."""
    ends_pipeline: ClassVar[bool] = False
    requires: ClassVar[Feature] = NOTHING
    """What its result needs of a host. Under a target that lacks it, the pass is left out."""
    needs_xla_for: ClassVar[Collection[str]] = ()
    """The ops of a model whose replacements TensorFlow may run only with XLA."""
    needs_constants: ClassVar[bool] = False
    """Whether it works on weights, so that a model with a checkpoint is frozen for it."""
    needs_constants_in_recipe: ClassVar[bool] = False
    """The same, in a recipe of the Graph Transform Tool, which expects a frozen graph."""
    needs_onednn_kernels: ClassVar[bool] = False
    """Whether it works on the kernels that `serving` names, which is then added before it."""
    needs_guards: ClassVar[bool] = False
    """Whether its result may match a pattern that TensorFlow's optimizers get wrong."""
    precedes_guards: ClassVar[bool] = False
    """Whether `guard_fusions` is added after it, where it directly follows such a pass."""
    is_lossy: ClassVar[bool] = False
    """Whether it changes answers by more than rounding, so that its result is approximate."""
    is_calibrated: ClassVar[bool] = False
    """Whether it is lossy and is fitted to the samples, on which it could ruin a model. Some of
    them are then held back from it, and a request with no budget has `DEFAULT_MAX_ERROR`."""
    is_unproven: ClassVar[bool] = False
    """Whether, like any plug-in, it may make nodes that TensorFlow refuses to import."""
    plugin: ClassVar[Plugin | None] = None
    """Where it comes from, if it is not Graphwright's own."""

    def for_request(self, options: Options) -> Pass:
        """The pass, with any option that the request decides filled in."""
        return self

    def with_aliases(self, aliases: Mapping[str, Sequence[str]]) -> Self:
        """The pass, with tensors' names wherever its options use a signature's names for them."""
        return self

    def assumptions(self) -> Check:
        """The values and shapes to which the pass narrows inputs, and verification must too."""
        return Check()

    def survey(self, program: Any, /) -> None:  # noqa: B027
        """Look at the program as it was given, before the first pass runs."""

    def has_work(self, program: Any, /) -> bool:
        """Asked before it is run again. False if nothing that it reads has changed."""
        return True

    @abstractmethod
    def run(self, program: Any, log: Log, /) -> None:
        """Edit the program. Where a change cannot be shown to be safe, decline it in the log."""


class Skip(enum.Flag):
    """Kinds of function that a pass may leave as they are."""

    DIFFERENTIATED = enum.auto()
    """A gradient that is taken at run time would see an edit."""
    COMPILED = enum.auto()
    """XLA compiles them, or they are replicated."""


@dataclass(frozen=True)
class GraphPass(Pass):
    """A pass over a graph, which it edits through a `Rewriter`."""

    needs_ops: ClassVar[Collection[str]] = ()
    """If any are given, it does nothing to a graph that has none of them."""
    keeps_dead_nodes: ClassVar[bool] = False
    """Whether the nodes that its edits leave unused must stay, for callers to feed or fetch."""
    skips: ClassVar[Skip] = Skip(0)

    def scopes(self, graph: Graph) -> Sequence[Scope]:
        """Where it may edit."""
        skips = self.skips
        scopes = undifferentiated_scopes(graph) if Skip.DIFFERENTIATED in skips else graph.scopes()
        compiled = functions_set_apart(graph) if Skip.COMPILED in skips else ()
        return [scope for scope in scopes if scope.name not in compiled]

    @abstractmethod
    def apply(self, rewriter: Rewriter, /) -> None: ...

    def has_work(self, graph: Graph, /) -> bool:
        worklist: Worklist | None = graph.analyses.get(self)
        return worklist.has_work() if worklist else self.applies_to(graph)

    def run(self, graph: Graph, log: Log, /) -> None:
        if not self.applies_to(graph):
            return
        rewriter = Rewriter(
            graph, log, owner=self, scopes=self.scopes(graph), sweeps=not self.keeps_dead_nodes
        )
        # Overflow and division by zero are found by looking at the results.
        with np.errstate(all="ignore"):
            self.apply(rewriter)
        rewriter.finish()

    def applies_to(self, graph: Graph) -> bool:
        """False if a quick look shows that there is nothing for it."""
        return not self.needs_ops or graph.has_op(*self.needs_ops)


@dataclass(frozen=True)
class HloPass(Pass):
    @abstractmethod
    def run(self, module: Module, log: Log, /) -> None: ...


@dataclass(frozen=True)
class LitePass(Pass):
    """A pass over a TFLite file. It runs after the converter, wherever a pipeline names it."""

    @abstractmethod
    def run(self, file: LiteFile, log: Log, /) -> None: ...
