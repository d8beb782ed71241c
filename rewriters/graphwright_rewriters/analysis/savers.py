"""The nodes that save and restore checkpoints."""

from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.calls import nodes_that_run
from graphwright_rewriters.graph.traits import RESTORE_OPS, SAVE_OPS
from graphwright_rewriters.graph.walk import data_sources, reach


def checkpoint_strings(graph: Graph) -> set[Node]:
    """The string constants that reach a save or restore op. Old savers feed their file name."""
    sources = reach(nodes_that_run(graph, *SAVE_OPS, *RESTORE_OPS), data_sources)
    return {node for node in sources if node.op == "Const" and node.attr("dtype") == DT_STRING}


def saver_nodes(graph: Graph) -> dict[Node, None]:
    """What follows from a saver's file name: one that is both saved to and restored from."""

    def strings_read(node: Node) -> list[Node]:
        return [tensor.node for tensor in node.inputs if tensor.dtype == DT_STRING]

    saved, restored = (
        reach(nodes_that_run(graph, *ops), strings_read) for ops in (SAVE_OPS, RESTORE_OPS)
    )
    names = [node for node in graph.main if node in saved and node in restored]
    return reach(names, Node.successors)
