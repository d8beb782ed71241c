"""The ops that may run: those that touch nothing but tensors and their session's own resources.

`is_stateful` is no guide, since `ReadFile`, `Abort` and `PyFuncStateless` are all stateless. Nor
are an op's traits, which say what a rewrite may assume of it.
"""

from __future__ import annotations

import functools

from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.graph import Graph, Node, attrs
from graphwright_rewriters.graph import op_groups as groups

ALLOWED = (
    *(groups.STRUCTURE, groups.CONTROL_FLOW, groups.CHECKS, groups.LISTS),
    *(groups.MATHS, groups.LINEAR_ALGEBRA, groups.ARRAYS, groups.SPARSE_AND_RAGGED),
    *(groups.NEURAL_NETWORKS, groups.QUANTIZATION, groups.IMAGES_AND_AUDIO),
    *(groups.STRINGS_AND_PARSING, groups.STATELESS_RANDOM, groups.SEEDED_RANDOM),
    *(groups.RESOURCE_MAKERS, groups.RESOURCE_READERS, groups.RESOURCE_WRITERS),
)
_LISTED = groups.pattern_for(*ALLOWED)
_RUNS_FUNCTIONS = groups.pattern_for(groups.CONTROL_FLOW)


@functools.lru_cache(maxsize=4096)
def is_listed(op: str) -> bool:
    """Whether this is a registered op on the list. A node with it may still be refused."""
    return bool(_LISTED.fullmatch(op) and op_def_registry.get(op))


def is_always_allowed(op: str, graph: Graph) -> bool:
    """Whether every node with this op may run, so that `is_allowed` need not be asked."""
    return op not in graph.functions and _needs_no_look(op)


@functools.lru_cache(maxsize=4096)
def _needs_no_look(op: str) -> bool:
    return is_listed(op) and op != "PrintV2" and not _RUNS_FUNCTIONS.fullmatch(op)


def is_allowed(node: Node) -> bool:
    """Whether the node itself may run, whatever is in the functions that it calls."""
    functions = node.scope.graph.functions
    if node.op in functions:
        # Which of the two TensorFlow would take is not worth relying on.
        if op_def_registry.get(node.op):
            return False
    elif _needs_no_look(node.op) or not is_listed(node.op):
        return is_listed(node.op)
    elif node.op == "PrintV2":
        stream = attrs.lookup(node.proto, node.op_def, "output_stream")
        return stream is not None and stream.s.startswith((b"stdout", b"stderr", b"log("))
    # TensorFlow turns a branch or a body into a node whose op is that name, whatever it names.
    return all(
        name in functions and not op_def_registry.get(name)
        for name in attrs.function_names(node.proto)
    )
