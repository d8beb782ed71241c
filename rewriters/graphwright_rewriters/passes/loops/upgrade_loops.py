from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_VARIANT

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.traits import PRODUCT_OPS
from graphwright_rewriters.passes.loops._arrays import TensorArray, to_list
from graphwright_rewriters.passes.loops._frames import Frame, functionalize
from graphwright_rewriters.rewriting import GraphPass, Rewriter

_COSTLY_OPS = PRODUCT_OPS | {"Conv2D"}


class UpgradeLoops(GraphPass):
    """Turn TensorFlow 1's tensor arrays into tensor lists, and the loops round them into `While`.

    `dynamic_rnn`, `map_fn` and `scan` are built from both, and TFLite's converter takes no
    `TensorArray`. After this pass, `replace_lists` and the loop passes treat them as they do
    TensorFlow 2's.

    It leaves an array that is concatenated, split or differentiated, and one whose flow does not
    order all its writes. It leaves a loop that has neither a list nor a product, and one that uses
    a variable or a table, so run `freeze` and `prune` first.
    """

    name = "upgrade_loops"
    needs_ops = ("TensorArrayV3", "LoopCond")

    def apply(self, rewriter: Rewriter) -> None:
        for maker in list(rewriter.nodes("TensorArrayV3")):
            array = TensorArray.of(maker)
            if refusal := array.refusal(rewriter.facts):
                rewriter.declined(maker, refusal)
            else:
                to_list(array, rewriter)
                rewriter.changed("arrays turned into lists")
        depths = LoopDepths.of(rewriter.graph)
        for node in sorted(rewriter.nodes("LoopCond"), key=depths.at, reverse=True):
            frame = Frame.of(node)
            if not any(n.op in _COSTLY_OPS or Tensor(n).dtype == DT_VARIANT for n in frame.nodes):
                continue
            if refusal := frame.refusal(rewriter.facts):
                rewriter.declined(node, refusal)
            else:
                functionalize(frame, rewriter)
                rewriter.changed("loops turned into While")
