from __future__ import annotations

import functools
from collections import defaultdict

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.analysis.loops import Loop, own_loops
from graphwright_rewriters.analysis.shapes.feeds import loosened
from graphwright_rewriters.analysis.tensor_lists import (
    MAKING_OPS,
    WRITING_OP,
    TensorList,
    find_lists,
)
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.passes.inference._retype import retype
from graphwright_rewriters.passes.lite import _list_layouts as layouts
from graphwright_rewriters.passes.lite._dense import DenseList
from graphwright_rewriters.passes.lite._strip_mining import (
    SHORT_LENGTH,
    RowWrite,
    row_write_by,
    strip_mine,
)
from graphwright_rewriters.rewriting import Builder, DeclinedError, GraphPass, New, Rewriter
from graphwright_rewriters.rewriting.loops import narrow


class ReplaceLists(GraphPass):
    """Turn tensor lists into plain tensors, so that recurrent nets convert.

    TFLite's converter refuses a list whose elements have an open size, such as the batch. Here
    a list becomes a tensor with a row for each element. A read
    is a gather, and a write an `XlaDynamicUpdateSlice`, which is a built-in op of LiteRT. An open
    size starts at 0, and the first write pads it, so the batch and the length both stay open.

    LiteRT copies a loop's variables in every iteration. So a `While` that only fills such a tensor,
    row by row, is strip-mined: an inner loop fills the square root of its length at a time. The
    shapes that loops declare are narrowed to what their inputs give.

    It leaves a list that is fed, fetched, concatenated, pushed to or popped, one of strings that is
    written, and one that is read by index while its elements may differ in shape. Where the
    original fails, as on an index past the end, the result may not. TensorFlow runs the result only
    with XLA. Follow the pass with `inline_functions` and `prune`.
    """

    name = "replace_lists"
    needs_ops = MAKING_OPS
    needs_xla_for = (WRITING_OP, "TensorArrayWriteV3")

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        lists, effects, loops = find_lists(graph), EffectAnalysis(graph), list(own_loops(graph))
        replacer = _Replacer(lists, rewriter)
        for found in filter(layouts.is_only_read, lists):
            replacer.attempt(found)
        # One layer's list gives the shapes with which the next one's loop starts,
        for loop in loops:
            narrow(loop, rewriter.facts)
            replacer.attempt_in(loop)
        # and an inner loop's list the shape of what the outer one writes.
        for loop in reversed(loops):
            replacer.attempt_in(loop)
        for found in list(replacer.pending):
            replacer.attempt(found)
        for found, reason in replacer.pending.items():
            for maker in found.makers:
                rewriter.declined(maker, reason)
        for loop, fillings in replacer.fillings.items():
            if not effects.of(loop.node):
                strip_mine(loop, fillings, rewriter)
                rewriter.changed("loops strip-mined")


class _Replacer:
    def __init__(self, lists: list[TensorList], rewriter: Rewriter) -> None:
        self.pending = dict.fromkeys(lists, "")
        """Those that are left, each with the reason."""
        self.fillings: defaultdict[Loop, dict[RowWrite, DenseList]] = defaultdict(dict)
        """The long ones that each loop fills."""
        self._rewriter = rewriter
        self._carried = {tensor: found for found in lists for tensor in found.tensors}

    def attempt_in(self, loop: Loop) -> None:
        for found in map(self._carried.get, map(Tensor, loop.body.arguments)):
            if found and found in self.pending:
                writes = [n for n in found.users if n.op == WRITING_OP and n.scope is loop.body]
                filling = row_write_by(writes[0], loop) if len(writes) == 1 else None
                dense = self.attempt(found)
                if filling and dense and (dense.length is None or dense.length > SHORT_LENGTH):
                    self.fillings[loop][filling] = dense

    def attempt(self, found: TensorList) -> DenseList | None:
        facts = self._rewriter.facts
        try:
            if layouts.is_only_read(found):
                dense = DenseList(layouts.checked_dtype(found), None, ())
                shapes = (facts.shape(maker.inputs[0]) for maker in found.makers)
                shape = functools.reduce(loosened, shapes)
            else:
                dense = layouts.layout_of(found, facts)
                shape = dense.shape
        except DeclinedError as refusal:
            self.pending[found] = str(refusal)
            return None
        del self.pending[found]
        _replace(found, dense, shape, self._rewriter)
        return dense


def _replace(found: TensorList, dense: DenseList, shape: Shape | None, rewriter: Rewriter) -> None:
    retype(found.tensors, dense.dtype, shape, rewriter)
    for node in (*found.users, *found.makers):
        if node.is_live:
            rewriter.replace(node, _value_of(node, dense))
    rewriter.changed("lists replaced", len(found.makers))


def _value_of(node: Node, dense: DenseList) -> New:
    build, (rows, *others) = Builder(node), node.inputs
    if node.op == "TensorListReserve":
        return dense.zeros(build, others[0])
    if node.op == WRITING_OP:
        return dense.with_element(build, rows, *others)
    if node.op in layouts.PICKING_OPS:
        return build.gather(rows, others[0], Tparams=dense.dtype)
    if node.op == "TensorListLength":
        return dense.length_of(build, rows)
    return build.op("Identity", rows, T=dense.dtype)
