from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from graphwright_rewriters.analysis.frames import loop_depths
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.calls import with_callers
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto
from graphwright_rewriters.graph.walk import ancestors, reach
from graphwright_rewriters.passes.base import GraphPass, Log


@dataclass(frozen=True)
class Prune(GraphPass):
    """Remove the nodes and functions that the outputs do not need.

    At the top level it keeps what the outputs need, by data or control edge, and the initializers
    of the tables among that. In a function it keeps what the results, the control outputs and the
    stateful or unknown ops need.

    The graph is cut at each named input, which becomes a `Placeholder` of the same name, dtype and
    shape. A constant, or a placeholder with a constant default, has nothing behind it and stays.
    Where the inputs are ports of one node, as in `--inputs batch:0,batch:1`, that node becomes an
    `IdentityN` of placeholders, so the same names can be fed.
    """

    name = "prune"
    keeps_shapes = True

    def run(self, graph: Graph, log: Log) -> None:
        _cut_at_inputs(graph, log)
        _keep_only(graph.main, list(graph.main.pinned), log)
        effects: defaultdict[Scope, list[Node]] = defaultdict(list)
        for node in _nodes_with_effects(graph):
            effects[node.scope].append(node)
        for function in graph.scopes()[1:]:
            _keep_only(function, [*function.pinned, *effects[function]], log)
        # A file that is only a library has no callers to go by.
        if len(graph.main):
            used = graph.reachable_functions(graph.main, graph.pinned_functions)
            unused = [name for name in graph.functions if name not in used]
            graph.remove_functions(unused)
            log.changed("functions removed", len(unused))


def _keep_only(scope: Scope, roots: list[Node], log: Log) -> None:
    needed = ancestors(roots)
    unneeded = [node for node in scope.nodes() if node not in needed]
    scope.remove(unneeded)
    log.changed("nodes removed", len(unneeded))


def _nodes_with_effects(graph: Graph) -> dict[Node, None]:
    """The nodes in functions that may do more than return values, and the calls that reach them."""
    nodes = (node for body in graph.functions.values() for node in body)
    return with_callers(graph, filter(_has_effect, nodes))


def _has_effect(node: Node) -> bool:
    if node.op in ("_Arg", "_Retval"):
        return False
    op_def = node.op_def
    # TensorFlow registers ops that write through a reference or in place, or abort, as stateless.
    return (
        op_def is None
        or op_def.is_stateful
        or any(arg.is_ref for arg in op_def.input_arg)
        or node.op.startswith(("Inplace", "Abort"))
    )


def _cut_at_inputs(graph: Graph, log: Log) -> None:
    fed_ports: defaultdict[Node, set[int]] = defaultdict(set)
    for node, port in graph.named_inputs:
        if not _is_source(node):
            fed_ports[node].add(port)
    if not fed_ports:
        return
    in_loop = loop_depths(graph.main)
    shapes = Shapes(graph.main)
    fed = set(graph.named_inputs)
    live = reach(
        (tensor.node for tensor in graph.outputs if tensor not in fed),
        lambda node: [*(t.node for t in node.inputs if t not in fed), *node.controls],
    )
    for node, ports in fed_ports.items():
        if node in in_loop:
            log.declined(
                node, "an input inside a loop cannot be fed, so the graph is not cut there"
            )
        elif node in live:
            log.declined(node, "it has to run even when fed, for another output or a control edge")
        elif refusal := _type_refusal(node, ports, live):
            log.declined(node, refusal)
        else:
            _replace_with_placeholders(
                node, [shapes[Tensor(node, p)] for p in range(max(ports) + 1)]
            )
            log.changed("inputs cut")


def _is_source(node: Node) -> bool:
    if node.op == "IdentityN" and not node.controls:  # This is what an earlier cut leaves.
        return all(source.op == "Placeholder" and not source.controls for source, _ in node.inputs)
    if node.op == "PlaceholderWithDefault" and not node.controls:
        return all(source.op == "Const" and not source.controls for source, _ in node.inputs)
    return node.op in ("Placeholder", "PlaceholderV2", "Const") and not node.controls


def _type_refusal(node: Node, ports: set[int], live: dict[Node, None]) -> str | None:
    dtypes = _output_dtypes(node, max(ports) + 1)
    if dtypes is None:
        return "its dtype is not known, so no placeholder can stand in for it"
    if any(dtypes[port] == DT_RESOURCE for port in ports):
        return "a placeholder cannot stand in for a resource"
    for user, slot in node.uses:
        wanted = user.input_dtypes or []
        if user in live and slot < len(wanted) and wanted[slot] > REF_OFFSET:
            return "a node writes to it, which a placeholder does not allow"
    return None


def _output_dtypes(node: Node, count: int) -> list[int] | None:
    dtypes = [Tensor(node, port).dtype or 0 for port in range(count)]
    return [dtype % REF_OFFSET for dtype in dtypes] if all(dtypes) else None


def _replace_with_placeholders(node: Node, shapes: list[Shape | None]) -> None:
    scope = node.scope
    dtypes = _output_dtypes(node, len(shapes)) or []
    placeholders = [
        {"dtype": AttrValue(type=dtype), "shape": AttrValue(shape=shape_to_proto(shape))}
        for dtype, shape in zip(dtypes, shapes, strict=True)
    ]
    for source in list(node.controls):
        scope.remove_control(node, source)
    node.edit_attrs().clear()
    if len(shapes) == 1:
        scope.redefine(node, "Placeholder", [], placeholders[0])
        return
    inputs = [
        Tensor(scope.add("Placeholder", f"{node.name}/input_{port}", attrs=attrs))
        for port, attrs in enumerate(placeholders)
    ]
    scope.redefine(node, "IdentityN", inputs, {"T": AttrValue(list={"type": dtypes})})
