from __future__ import annotations

from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.passes.loops._base import RARE_ATTR, editable_loops
from graphwright_rewriters.passes.loops._blocks import (
    MAY_BE_LARGE,
    fits_kernel,
    known_rows,
    most_rows,
    small_batch,
)
from graphwright_rewriters.passes.loops._cells import CellFinder
from graphwright_rewriters.passes.loops._sequences import replace_with_block
from graphwright_rewriters.passes.loops._steps import fuse_steps
from graphwright_rewriters.passes.loops._versions import run_copy_where
from graphwright_rewriters.passes.serving._base import ServingPass
from graphwright_rewriters.rewriting import DeclinedError, Rewriter
from graphwright_rewriters.rewriting.preheader import Preheader
from graphwright_rewriters.targets import Feature


class FuseCells(ServingPass):
    """Run the cells of LSTMs and GRUs as TensorFlow's block kernels.

    A cell is known by its arithmetic, so it may come from Keras, from TensorFlow 1 or from your own
    code, with its gates in any order, and with peepholes.

    - A loop that only runs an LSTM over a sequence becomes one `BlockLSTMV2`. It may be masked,
      reversed, stateful or limited by each row's length.
    - So do the steps of an unrolled LSTM, and a cell in a loop that does more, if its batch is
      known.
    - A GRU's cell becomes a `GRUBlockCell` if it resets its state before the product. Keras's
      default, `reset_after=True`, has no such kernel. The kernel does not broadcast, so in a loop
      the batch has to be known, or the input joined to the state as TensorFlow 1 has it.

    The kernels are slower on a large state. So where the batch is open, the separate ops stay
    behind a branch, for requests whose batch times its width is over 2,048. The weights are then
    stored in both layouts. The pass leaves cells of over 131,072 weights, and cells with other
    activations. The result has no gradient.
    """

    name = "fuse_cells"
    requires = Feature.TENSORFLOW | Feature.CPU
    needs_constants = True

    def applies_to(self, graph: Graph) -> bool:
        return graph.has_op("Sigmoid") and graph.has_op("Tanh")

    def apply(self, rewriter: Rewriter) -> None:
        finder, settled = CellFinder(rewriter.facts), set()
        for before in editable_loops(rewriter):
            if (
                RARE_ATTR in before.loop.node.proto.attr
                or _settle_lstm(before, finder, rewriter)
                or _settle_gru(before, finder, rewriter)
            ):
                settled.add(before.loop.body)
        for scope in rewriter.scopes:
            if scope not in settled and scope.has_op("Sigmoid"):
                fuse_steps(scope, rewriter)


def _settle_lstm(before: Preheader, finder: CellFinder, rewriter: Rewriter) -> bool:
    """Says whether nothing is left to be done in the loop's body."""
    cells = list(filter(None, map(finder.lstm, before.loop.body.with_op("Mul"))))
    if len(cells) != 1:
        return False
    if fits_kernel(cells[0], rewriter):
        try:
            replace_with_block(cells[0], before, rewriter)
        except DeclinedError as error:
            rewriter.declined(before.loop.node, str(error))
            return False
        rewriter.changed("LSTM loops fused")
    return True


def _settle_gru(before: Preheader, finder: CellFinder, rewriter: Rewriter) -> bool:
    """The same for GRUs whose batch is open, which get their kernel in a copy of the loop."""
    loop = before.loop
    found = filter(None, map(finder.gru, loop.body.with_op(*ADD_OPS)))
    cells = [c for c in found if c.is_joined and fits_kernel(c, rewriter)]
    if not cells or known_rows(widest := min(cells, key=most_rows), rewriter.facts):
        return False
    if before.effects or (slot := loop.slot_of(widest.operands[1])) is None:
        rewriter.declined(widest.new_h.node, MAY_BE_LARGE)
    else:
        guard = small_batch(before.start(slot), widest)
        fuse_steps(run_copy_where(guard, before, rewriter), rewriter, is_small=True)
    return True
