"""Weights that are stored narrow, and tables of which only the rows looked up are widened."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.rewriting import Builder, Facts, New, Rewriter, Value


def widened(build: Builder, narrow: Value, *scales: Value) -> New:
    """With a range for each channel, these ops are several times quicker than `Dequantize`."""
    wide = build.op("Cast", narrow, DstT=DT_FLOAT)
    for op, scale in zip(("Mul", "AddV2"), scales, strict=False):
        wide = build.op(op, wide, scale)
    return wide


def lookups_of(constant: Node, facts: Facts) -> list[Node]:
    """Its readers, if they all gather rows of it and nothing else needs it."""
    copies = reach([constant], lambda node: [n for n, _ in node.uses if n.op == "Identity"])
    uses = [use for copy in copies for use in copy.uses if use.node not in copies]
    if any(copy.control_users or copy in copy.scope.pinned for copy in copies):
        return []
    for user, slot in uses:
        if user.op not in ("Gather", "GatherV2") or slot or not facts.is_plain(user):
            return []
        axis = facts.constant(user.inputs[2]) if user.op == "GatherV2" else np.zeros(())
        if (
            axis is None
            or axis.any()
            or user.attr("batch_dims")
            or LoopDepths.of(facts.graph)[user]
        ):
            return []
    return [user for user, _ in uses]


def narrow_lookups(
    table: Node,
    parts: Mapping[str, Array],
    lookups: Iterable[Node],
    rewriter: Rewriter,
    source: Callable[[Tensor], Value] = lambda tensor: tensor,
) -> dict[Node, New]:
    """Add the operands of `widened`, and give each lookup's value from those.

    `source` gives what to read in place of a tensor.
    """
    rows, stored = len(next(iter(parts.values()))), []
    for role, part in parts.items():
        constant = Builder(table).constant(part if len(part) == rows else part[0], role=role)
        stored.append((Tensor(rewriter.add(table.scope, constant)), len(part) == rows))
    values = {}
    for lookup in lookups:
        build, indices = Builder(lookup), list(map(source, lookup.inputs[1:]))
        operands = (
            build.like(lookup, part, *indices, role="rows") if has_rows else part
            for part, has_rows in stored
        )
        values[lookup] = widened(build, *operands)
    return values
