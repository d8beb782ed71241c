"""Loop versioning: one form for small requests and another for large ones, behind a branch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphwright_rewriters.graph import Function, Node, Tensor
from graphwright_rewriters.graph.marks import LARGE_BATCH_ATTR
from graphwright_rewriters.passes.loops._base import RARE_ATTR, used_outputs
from graphwright_rewriters.rewriting import Builder, New, Rewriter, Value
from graphwright_rewriters.rewriting.functions import branch, copy_function, naming
from graphwright_rewriters.rewriting.loops import replace_loop
from graphwright_rewriters.rewriting.preheader import Preheader


class Guard(NamedTuple):
    """Which version a request gets."""

    fits: Value
    large_batch: int
    """The least number of rows that gets another than one row does."""


def choose(
    beside: Node,
    guard: Guard,
    values: Mapping[Tensor, Value],
    others: Sequence[Value],
    rewriter: Rewriter,
) -> dict[Tensor, Value]:
    """For each of these tensors, its value where the request fits, and else the other."""
    shapes = list(map(rewriter.facts.shape, values))
    chosen = branch(beside, guard.fits, (list(values.values()), others), shapes, rewriter)
    for node, _ in chosen[:1]:
        node.edit_attrs()[LARGE_BATCH_ATTR].i = guard.large_batch
    return dict(zip(values, chosen, strict=True))


def replace_where(
    guard: Guard, values: Mapping[Tensor, Value], before: Preheader, rewriter: Rewriter
) -> None:
    """Give the loop's results these values where they fit, and run it where they do not."""
    others, copy = _copy_of_loop(list(values), before)
    copy.attrs[RARE_ATTR] = True
    replace_loop(before.loop, choose(before.loop.node, guard, values, others, rewriter), rewriter)


def run_copy_where(guard: Guard, before: Preheader, rewriter: Rewriter) -> Function:
    """Gives the body of the copy, which may then be edited for those requests alone."""
    loop = before.loop
    stackers = {stack.slot: before.stackers(stack) for stack in before.stacks}
    results = [
        result
        for output in used_outputs(loop.node)
        for result in list(map(Tensor, stackers.get(output.port) or ())) or [output]
    ]
    values, copy = _copy_of_loop(results, before)
    cond, body = (copy_function(function, rewriter) for function in (loop.cond, loop.body))
    copy.attrs |= {"cond": naming(cond), "body": naming(body)}
    replace_where(guard, dict(zip(results, values, strict=True)), before, rewriter)
    return body


def _copy_of_loop(results: Sequence[Tensor], before: Preheader) -> tuple[list[Value], New]:
    """With its constants, and the makers and readers of its lists, for other passes to see."""
    node, facts = before.loop.node, before.facts
    makers = {before.start(stack.slot).node for stack in before.stacks if before.stackers(stack)}
    copies: dict[Node, New] = {}

    def copied(tensor: Tensor) -> Value:
        source = tensor.node
        is_inside = source is node or source in makers or tensor in results or source.op == "Const"
        if not is_inside or not facts.is_plain(source):
            return tensor
        if source not in copies:
            copies[source] = Builder.like(source, *map(copied, source.inputs)).named(source.name)
        return copies[source].output(tensor.port)

    return list(map(copied, results)), copies[node]
