from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_INT64

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.context import fingerprint
from graphwright_rewriters.graph.devices import host_of
from graphwright_rewriters.graph.ir import LEGAL_NAME
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting import Builder, Facts, GraphPass, Rewriter, Skip, Value, option
from graphwright_rewriters.targets import Feature


@dataclass(frozen=True)
class SparsifyGather(GraphPass):
    """Look the weights of a sparse linear model up in a hash table that leaves out their zeros.

    It takes a `Gather` along the first axis of constant float32 weights with one value a row. An
    entry takes 12 bytes in place of 4, so the file shrinks if over two thirds are zeros. Only exact
    zeros go. An index that is out of range then gives 0, where it was an error.

    The table fills itself on first use, so there is nothing to run first.
    """

    name = "sparsify_gather"
    skips = Skip.DIFFERENTIATED | Skip.COMPILED
    needs_constants = True
    requires = Feature.TENSORFLOW
    needs_ops = ("Gather", "GatherV2")

    group_init_node: str = option(
        "group_deps", "A `NoOp` to add to a GraphDef that lacks it, for callers that run one."
    )

    def __post_init__(self) -> None:
        if not LEGAL_NAME.fullmatch(self.group_init_node):
            raise ValueError(f"{self.group_init_node!r} cannot be the name of a node")

    def apply(self, rewriter: Rewriter) -> None:
        graph, facts = rewriter.graph, rewriter.facts
        fillers: dict[Node, Node] = {}
        for gather in rewriter.visit(self.needs_ops):
            path = facts.constant_path(gather.inputs[0]) if facts.is_plain(gather) else []
            weights = facts.weights(gather.inputs[0]) if path else None
            if weights is None or weights.dtype != np.float32:
                continue
            if refusal := _refusal(gather, weights, facts):
                rewriter.declined(gather, refusal)
                continue
            if path[-1] not in fillers:
                fillers[path[-1]] = _add_table(path[-1], weights.ravel(), rewriter)
            rewriter.replace(gather, _lookup(gather, fillers[path[-1]], weights.ndim))
            rewriter.changed("gathers sparsified")
        if fillers and not graph.gets_checkpoint and graph.main.is_fresh(self.group_init_node):
            group = Builder(next(iter(fillers.values()))).op("NoOp").on("")
            graph.main.pinned[rewriter.add(graph.main, group.named(self.group_init_node))] = None


def _refusal(gather: Node, weights: Array, facts: Facts) -> str | None:
    axis = facts.constant(gather.inputs[2]) if gather.op == "GatherV2" else np.zeros(())
    if axis is None or axis.any() or gather.attr("batch_dims"):
        return "it is not known to gather along the first axis"
    if not weights.ndim or weights.shape[1:] not in ((), (1,)):
        return "its weights have more than one value a row"
    if not weights.view(np.uint32).any():
        return "its weights are all zero, and a table cannot be empty"
    if is_compiled(gather.proto) or LoopDepths.of(facts.graph)[gather]:
        return "it is compiled, or inside a Switch/Merge loop"
    return None


def _add_table(constant: Node, weights: Array, rewriter: Rewriter) -> Node:
    """The node that fills it. Once the table is full, running that again costs nothing."""
    build, keys = Builder(constant), np.flatnonzero(weights.view(np.uint32))
    # A process's models share tables of one name, which does no harm if they are equal.
    name = f"sparse_{fingerprint(weights)[-32:]}"
    table = build.op("HashTableV2", key_dtype=DT_INT64, value_dtype=DT_FLOAT, shared_name=name)
    entries = (
        build.constant(keys, DT_INT64, "indices"),
        build.constant(weights[keys], role="values"),
    )
    host = host_of(constant.device)
    filler = build.op("InitializeTableV2", table.on(host), *entries).on(host)
    return rewriter.add(constant.scope, filler)


def _lookup(gather: Node, filler: Node, rank: int) -> Value:
    build, given = Builder(gather), gather.inputs[1]
    ids = given if given.dtype == DT_INT64 else build.op("Cast", given, DstT=DT_INT64)
    zero = build.constant(np.float32(0), role="default")
    found = build.op("LookupTableFindV2", filler.inputs[0], ids, zero).after([filler])
    found.on(host_of(gather.device))
    if rank > 1:
        return build.op("ExpandDims", found, build.integers(-1, "axis"))
    # What takes the gather's name takes its device too.
    return found if found.device == gather.device else build.op("Identity", found)
