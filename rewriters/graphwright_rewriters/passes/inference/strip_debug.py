from __future__ import annotations

from graphwright_rewriters.graph import Node
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter

_SILENT_OPS = ("Assert", "PrintV2")
DEBUG_OPS = (*_SILENT_OPS, "CheckNumerics", "CheckNumericsV2", "Print")


class StripDebug(GraphPass):
    """Remove assertions, numeric checks and prints.

    `Assert` and `PrintV2` become `NoOp`, and `CheckNumerics` and `Print` become `Identity`. Follow
    the pass with `remove_identities` and `prune`, which remove those and what only they needed.
    The model then accepts inputs that it used to reject, so no preset includes this pass.
    """

    name = "strip_debug"
    needs_guards = True
    needs_ops = DEBUG_OPS

    def apply(self, rewriter: Rewriter) -> None:
        for node in rewriter.visit(self.needs_ops, depth=0):
            if not node.is_well_formed:
                rewriter.declined(node, "it lacks inputs or attributes that its op takes")
            else:
                strip(node, rewriter)


def strip(node: Node, rewriter: Rewriter) -> None:
    """Make it a `NoOp`, or an `Identity` of its first input."""
    rewriter.changed(f"{node.op} nodes stripped")
    rewriter.replace(node, Builder(node).op("NoOp") if node.op in _SILENT_OPS else node.inputs[0])
