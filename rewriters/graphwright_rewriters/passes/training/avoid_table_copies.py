from __future__ import annotations

from dataclasses import dataclass

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter

_BY_ROW_OPS = (
    "ResourceScatterAdd",
    "ResourceScatterSub",
    "ResourceScatterUpdate",
    "ResourceGather",
)
_WHOLE_OPS = ("ReadVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_SWITCH = "DisableCopyOnRead"
_MIN_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class AvoidTableCopies(GraphPass):
    """Keep TensorFlow from copying an embedding's table, or its slots, at every step.

    Once some rows of a variable have been read or written, TensorFlow copies all of it whenever it
    is read or updated whole, so that rows can be written without a lock. This puts a
    `DisableCopyOnRead` before each such op. A value that is still in use is then copied by the
    next write, so no result changes.

    It leaves variables of under 16,384 elements, and whatever XLA compiles.
    """

    name = "avoid_table_copies"
    needs_ops = _BY_ROW_OPS

    def scopes(self, graph: Graph) -> list[Scope]:
        compiled = functions_set_apart(graph)
        return [scope for scope in graph.scopes() if scope.name not in compiled]

    def apply(self, rewriter: Rewriter) -> None:
        effects = EffectAnalysis(rewriter.graph)
        for scope in rewriter.scopes:
            by_row = {
                resource
                for node in scope.with_op(*_BY_ROW_OPS)
                for handle in node.inputs[:1]
                for resource in effects.resources(handle)
            }
            kernels = (op for op in scope.ops() if op.startswith("ResourceApply"))
            for node in scope.with_op(*_WHOLE_OPS, *kernels) if by_row else ():
                handles = [t for t in node.inputs if by_row & effects.resources(t)]
                _switch_off_copies(node, handles, rewriter)


def _switch_off_copies(node: Node, handles: list[Tensor], rewriter: Rewriter) -> None:
    waits, facts = list(node.controls), rewriter.facts
    is_done = any(source.op == _SWITCH for source in waits)
    if is_done or is_compiled(node.proto) or not facts.is_plain(node):
        return
    for handle in handles:
        if (element_count(facts.variable_shape(handle)) or 0) >= _MIN_ELEMENTS:
            switch = Builder(node).op(_SWITCH, handle).after(waits)
            rewriter.add_control(node, rewriter.add(node.scope, switch))
            rewriter.changed("copies avoided")
