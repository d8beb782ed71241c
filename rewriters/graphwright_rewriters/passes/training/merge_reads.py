from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from graphwright_rewriters.graph import Function, Node, Tensor
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import IN_PLACE_OPS
from graphwright_rewriters.graph.walk import in_order
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter


@dataclass(frozen=True)
class MergeReads(GraphPass):
    """Read a variable once where it is read many times, and not at all where nothing uses it.

    Keras reads the learning rate and the step count again for each variable that it updates. Once
    those reads are one, `merge_duplicates` leaves one copy of all the scalar work that follows.

    Two reads merge if they are on one device and wait for the same nodes, so no write is ordered
    between them. What waited for either then waits for the one that stays.
    """

    name = "merge_reads"
    needs_ops = ("ReadVariableOp",)

    def apply(self, rewriter: Rewriter) -> None:
        may_share = not rewriter.graph.has_op(*IN_PLACE_OPS)
        for scope in rewriter.scopes:
            first: dict[Hashable, Node] = {}
            for read in in_order(scope.with_op("ReadVariableOp")):
                is_fetched = read in scope.pinned and not isinstance(scope, Function)
                if is_fetched or not rewriter.facts.is_plain(read) or is_compiled(read.proto):
                    continue
                place = read.inputs[0], read.device, read.attr("dtype"), frozenset(read.controls)
                if not read.uses:
                    # A handle that is computed may be in a branch or a loop, or follow an effect.
                    if not read.inputs[0].node.predecessors():
                        _remove(read, list(read.controls), rewriter)
                        rewriter.changed("unused reads removed")
                elif may_share and (twin := first.setdefault(place, read)) is not read:
                    rewriter.replace_all_uses(Tensor(read), Tensor(twin))
                    _remove(read, [twin], rewriter)
                    rewriter.changed("reads merged")


def _remove(read: Node, instead: list[Node], rewriter: Rewriter) -> None:
    """A function names its reads among its effects, so there the name stays."""
    if read in read.scope.pinned:
        rewriter.reset(read, Builder(read).op("NoOp").after(instead))
    else:
        rewriter.bypass(read, (), instead)
