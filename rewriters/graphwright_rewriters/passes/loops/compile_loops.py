from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.passes.loops._base import LoopPass, editable_loops
from graphwright_rewriters.passes.loops._light import is_for_xla, unfuse_products
from graphwright_rewriters.passes.serving._compilable import refusals, xla_regions
from graphwright_rewriters.passes.serving._compiling import compile_regions, is_worth
from graphwright_rewriters.rewriting import Rewriter
from graphwright_rewriters.targets import Feature


class CompileLoops(LoopPass):
    """Have XLA compile the arithmetic in the body of each small recurrence.

    It does nothing unless the [target](targets.md) has `+xla`. XLA compiles at the first call, and
    again for each new size of batch, but not for a new number of steps. The pass leaves loops of
    over 65,536 weights, on which XLA is slower, and it leaves lookups and lists outside.
    """

    name = "compile_loops"
    requires = Feature.TENSORFLOW | Feature.CPU

    def applies_to(self, graph: Graph) -> bool:
        return graph.context.target.has(Feature.XLA) and super().applies_to(graph)

    def apply(self, rewriter: Rewriter) -> None:
        for before in editable_loops(rewriter):
            if is_for_xla(before.loop, rewriter.facts):
                rewriter.changed("loop bodies compiled", _compile(before.loop, rewriter))


def _compile(loop: Loop, rewriter: Rewriter) -> bool:
    unfuse_products(loop, rewriter)
    refused = refusals(loop.body, rewriter.facts, ())
    # With the counters, one step would have to end before the next one's lookups began.
    refused |= {node: "it is no float" for node in refused if Tensor(node).dtype != DT_FLOAT}
    regions = list(filter(is_worth, xla_regions(refused, rewriter.facts)))
    compile_regions(regions, rewriter)
    return bool(regions)
