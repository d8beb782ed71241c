"""The top level of a model in TensorFlow 2's layout, which sessions run by tensors' names."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.frames import BranchDepths, is_nested
from graphwright_rewriters.formats.serving.outline import Routine
from graphwright_rewriters.graph import Graph, Node, Tensor, edits
from graphwright_rewriters.graph.marks import drop_private_attrs, is_guard
from graphwright_rewriters.graph.traits import ENTER_OPS, PLACEHOLDER_OPS, Effect, effect_of
from graphwright_rewriters.graph.walk import ancestors

_UNNOTICED = (Effect.PURE, Effect.READER, Effect.MAKER)


def onward(fed: Tensor) -> Tensor:
    """The input that takes this one as its default, if nothing else reads it. Or else itself."""
    node = fed.node
    if node.op == "Placeholder" and len(node.uses) == 1 and not node.control_users:
        [(user, _)] = node.uses
        is_alike = user.attr("shape") == node.attr("shape") and not user.controls
        if user.op == "PlaceholderWithDefault" and is_alike and fed not in node.scope.graph.outputs:
            return Tensor(user)
    return fed


def backward(fetched: Tensor) -> Tensor:
    """The output that this one only repeats, with all its ports. Or else itself."""
    node, port = fetched
    if node.op not in ("Identity", "IdentityN") or node.controls or is_guard(node):
        return fetched
    source = node.inputs[0].node
    repeats = list(node.inputs) == [
        Tensor(source, n) for n in range(len(source.output_dtypes or ()))
    ]
    earlier, graph = Tensor(source, port), node.scope.graph
    is_alias = repeats and earlier in graph.outputs and fetched not in graph.inputs
    return earlier if is_alias else fetched


def can_call(graph: Graph, routines: Sequence[Routine]) -> bool:
    """Whether a call of each signature's function serves whatever a session feeds and fetches."""
    owners = Counter(node for routine in routines for node in {t.node for t in routine.results})
    fed = {tensor.node for tensor in graph.inputs}
    return (
        set(owners.values()) <= {1}
        and fed.isdisjoint(owners)
        and all(node.op in PLACEHOLDER_OPS for node in fed)
        and all(fed.isdisjoint(routine.nodes) and _runs_whole(routine) for routine in routines)
        and all(map(_is_inlined, routines))
        and not any(map(_reads_pipeline, (node for routine in routines for node in routine.nodes)))
    )


def call(graph: Graph, routines: Sequence[Routine], kept: Sequence[Node]) -> None:
    """Have these routines' results and effects come from calls, and drop what is left over."""
    for routine in routines:
        caller = _add_call(graph, routine)
        outputs = _ports_by_node(routine, caller)
        for node, sources in outputs.items():
            _forward(node, [sources[port] for port in range(len(sources))])
        if outputs and routine.stateful_nodes():
            # To be inlined it needs a control edge, and Grappler drops one beside a data edge.
            done = edits.add_node(graph.main, "NoOp", f"{caller.name}/done", controls=[caller])
            for node in outputs:
                edits.add_control(node, done)
        for node in routine.effects:
            edits.clear_controls(node)
            edits.add_control(node, caller)
    needed = ancestors([*kept, *(node for node, _ in (*graph.inputs, *graph.outputs))])
    for node in [node for node in graph.main if node not in needed]:
        edits.remove_node(node)


def _is_inlined(routine: Routine) -> bool:
    """Grappler optimizes any other function twice, which doubles the time to a first result."""
    has_loop = any(node.op in ENTER_OPS for node in routine.nodes)
    return not has_loop and not any(map(is_nested, routine.stateful_nodes()))


def _runs_whole(routine: Routine) -> bool:
    """A call needs all its inputs and has all its effects, whichever result is fetched."""
    if not routine.results:
        return all(node.op == "NoOp" for node in routine.effects)
    ports = _ports_by_node(routine, routine.results[0].node)
    if any(max(sources) >= len(sources) for sources in ports.values()):
        return False
    # One result in a branch that is not taken would fail the whole call.
    if not ports.keys() <= set(routine.nodes) or any(
        BranchDepths.of(n.scope.graph)[n] for n in ports
    ):
        return False
    marks = [*(t.node for t in routine.arguments), *filter(_is_noticed, routine.nodes)]
    reached: defaultdict[Node, int] = defaultdict(int, {n: 1 << i for i, n in enumerate(marks)})
    for node in routine.nodes if len(ports) > 1 else ():
        for source in node.predecessors():
            reached[node] |= reached[source]
    return len(ports) == 1 or all(reached[node].bit_count() == len(marks) for node in ports)


def _reads_pipeline(node: Node) -> bool:
    """Callers feed such a node's results by name, in place of its iterator or queue."""
    return node.op.startswith(("IteratorGetNext", "QueueDequeue"))


def _is_noticed(node: Node) -> bool:
    return effect_of(node.op) not in _UNNOTICED


def _ports_by_node(routine: Routine, caller: Node) -> dict[Node, dict[int, Tensor]]:
    ports: defaultdict[Node, dict[int, Tensor]] = defaultdict(dict)
    for number, (node, port) in enumerate(routine.results):
        ports[node][port] = Tensor(caller, number)
    return ports


def _add_call(graph: Graph, routine: Routine) -> Node:
    inputs = [*routine.arguments, *map(Tensor, routine.captures)]
    attrs = {
        "f": AttrValue(func={"name": routine.name}),
        "Tin": _dtypes(inputs),
        "Tout": _dtypes(routine.results),
    }
    return edits.add_node(graph.main, "StatefulPartitionedCall", routine.name, inputs, attrs)


def _forward(node: Node, sources: list[Tensor]) -> None:
    edits.clear_controls(node)
    drop_private_attrs(node)
    node.edit_attrs().pop("_output_shapes", None)
    if len(sources) == 1:
        edits.redefine(node, "Identity", sources, {"T": AttrValue(type=sources[0].dtype)})
    else:
        edits.redefine(node, "IdentityN", sources, {"T": _dtypes(sources)})


def _dtypes(tensors: Sequence[Tensor]) -> AttrValue:
    return AttrValue(list={"type": [tensor.dtype for tensor in tensors]})
