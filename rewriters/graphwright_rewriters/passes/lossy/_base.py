"""What the passes that round weights share: which constants are weights, and which must stay."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.context import Rounding, fingerprint
from graphwright_rewriters.graph.traits import BATCH_NORM_OPS, TABLE_INITIALIZER_OPS
from graphwright_rewriters.graph.values import Array, constant_of, spelled_out
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.rewriting import GraphPass, Pass, Rewriter, option

KEPT = "it is kept in float"
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)
_NORMS = (*BATCH_NORM_OPS, "BatchNormWithGlobalNormalization")
_FORWARDING_OPS = ("Identity", "Switch", "Enter")


@dataclass(frozen=True)
class LossyPass(Pass):
    is_lossy = True
    needs_constants = True

    keep: tuple[str, ...] = option((), "A weight to leave as it is. A budget adds to these.")


@dataclass(frozen=True)
class RoundingPass(GraphPass, LossyPass):
    counts_as: ClassVar[str]

    @abstractmethod
    def least_elements(self) -> int: ...

    @abstractmethod
    def rounded(self, value: Array) -> Array:
        """What a weight's readers get in its place."""

    @abstractmethod
    def store(self, node: Node, value: Array, rewriter: Rewriter) -> str | None:
        """Have the graph give them that, or say why not."""

    def apply(self, rewriter: Rewriter) -> None:
        graph, kept = rewriter.graph, set(self.keep)
        unknown = kept - {node.label for node in graph.with_op("Const")}
        for label in sorted(unknown):
            rewriter.log.note(f"No constant is named {label!r}, so `keep` does nothing for it.")
        done: set[Node] = graph.analyses.setdefault((self.name, "done"), set())
        for node in [node for scope in rewriter.scopes for node in scope.with_op("Const")]:
            value = None if node in done else self._weights(node, rewriter)
            if value is None:
                continue
            refusal, start = KEPT if node.label in kept else _refusal(node, value), len(graph.edits)
            if refusal := refusal or self.store(node, value, rewriter):
                rewriter.declined(node, refusal)
                continue
            rounding = Rounding(fingerprint(value), value.size, self.rounded)
            graph.context.roundings.setdefault(node.label, rounding)
            done.update(graph.edits[start:])
            rewriter.changed(self.counts_as)

    def _weights(self, node: Node, rewriter: Rewriter) -> Array | None:
        """Not a constant that repeats one value, which takes no room."""
        known = constant_of(node)
        if known.dtype != DT_FLOAT or (known.elements or 0) < max(self.least_elements(), 2):
            return None
        return spelled_out(node, 0) if rewriter.facts.is_plain(node) else None


def _refusal(node: Node, value: Array) -> str | None:
    if not max(-value.min(), value.max()) <= _LARGEST_WEIGHT:
        return "it has values that are huge or not finite, as a mask does"
    copies = reach([node], lambda n: [user for user, _ in n.uses if user.op in _FORWARDING_OPS])
    if any(user.op in _NORMS and slot for copy in copies for user, slot in copy.uses):
        return "a batch norm reads it, and a small variance would be lost. Fold that first"
    if any(user.op in TABLE_INITIALIZER_OPS for copy in copies for user, _ in copy.uses):
        return "it fills a table, which the models in one process may share by its name"
    return None
