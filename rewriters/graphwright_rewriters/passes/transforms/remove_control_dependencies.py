from __future__ import annotations

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import Effect, effect_of
from graphwright_rewriters.graph.walk import in_order
from graphwright_rewriters.passes.inference._prerequisites import Prerequisites
from graphwright_rewriters.passes.inference.remove_identities import drop_needless_controls
from graphwright_rewriters.rewriting import GraphPass, Rewriter, Skip


class RemoveControlDependencies(GraphPass):
    """Remove the control edges that no answer depends on, also those from assertions and prints.

    An edge stays if it orders a read or a write of state or an unknown op, or keeps a node in a
    Switch/Merge branch or loop. Follow the pass with `prune`, which removes what only ran for the
    sake of an edge. The model may then accept inputs that it used to reject.
    """

    name = "remove_control_dependencies"
    needs_guards = True
    skips = Skip.DIFFERENTIATED

    def apply(self, rewriter: Rewriter) -> None:
        before = _PrerequisitesBesidesChecks(rewriter.graph)
        for node in in_order(node for scope in rewriter.scopes for node in scope.controlled):
            if is_compiled(node.proto):
                rewriter.declined(node, "it belongs to a compiled or replicated cluster")
                continue
            drop_needless_controls(node, before, rewriter)
            if node.controls:
                reason = "its control edges order an effect, or keep it in a branch or a loop"
                rewriter.declined(node, reason)


class _PrerequisitesBesidesChecks(Prerequisites):
    def _is_worth_waiting_for(self, node: Node) -> bool:
        is_check = node.op == "EnsureShape" or effect_of(node.op) == Effect.CHECK
        return not is_check and super()._is_worth_waiting_for(node)
