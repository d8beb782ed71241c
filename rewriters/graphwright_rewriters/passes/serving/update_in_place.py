from __future__ import annotations

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.traits import ALIASING_OPS, FLOW_OPS, SOMETIMES_ALIASING_OPS
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.passes.inference.simplify.slices import clamped
from graphwright_rewriters.passes.serving._base import ServingPass, runs_on_cpu
from graphwright_rewriters.rewriting import Builder, New, Rewriter
from graphwright_rewriters.targets import Feature

_VIEWING_OPS = (ALIASING_OPS | SOMETIMES_ALIASING_OPS) - FLOW_OPS
_MAX_RANK = 8


class UpdateInPlace(ServingPass):
    """Write a decoder's new keys and values into its cache without copying the cache.

    Hugging Face's `generate` does that with `XlaDynamicUpdateSlice`, which TensorFlow compiles by
    itself, and which copies all of its input. It becomes a `TensorStridedSliceUpdate` that waits
    for the cache's other readers, and so can keep the buffer. The result then needs no XLA, and
    runs in TensorFlow Serving with default flags. No value changes. Run it after
    `remove_identities`, which would take those waits away.
    """

    name = "update_in_place"
    requires = Feature.TENSORFLOW | Feature.CPU
    needs_ops = ("XlaDynamicUpdateSlice",)

    def apply(self, rewriter: Rewriter) -> None:
        facts = rewriter.facts
        for node in rewriter.nodes(*self.needs_ops):
            if not (facts.is_plain(node) and runs_on_cpu(node)) or facts.reads_reference(node):
                continue
            ranks = {len(facts.shape(tensor) or ()) for tensor in node.inputs[:2]}
            if len(ranks) > 1 or not 0 < (rank := ranks.pop()) <= _MAX_RANK:
                rewriter.declined(node, f"its rank is not known to be from 1 to {_MAX_RANK}")
            else:
                rewriter.replace(node, _update(node, rank).after(_other_readers(node)))
                rewriter.changed("updates made in place")


def _update(node: Node, rank: int) -> New:
    build, (cache, window, start) = Builder(node), node.inputs
    room, sizes = (build.op("Shape", tensor, out_type=start.dtype) for tensor in (cache, window))
    begin = clamped(build, start, build.op("Sub", room, sizes, role="room"))
    strides = build.constant([1] * rank, start.base_dtype, "strides")
    end = build.op("AddV2", begin, sizes, role="end")
    return build.op("TensorStridedSliceUpdate", cache, begin, end, strides, window)


def _other_readers(update: Node) -> list[Node]:
    """Those that hold the buffer of a loop's variable, and that the update can wait for."""
    cache, scope = update.inputs[0], update.scope
    if cache.node.op != "_Arg" or scope.has_op(*FLOW_OPS):
        return []
    later = reach([update], Node.successors)
    views = reach([cache.node], lambda node: [n for n, _ in node.uses if n.op in _VIEWING_OPS])
    readers = (n for view in views for n, _ in view.uses if n not in views and n not in later)
    return [node for node in dict.fromkeys(readers) if node.is_pure and node.op != "_Retval"]
