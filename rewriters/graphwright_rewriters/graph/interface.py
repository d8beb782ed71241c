"""Which tensors callers feed and fetch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.ir import Graph, Node, Tensor
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.graph.walk import ancestors, reach
from graphwright_rewriters.support.phrases import did_you_mean


def set_interface(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Record and pin the graph's inputs and outputs.

    With no outputs named, they are the nodes that nothing consumes. Placeholders that the outputs
    need are inputs whether they are named or not.
    """
    named = [find_input(graph, name) for name in inputs]
    fetched = [find_output(graph, name) for name in outputs]
    graph.outputs = list(
        dict.fromkeys(fetched or (t for node in unconsumed(graph) for t in results_of(node)))
    )
    roots = [tensor.node for tensor in graph.outputs]
    graph.spare_outputs = set() if fetched else set(roots).difference(t.node for t in named)
    needed = needed_nodes(roots, named) if named else ancestors(roots)
    placeholders = [Tensor(node) for node in graph.main.with_op(*PLACEHOLDER_OPS) if node in needed]
    graph.inputs = list(dict.fromkeys([*named, *placeholders]))
    graph.named_inputs = list(dict.fromkeys(named))
    graph.main.pinned.update((tensor.node, None) for tensor in (*graph.inputs, *graph.outputs))


def fed_nodes(graph: Graph) -> set[Node]:
    """The nodes whose values a caller may replace, so that nothing may be assumed about them."""
    return {node for node, _ in (*graph.inputs, *graph.fed_by_loader)}


def unconsumed(graph: Graph) -> list[Node]:
    return [node for node in graph.main if not node.uses and not node.control_users]


def results_of(node: Node) -> list[Tensor]:
    """What fetching a node stands for. An op with no output is given as port 0."""
    # The other outputs of batch normalization are for its gradient alone.
    count = 1 if node.op.startswith("FusedBatchNorm") else output_count(node) or 1
    return [Tensor(node, port) for port in range(count)]


def needed_nodes(roots: Iterable[Node], fed: Iterable[Tensor]) -> dict[Node, None]:
    """The nodes that TensorFlow runs to compute the roots when these tensors are fed."""
    return reach(roots, unfed_predecessors(fed))


def unfed_predecessors(fed: Iterable[Tensor]) -> Callable[[Node], list[Node]]:
    """A step for `reach` that goes to a node's predecessors, but not through a fed tensor."""
    cut = set(fed)
    # Fetching a fed tensor returns the feed, so a node with no other output never has to run.
    replaced = {node for node, _ in cut if output_count(node) == 1 and not node.control_users}

    def step(node: Node) -> list[Node]:
        if node in replaced:
            return []
        return [*(tensor.node for tensor in node.inputs if tensor not in cut), *node.controls]

    return step


def find_input(graph: Graph, name: str) -> Tensor:
    return _find(graph, name, ErrorReason.UNKNOWN_INPUT, "input", may_be_op=False)


def find_output(graph: Graph, name: str) -> Tensor:
    return _find(
        graph, name.removeprefix("^"), ErrorReason.UNKNOWN_OUTPUT, "output", may_be_op=True
    )


def _find(
    graph: Graph, name: str, reason: ErrorReason.ValueType, role: str, *, may_be_op: bool
) -> Tensor:
    tensor = graph.main.find_tensor(name)
    if tensor is None:
        hint = did_you_mean(name, reversed(list(graph.main.names())))
        raise InvalidInputError(
            reason,
            f"The {role} {name!r} is not in the graph.{hint} "
            "`graphwright inspect` lists a model's inputs and likely outputs.",
        )
    count = output_count(tensor.node)
    if count is not None and tensor.port >= count and not (may_be_op and name == tensor.node.name):
        raise InvalidInputError(
            reason,
            f"The {role} {name!r} is not in the graph: {tensor.node.name!r} is a "
            f"{tensor.node.op} with {count} outputs, numbered from 0.",
        )
    return tensor


def drop_input(tensor: Tensor) -> None:
    """Callers no longer feed it, so its node may go unless they fetch it."""
    scope = tensor.node.scope
    graph = scope.graph
    graph.inputs = [other for other in graph.inputs if other != tensor]
    graph.named_inputs = [other for other in graph.named_inputs if other != tensor]
    if tensor not in graph.outputs:
        scope.pinned.pop(tensor.node, None)
