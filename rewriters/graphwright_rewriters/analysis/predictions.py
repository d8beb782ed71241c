"""A guess at what a graph that was saved in training computes, apart from its training."""

from __future__ import annotations

import re
from collections.abc import Iterable

from graphwright_rewriters.analysis.frames import nested_nodes
from graphwright_rewriters.analysis.outputs import likely_outputs
from graphwright_rewriters.analysis.savers import saver_nodes
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors, traits
from graphwright_rewriters.graph.traits import MEASURING_OPS
from graphwright_rewriters.graph.walk import (
    behind_identities,
    data_sources,
    reach,
    topological_order,
)
from graphwright_rewriters.isolation.allowlist import is_listed

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
_LOSS_SCOPE = re.compile(r"loss|entropy", re.IGNORECASE)
_OPTIMIZER_OP = re.compile(r"(Resource)?(Sparse)?Apply")
_UPDATE_OP = re.compile(r"Assign|(Resource)?(Scatter(?!Nd$)|CountUpTo|StridedSliceAssign)")
_READER_OP = re.compile(r"IteratorGetNext|QueueDequeue|Unstage")
_SHAPE_OPS = MEASURING_OPS | {"ZerosLike", "OnesLike"}
# What these make of weights is a penalty, as in weight decay, and no layer.
_PENALTY_OPS = traits.REDUCTION_OPS | {"L2Loss", "EuclideanNorm"}
_SCORING_OPS = ("Softmax", "Sigmoid")
# What may follow a model's last weights, and still be part of the model.
_HEAD_OPS = frozenset(
    {"Identity", "Reshape", "Squeeze", "DepthToSpace", "Softmax", "LogSoftmax", "Sigmoid"}
    | {"Tanh", "Relu", "Softplus"}
)


def predictions(graph: Graph) -> list[Tensor]:
    """The likely outputs without the savers, summaries, initializers and updates, the best first.

    Those that need no label come before losses and metrics, and deeper ones before shallower.
    """
    flow = _ForwardFlow(graph)
    likely = likely_outputs(graph)
    ends = [tensor for tensor in likely if flow.is_result(tensor.node)]
    learned = [tensor for tensor in ends if flow.layers.get(tensor.node)]
    if flow.training and learned:
        ends = learned
    covered = reach((t.node for t in ends if t.node not in flow.labelled), data_sources)
    heads = [Tensor(node) for node in flow.heads() if node not in covered]
    if flow.training and heads:
        ends = [*learned, *heads]
    if not flow.labelled.keys() >= {tensor.node for tensor in ends}:
        # A loss that waits for its moving average would keep that a variable.
        updating = reach((n for n in graph.main if _UPDATE_OP.match(n.op)), Node.successors)
        ends = [t for t in ends if t.node not in flow.labelled or t.node not in updating]
    return sorted(
        dict.fromkeys(ends or likely),
        key=lambda t: (t.node in flow.labelled, -flow.layers.get(t.node, -1)),
    )


class _ForwardFlow:
    """How data and weights meet in the forward part of a graph."""

    def __init__(self, graph: Graph) -> None:
        scope = self._scope = graph.main
        self.training = reach(filter(_trains, scope), Node.successors)
        self._ignored = self.training | saver_nodes(graph)
        self.layers: dict[Node, int] = {}
        """For each node whose values follow the data, how many weights it has been through."""
        self._weighted: list[Node] = []
        weights = set(filter(_is_weight, scope.with_op(*traits.VARIABLE_OPS))) - self._statistics()
        for node in topological_order(scope):
            if node in self._ignored or node.op in _SHAPE_OPS:
                continue
            sources = data_sources(node)
            depths = [self.layers[source] for source in sources if source in self.layers]
            meets_weights = not weights.isdisjoint(sources)
            if depths or _is_data(node):
                self.layers[node] = max(depths, default=0) + meets_weights
                self._weighted += [node] * meets_weights
            elif meets_weights and node.op not in _PENALTY_OPS:
                weights.add(node)
        # What leaves a Switch/Merge loop has met the weights inside it, by way of a back edge.
        for node in reach(self._weighted, self._users):
            self.layers[node] = max(self.layers.get(node, 0), 1)
        inside = reach(self._weighted, self._data_sources)
        labels = (n for n in scope if _is_data(n) and self._weighted and n not in inside)
        # An iterator gives features and labels from one node, so a label is known by its port.
        ports = (t for n in inside if _READER_OP.match(n.op) for t in n.outputs)
        unused = (t for t in ports if not any(use.node in inside for use in t.uses))
        readers = [use.node for tensor in unused for use in tensor.uses]
        self.labelled = reach([*labels, *readers], self._users)

    def _statistics(self) -> set[Node]:
        """The variables that keep track of the data, such as the moving average of a loss."""
        fed = reach(filter(_is_data, self._scope), self._users)
        updates = (node for node in fed if _UPDATE_OP.match(node.op))
        optimizers = (node for node in self.training if _OPTIMIZER_OP.match(node.op))
        return set(_targets(updates)) - set(_targets(optimizers))

    def is_result(self, node: Node) -> bool:
        is_plumbing = not is_listed(node.op) and node.op.startswith("Iterator")
        if node in self._ignored or is_plumbing or node.op.endswith("Summary"):
            return False
        return not _UPDATE_OP.match(behind_identities(Tensor(node)).node.op)

    def heads(self) -> list[Node]:
        """Where the model ends and its loss begins: just after the last weights."""
        earlier = reach((s for n in self._weighted for s in data_sources(n)), self._data_sources)
        nested = nested_nodes(self._scope)
        heads = []
        for node in self._weighted:
            is_last = node not in earlier and node not in nested
            if not (is_last and self.is_result(node) and self._users(node)):
                continue
            while len(users := self._users(node)) == 1 and _continues_model(users[0]):
                node = users[0]
            heads += [*(u for u in users if u.op in _SCORING_OPS and _continues_model(u)), node]
        heads = [node for node in heads if node not in self.labelled]
        if heads or not any(node in nested for node in self._weighted):
            return heads
        # The last weights are in a loop, so the model goes on until it meets the labels.
        outside = (n for n in self.layers if n not in nested and n not in self.labelled)
        learned = [node for node in outside if self.layers[node] and self.is_result(node)]
        return sorted(learned, key=lambda node: node.rank)[-1:]

    def _data_sources(self, node: Node) -> list[Node]:
        return [source for source in data_sources(node) if source in self.layers]

    def _users(self, node: Node) -> list[Node]:
        users = dict.fromkeys(use.node for use in node.uses)
        return [
            user
            for user in users
            if user not in self._ignored
            and user.op not in _SHAPE_OPS
            and not user.op.endswith("Summary")
        ]


def _targets(updates: Iterable[Node]) -> dict[Node, None]:
    """The variables that they write, also from inside a branch."""

    def written(node: Node) -> list[Node]:
        return [tensor.node for tensor in node.inputs[:1]]

    return reach(updates, written)


def _trains(node: Node) -> bool:
    return bool(_GRADIENT_SCOPE.search(node.name) or _OPTIMIZER_OP.match(node.op))


def _is_data(node: Node) -> bool:
    return node.op in ("Placeholder", "PlaceholderV2") or bool(_READER_OP.match(node.op))


def _is_weight(variable: Node) -> bool:
    return tensors.dtype_name(variable.attr("dtype")).startswith(("float", "bfloat"))


def _continues_model(node: Node) -> bool:
    return node.op in _HEAD_OPS and not _LOSS_SCOPE.search(node.name)
