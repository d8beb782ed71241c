from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.effects import resource_made_by
from graphwright_rewriters.graph import Function, Graph, Node, Tensor, tensors
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.ir import SignatureTensors
from graphwright_rewriters.graph.traits import ENTER_OPS, Effect, effect_of
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter

# These differ from one trace of the same code to the next, and change nothing that it computes.
_INCIDENTAL_ATTRS = frozenset(
    {"_output_shapes", "_input_shapes", "_user_specified_name", "_gradient_op_type", "_class"}
)
_MAX_COMPARED = 8


class ShareSignatures(GraphPass):
    """Let signatures that are the same function run the same nodes.

    Keras exports each model twice, as `serve` and `serving_default`. The second set of nodes goes,
    so that later passes do their work once, and each signature keeps its keys and its tensors'
    names. In the written model each has its own call of one function, or else its own nodes on the
    same weights, so one `Session.run` can take both. It leaves a graph with Switch/Merge loops.
    Follow the pass with `prune`.
    """

    name = "share_signatures"
    ends_training = True

    def applies_to(self, graph: Graph) -> bool:
        return len(graph.signatures) > 1

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        if entry := next(graph.with_op(*ENTER_OPS), None):
            reason = "signatures are not shared in a graph that has Switch/Merge loops"
            rewriter.declined(entry, reason)
            return
        owners = Counter(
            tensor.node for signature in graph.signatures for tensor in signature.inputs
        )
        kept: defaultdict[Hashable, list[SignatureTensors]] = defaultdict(list)
        for signature in sorted(graph.signatures, key=lambda e: e.key != "serving_default"):
            alike = kept[tuple((t.node.op, t.port) for t in signature.outputs)]
            for original in alike[:_MAX_COMPARED]:
                pairs = _Isomorphism(graph).pairs(original, signature)
                if pairs and all(owners[n] == 1 for n in _own_inputs(pairs, signature)):
                    _share(rewriter, signature, pairs)
                    rewriter.changed("signatures shared")
                    break
            else:
                alike.append(signature)


class _Isomorphism:
    """Walks back from two sets of outputs in step, and pairs each node with its twin."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._fed = fed_nodes(graph)
        self._functions: dict[tuple[Function, Function], None] = {}
        self._pending: list[tuple[Function, Function]] = []

    def pairs(self, original: SignatureTensors, other: SignatureTensors) -> dict[Node, Node] | None:
        """The original's twin of each node that only the other has, if they are one function."""
        outputs = zip(other.outputs, original.outputs, strict=True)
        twins = self._walk((theirs.node, ours.node) for theirs, ours in outputs)
        if twins is None or not all(self._same_functions(*pair) for pair in self._pending):
            return None
        # An input that only one of them feeds would keep its default in the other.
        for theirs, ours in twins.items():
            if (Tensor(theirs) in other.inputs) != (Tensor(ours) in original.inputs):
                return None
        pairs = {theirs: ours for theirs, ours in twins.items() if theirs is not ours}
        outputs_can_follow = all(
            node not in pairs or (node.output_dtypes and node not in self._fed)
            for node, _ in other.outputs
        )
        is_apart = pairs.keys().isdisjoint(pairs.values())
        return pairs if outputs_can_follow and is_apart else None

    def _walk(self, roots: Iterable[tuple[Node, Node]]) -> dict[Node, Node] | None:
        twins: dict[Node, Node] = {}
        inverse: dict[Node, Node] = {}
        pending = list(roots)
        for first, second in pending:
            if twins.get(first) is second:
                continue
            if first in twins or second in inverse or not self._same_nodes(first, second):
                return None
            twins[first], inverse[second] = second, first
            pending += zip(first.predecessors(), second.predecessors(), strict=True)
        return twins

    def _same_nodes(self, first: Node, second: Node) -> bool:
        if first is second:
            return True
        if first.op != second.op and not self._may_be_same(first.op, second.op):
            return False
        if first in self._fed or second in self._fed:
            if (
                first.op != "Placeholder"
                or first.control_users
                or second.control_users
                or first.controls
            ):
                return False
        elif effect_of(first.op) == Effect.MAKER or first.op_def is None:
            is_state = first.op_def is None or "shared_name" in first.attr_names
            if is_state and resource_made_by(first) != resource_made_by(second):
                return False
        return (
            first.device == second.device
            and [port for _, port in first.inputs] == [port for _, port in second.inputs]
            and len(first.controls) == len(second.controls)
            and self._same_attrs(first.proto.attr, second.proto.attr)
        )

    def _same_attrs(self, first: Any, second: Any) -> bool:
        names = set(first) - _INCIDENTAL_ATTRS
        if names != set(second) - _INCIDENTAL_ATTRS:
            return False
        return all(self._same_values(first[name], second[name]) for name in sorted(names))

    def _same_values(self, first: AttrValue, second: AttrValue) -> bool:
        ours, theirs = ([v.func] if v.HasField("func") else v.list.func for v in (first, second))
        if not ours or len(ours) != len(theirs):
            # As messages, 0.0 and -0.0 would be equal.
            return bool(first.SerializeToString() == second.SerializeToString())
        return all(
            self._may_be_same(a.name, b.name) and self._same_attrs(a.attr, b.attr)
            for a, b in zip(ours, theirs, strict=True)
        )

    def _may_be_same(self, first: str, second: str) -> bool:
        """Functions are compared afterwards, so that no walk recurses."""
        functions = self._graph.functions
        if first == second or first not in functions or second not in functions:
            return first == second
        if (pair := (functions[first], functions[second])) not in self._functions:
            self._functions[pair] = None
            self._pending.append(pair)
        return True

    def _same_functions(self, first: Function, second: Function) -> bool:
        ends = [_ends_of(first), _ends_of(second)]
        if first.is_template or second.is_template or len(first) != len(second):
            return False
        if len(ends[0]) != len(ends[1]) or len(first.arguments) != len(second.arguments):
            return False
        twins = self._walk(zip(*ends, strict=True))
        return twins is not None and self._same_attrs(first.proto.attr, second.proto.attr)


def _ends_of(function: Function) -> list[Node]:
    unread = (node for node in function if not node.uses and not node.control_users)
    return list(dict.fromkeys([*function.pinned, *unread]))


def _own_inputs(pairs: dict[Node, Node], signature: SignatureTensors) -> list[Node]:
    return [n for node, _ in signature.inputs if node in pairs for n in (node, pairs[node])]


def _share(rewriter: Rewriter, signature: SignatureTensors, pairs: dict[Node, Node]) -> None:
    graph = rewriter.graph
    for node in dict.fromkeys(node for node, _ in signature.outputs if node in pairs):
        rewriter.reset(node, Builder(node).forward(pairs[node].outputs, node.output_dtypes or ()))
    for node in (node for node, _ in signature.inputs if node in pairs):
        default = Tensor(pairs[node])
        rewriter.replace_all_uses(default, Tensor(node))
        shape = tensors.placeholder_shape(node.proto, graph.proto.versions.producer)
        rewriter.replace(node, Builder(node).op("PlaceholderWithDefault", default, shape=shape))
        graph.named_inputs = [tensor for tensor in graph.named_inputs if tensor.node is not node]
    graph.signatures.remove(signature)
    own = ([t for t in side if t.node in pairs] for side in (signature.inputs, signature.outputs))
    graph.shared_signatures.append(SignatureTensors(signature.key, *own))
