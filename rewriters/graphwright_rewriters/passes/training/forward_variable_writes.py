from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

from graphwright_rewriters.analysis.effects import ANY, EffectAnalysis
from graphwright_rewriters.analysis.happens_before import HappensBefore
from graphwright_rewriters.analysis.regions import Accesses, Region, regions_of
from graphwright_rewriters.graph import Function, Node
from graphwright_rewriters.graph.walk import behind_identities
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter

_ARITHMETIC = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_READ, _ASSIGN = "ReadVariableOp", "AssignVariableOp"
_OPERANDS = {_READ: 1, _ASSIGN: 2, **dict.fromkeys(_ARITHMETIC, 2)}


@dataclass(frozen=True)
class ForwardVariableWrites(GraphPass):
    """In a replicated region, reduce each variable's updates to one read and one last write.

    `v += x` and `v -= x` become a read, the arithmetic and an assignment. A read that is ordered
    after an assignment takes that value instead. An assignment that is always overwritten, and a
    read that nothing uses, become a `NoOp` of the same name.

    Optimizers update variables in this way and read them afterwards, so this is what lets
    `hoist_replicated_writes` move their writes. Accesses that the graph leaves unordered, or that
    sit in a Switch/Merge branch or loop, are left as they are.
    """

    name = "forward_variable_writes"
    keeps_dead_nodes = True

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        for region in regions_of(graph):
            order, variables = _variables(region, EffectAnalysis(graph))
            for variable in variables:
                _split_updates(region, variable, order, rewriter)
            order, variables = _variables(region, EffectAnalysis(graph))
            for variable in variables:
                _forward_reads(variable, order, rewriter)
                _drop_dead_accesses(variable, order, rewriter)


@dataclass
class _Variable:
    plain: list[Node]
    """The reads and writes that are surely of this variable and always run, in order."""
    others: list[Node]
    """Whatever else may touch it."""

    def writers(self) -> list[Node]:
        return [node for node in (*self.plain, *self.others) if node.op not in (_READ, "Identity")]


def _variables(region: Region, effects: EffectAnalysis) -> tuple[HappensBefore, list[_Variable]]:
    accesses = Accesses(region, effects)
    order = accesses.order()
    plain: defaultdict[object, list[Node]] = defaultdict(list)
    for node in order.nodes:
        if (
            node in region
            and node not in region.nested
            and len(node.inputs) == _OPERANDS.get(node.op)
        ):
            resources = effects.resources(node.inputs[0])
            is_certain = len(resources) == 1 and ANY not in resources
            plain[resources if is_certain else behind_identities(node.inputs[0])].append(node)
    variables = []
    for nodes in plain.values():
        own = set(nodes)
        everything = accesses.to(effects.resources(nodes[0].inputs[0]))
        variables.append(_Variable(nodes, [node for node in everything if node not in own]))
    return order, variables


def _split_updates(
    region: Region, variable: _Variable, order: HappensBefore, rewriter: Rewriter
) -> None:
    writers = variable.writers()
    for node in variable.plain:
        if node.op not in _ARITHMETIC:
            continue
        if not all(order.is_ordered(node, other) for other in writers):
            rewriter.declined(
                node, "another write is not ordered against it, so it must stay atomic"
            )
            continue
        handle, amount = node.inputs
        build, dtype, marks = Builder(node), node.attr("dtype"), region.marks
        read = build.op(_READ, handle, role="read", dtype=dtype, **marks)
        # The update came after its operand, which may be all that orders it after a write.
        read.after([region.metadata, *node.controls, amount.node])
        value = build.op(_ARITHMETIC[node.op], read, amount, role="value", **marks)
        rewriter.replace(node, build.op(_ASSIGN, handle, value.after([region.metadata])))
        region.members.update((new.node, None) for new in (read, value) if new.node)
        rewriter.changed("updates split")


def _forward_reads(variable: _Variable, order: HappensBefore, rewriter: Rewriter) -> None:
    writers = variable.writers()
    last_write = None
    for node in variable.plain:
        if node.op == _ASSIGN:
            last_write = node
        elif node.op == _READ and last_write and order.reaches(last_write, node):
            if all(order.reaches(w, last_write) or order.reaches(node, w) for w in writers):
                rewriter.replace(node, last_write.inputs[1])
                rewriter.changed("reads forwarded")
            else:
                rewriter.declined(node, "something else may write the variable before this read")


def _drop_dead_accesses(variable: _Variable, order: HappensBefore, rewriter: Rewriter) -> None:
    scope = variable.plain[0].scope
    # A caller of the top level runs only what an output needs. A function runs all its effects.
    outputs = [] if isinstance(scope, Function) else list(scope.pinned)
    for node in variable.plain:
        if node.op == _READ and not node.uses and node not in outputs:
            rewriter.replace(node, Builder(node).op("NoOp"))
            rewriter.changed("unused reads dropped")
    live = [node for node in variable.plain if node.op not in ("Identity", "NoOp")]
    for node, following in itertools.pairwise(live):
        if node.op == following.op == _ASSIGN and order.reaches(node, following):
            unseen = all(
                order.reaches(a, node) or order.reaches(following, a)
                for a in (*live, *variable.others)
            )
            always = all(
                order.reaches(following, end) for end in outputs if order.reaches(node, end)
            )
            if unseen and always:
                rewriter.replace(node, Builder(node).op("NoOp"))
                rewriter.changed("overwritten writes dropped")
