from __future__ import annotations

from dataclasses import dataclass

from graphwright_rewriters.analysis.regions import regions_of
from graphwright_rewriters.replication.expansion import expand
from graphwright_rewriters.rewriting import GraphPass, Rewriter


@dataclass(frozen=True)
class ExpandReplicas(GraphPass):
    """Turn each replicated region into plain nodes, one set a replica, so that it runs on a CPU.

    A node `n` becomes `n/replica_0`, `n/replica_1` and so on, and `CrossReplicaSum` becomes a real
    sum over each group. Each replica sees a shared variable's value at entry plus its own writes,
    and replica 0's last write stands. Verification runs a replicated graph in this way.

    A region is left alone if it sums across replicas inside a function, or writes to something that
    cannot be copied for each replica, such as a table.
    """

    name = "expand_replicas"

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        for region in regions_of(graph):
            if refusal := expand(region, rewriter):
                rewriter.declined(region.metadata, refusal)
            else:
                rewriter.changed("regions expanded")
