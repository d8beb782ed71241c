from __future__ import annotations

from collections import defaultdict

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.calls import with_callers
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.traits import IN_PLACE_OPS, NEXT_ITERATION_OPS
from graphwright_rewriters.graph.walk import ancestors, reach
from graphwright_rewriters.rewriting import Builder, GraphPass, New, Rewriter


class Prune(GraphPass):
    """Remove the nodes and functions that the outputs do not need.

    This is dead code elimination. At the top level it keeps what the outputs need, by data or
    control edge, and the initializers of the tables among that. In a function it keeps what the
    results, the control outputs and the stateful or unknown ops need.

    The graph is cut at each named input, which becomes a `Placeholder` of the same name, dtype and
    shape. A constant, or a placeholder with a constant default, has nothing behind it and stays.
    Where the inputs are ports of one node, as `batch:0` and `batch:1` are, that node becomes an
    `IdentityN` of placeholders, so the same names can be fed.
    """

    name = "prune"
    precedes_guards = True

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        _cut_at_inputs(graph, rewriter)
        _keep_only(graph.main, list(graph.main.pinned), rewriter)
        effects: defaultdict[Scope, list[Node]] = defaultdict(list)
        for node in _nodes_with_effects(graph):
            effects[node.scope].append(node)
        for function in graph.scopes()[1:]:
            _keep_only(function, [*function.pinned, *effects[function]], rewriter)
        # A file that is only a library has no callers to go by.
        if len(graph.main):
            used = graph.reachable_functions(graph.main, graph.pinned_functions)
            unused = [name for name in graph.functions if name not in used]
            rewriter.remove_functions(unused)
            rewriter.changed("functions removed", len(unused))


def _keep_only(scope: Scope, roots: list[Node], rewriter: Rewriter) -> None:
    ends = [node for node in scope.nodes() if not node.uses and not node.control_users]
    # Without a loop, every node leads to one of the ends.
    if set(ends).issubset(roots) and not scope.has_op(*NEXT_ITERATION_OPS):
        return
    needed = ancestors(roots)
    unneeded = [node for node in scope.nodes() if node not in needed]
    rewriter.remove(unneeded)
    rewriter.changed("nodes removed", len(unneeded))


def _nodes_with_effects(graph: Graph) -> dict[Node, None]:
    """The nodes in functions that may do more than return values, and the calls that reach them."""
    if not graph.functions:
        return {}
    ops = [op for op in graph.ops() if _has_effect(op, graph)]
    return with_callers(graph, (n for body in graph.functions.values() for n in body.with_op(*ops)))


def _has_effect(name: str, graph: Graph) -> bool:
    if name in ("_Arg", "_Retval"):
        return False
    op_def = (op := graph.op(name)) and op.definition
    # TensorFlow registers ops that write through a reference or in place, or abort, as stateless.
    return (
        not op_def
        or op_def.is_stateful
        or any(arg.is_ref for arg in op_def.input_arg)
        or name in (*IN_PLACE_OPS, "Abort")
    )


def _cut_at_inputs(graph: Graph, rewriter: Rewriter) -> None:
    fed_ports: defaultdict[Node, set[int]] = defaultdict(set)
    for node, port in graph.named_inputs:
        if not _is_source(node):
            fed_ports[node].add(port)
    if not fed_ports:
        return
    in_loop = LoopDepths.inside(graph.main)
    shapes = Shapes.of(graph)
    fed = set(graph.named_inputs)
    kept = graph.main.pinned.keys() - {node for node, _ in fed}
    live = reach(
        [*(tensor.node for tensor in graph.outputs if tensor not in fed), *kept],
        lambda node: [*(t.node for t in node.inputs if t not in fed), *node.controls],
    )
    for node, ports in fed_ports.items():
        if node in in_loop:
            rewriter.declined(
                node, "an input inside a loop cannot be fed, so the graph is not cut there"
            )
        elif node in live:
            rewriter.declined(
                node, "it has to run even when fed, for another output or a control edge"
            )
        elif refusal := _type_refusal(node, ports, live):
            rewriter.declined(node, refusal)
        else:
            cut = _placeholders_for(node, [shapes[Tensor(node, p)] for p in range(max(ports) + 1)])
            node.edit_attrs().clear()
            rewriter.reset(node, cut)
            graph.context.cut_inputs.add(node.name)
            rewriter.changed("inputs cut")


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
    dtypes = [Tensor(node, port).base_dtype for port in range(count)]
    return dtypes if all(dtypes) else None


def _placeholders_for(node: Node, shapes: list[Shape | None]) -> New:
    build, dtypes = Builder(node), _output_dtypes(node, len(shapes)) or []
    placeholders = [
        build.op("Placeholder", role=f"input_{port}", dtype=dtype, shape=shape).on("")
        for port, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True))
    ]
    return placeholders[0] if len(shapes) == 1 else build.forward(placeholders, dtypes)
