"""Stand-ins for the lookup tables that a step is handed, whose contents never leave the job."""

from __future__ import annotations

from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.handles import Origins
from graphwright_rewriters.rewriting import Builder, Rewriter


def stand_in_for_tables(graph: Graph) -> None:
    """Each becomes an empty table, so that every key gets the default."""
    lookups = [node for node in graph.with_op("LookupTableFindV2") if node.is_well_formed]
    if not lookups:
        return
    origins, rewriter = Origins(graph), Rewriter(graph)
    for lookup in lookups:
        table = origins.of(lookup.inputs[0])
        if table and table.op == "Placeholder" and table.scope is graph.main:
            dtypes = {"key_dtype": lookup.attr("Tin"), "value_dtype": lookup.attr("Tout")}
            empty = Builder(table).op("MutableHashTableV2", shared_name=table.name, **dtypes)
            rewriter.reset(table, empty)
