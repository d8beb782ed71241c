from __future__ import annotations

from graphwright_rewriters.graph.walk import forward_predecessors, topological_order
from graphwright_rewriters.rewriting import GraphPass, Rewriter


class SortByExecutionOrder(GraphPass):
    """List every node after those that it reads or waits for, for runtimes that go down the file.

    The one exception is the edge that closes a Switch/Merge loop. Other passes add their nodes at
    the end, so run this one last.
    """

    name = "sort_by_execution_order"

    def apply(self, rewriter: Rewriter) -> None:
        for scope in rewriter.scopes:
            early = [
                node
                for node in scope.nodes()
                if node.op != "_Retval"
                and any(source.serial > node.serial for source in forward_predecessors(node))
            ]
            if early:
                rewriter.reorder(scope, topological_order(scope))
                rewriter.changed("nodes moved after their inputs", len(early))
