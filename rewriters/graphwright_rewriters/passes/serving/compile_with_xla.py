from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.graph.walk import ancestors
from graphwright_rewriters.passes.serving._compilable import refusals, xla_regions
from graphwright_rewriters.passes.serving._compiling import (
    FREE_OPS,
    MIN_NODES,
    arguments_of,
    compile_regions,
    constants_of,
    is_worth,
)
from graphwright_rewriters.rewriting import GraphPass, Rewriter, option
from graphwright_rewriters.targets import Feature

# They compute nothing, so nobody asks why they were left.
_SOURCE_OPS = PLACEHOLDER_OPS | {"Const", "NoOp", "VarHandleOp", "ReadVariableOp", "VariableV2"}


@dataclass(frozen=True)
class CompileWithXla(GraphPass):
    """Have XLA compile a frozen graph, or a part of it, wherever the result is loaded.

    Each run of arithmetic at the top level becomes a function that is marked for XLA. Weights stay
    outside, as arguments. XLA is often quicker on many small ops, and several times slower on some
    convolutions, so measure the result with [`graphwright profile`](tuning.md#profiling).

    **TensorFlow Serving runs the result only with `--xla_cpu_compilation_enabled=true`.** Without
    that flag every request fails, so the pass is in no preset, and `tune` never tries it. Python
    needs no setting.

    **XLA compiles at the first call, and again for each new shape of the inputs.** The pass says so
    where a size is left open. Results change by rounding, and a model that amplifies that fails its
    check.

    It leaves state, checks, random ops, control flow, and ops whose shapes follow the inputs'
    values. It leaves lookups and integer division too, since XLA gives an answer for a bad index
    or a zero where TensorFlow fails. The report gives the reason for each op that is left. Run it
    last, on standard ops, as `inference` leaves them.
    """

    name = "compile_with_xla"
    ends_training = True
    requires = Feature.TENSORFLOW | Feature.XLA

    leave: tuple[str, ...] = option((), "An op that keeps TensorFlow's own kernel.")
    clustering: bool = option(
        False,
        "Only mark the nodes, and have TensorFlow form the clusters as it loads them. It stops "
        "compiling one that sees too many shapes. Run `clone_constants` first.",
    )

    def apply(self, rewriter: Rewriter) -> None:
        graph, facts = rewriter.graph, rewriter.facts
        refused = refusals(graph.main, facts, self.leave)
        regions = [nodes for nodes in xla_regions(refused, facts) if is_worth(nodes)]
        _decline_others(regions, refused, rewriter)
        if regions:
            rewriter.log.note(
                "TensorFlow Serving runs this model only with --xla_cpu_compilation_enabled=true."
            )
        given = [tensor for nodes in regions for tensor in arguments_of(nodes, facts)]
        if any(element_count(facts.shape(tensor)) is None for tensor in given):
            rewriter.log.note("XLA compiles again for each new shape of the inputs.")
        rewriter.changed("nodes compiled", sum(map(len, regions)))
        if not self.clustering:
            compile_regions(regions, rewriter)
            return
        for node in (n for nodes in regions for n in (*nodes, *constants_of(nodes, facts))):
            node.edit_attrs()["_XlaCompile"].b = True


def _decline_others(
    regions: list[list[Node]], refused: Mapping[Node, str | None], rewriter: Rewriter
) -> None:
    taken = {node for nodes in regions for node in nodes}
    outputs = [tensor.node for tensor in rewriter.graph.outputs]
    needed = ancestors(outputs) if outputs else refused
    left = [n for n in refused if n in needed and n not in taken and n.op not in _SOURCE_OPS]
    work = [node for node in left if node.op not in FREE_OPS]
    too_few = f"a run of under {MIN_NODES} ops gains less than a compiled program costs to start"
    for node in work:
        rewriter.declined(node, refused[node] or too_few)
    if not (regions or work):
        rewriter.log.note("The outputs take no arithmetic, so there is nothing to compile.")
