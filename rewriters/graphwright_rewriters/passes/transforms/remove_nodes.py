from __future__ import annotations

from dataclasses import dataclass

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.walk import in_order
from graphwright_rewriters.passes.inference.remove_identities import PASSING_OPS, IdentityRemover
from graphwright_rewriters.passes.inference.strip_debug import DEBUG_OPS, strip
from graphwright_rewriters.passes.transforms._defaults import close_input
from graphwright_rewriters.rewriting import GraphPass, Rewriter, Skip, option

_REMOVABLE_OPS = PASSING_OPS | {
    *DEBUG_OPS,
    "EnsureShape",
    "GuaranteeConst",
    "PlaceholderWithDefault",
}


@dataclass(frozen=True)
class RemoveNodes(GraphPass):
    """Remove the nodes with some ops, where they only check their input or hand it on.

    Those are the ops of `remove_identities`, under the same care for branches and loops, and
    `CheckNumerics`, `EnsureShape`, `GuaranteeConst`, `Print` and `Assert`. A
    `PlaceholderWithDefault` that is not named as an input gives way to its constant default.

    Any other op computes something, and is declined. If one of your own hands its input on, first
    turn it into an `Identity` with `rename_op`.
    """

    name = "remove_nodes"
    needs_guards = True
    skips = Skip.DIFFERENTIATED

    op: tuple[str, ...] = option((), "An op to remove.")
    max_inputs: int = option(1, "Leave the nodes that have more inputs than this.", minimum=0)
    of_constants: bool = option(False, "Remove only those that hand on a constant.")

    def __post_init__(self) -> None:
        if not self.op:
            raise ValueError("say what to remove, as in remove_nodes(op=Identity)")

    def apply(self, rewriter: Rewriter) -> None:
        found = in_order(rewriter.nodes(*self.op))
        passing = []
        for node in found:
            if not node.is_live:
                continue
            if self.of_constants and not rewriter.facts.constant_path(Tensor(node)):
                continue
            if refusal := self._refusal(node) or close_input(node):
                rewriter.declined(node, refusal)
                continue
            if node.op not in PASSING_OPS:
                strip(node, rewriter)
            passing.append(node)
        remover = IdentityRemover(rewriter)
        for node in passing:
            if node.is_live and node in node.scope.pinned:
                rewriter.declined(node, "callers name it, so it stays")
            elif node.is_live:
                remover.remove(node)

    def _refusal(self, node: Node) -> str | None:
        if node.op not in _REMOVABLE_OPS:
            return f"{node.op} is not known to hand its input on, so the answers could change"
        if not node.is_well_formed:
            return "it lacks inputs or attributes that its op takes"
        if len(node.inputs) > self.max_inputs:
            return f"it has {len(node.inputs)} inputs, which is more than max_inputs"
        return None
