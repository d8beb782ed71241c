"""The nodes that save and restore checkpoints."""

from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_rewriters.analysis.calls import nodes_that_run
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.walk import data_sources, reach

SAVE_OPS = ("Save", "SaveSlices", "SaveV2", "MergeV2Checkpoints")
RESTORE_OPS = ("Restore", "RestoreSlice", "RestoreV2")


def checkpoint_strings(graph: Graph) -> set[Node]:
    """The string constants that reach a save or restore op. Old savers feed their file name."""
    sources = reach(nodes_that_run(graph, *SAVE_OPS, *RESTORE_OPS), data_sources)
    return {node for node in sources if node.op == "Const" and node.attr("dtype") == DT_STRING}
