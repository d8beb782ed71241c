"""Export: brings a graph's messages up to date. Nodes that were not edited are not touched."""

from __future__ import annotations

from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.ir import Function, Graph, Node, Scope, Tensor

COLOCATION_PREFIX = b"loc:@"


def store_graph(graph: Graph) -> GraphDef:
    shrunk: dict[Scope, None] = {}
    for node in graph.edited_since("store"):
        if node.is_live:
            _store_edges(node)
        else:
            shrunk[node.scope] = None
    for scope in shrunk:
        if scope is graph.main or scope.name in graph.functions:
            _drop_removed(scope)
    if len(graph.proto.library.function) > len(graph.functions):
        for copy in graph.proto.library.function:
            if copy is not (current := graph.functions[copy.signature.name].proto):
                copy.CopyFrom(current)
    return graph.proto


def colocated_names(node: Node) -> list[str]:
    groups = node.proto.attr["_class"].list.s if "_class" in node.proto.attr else ()
    return [group.removeprefix(COLOCATION_PREFIX).decode(errors="replace") for group in groups]


def _store_edges(node: Node) -> None:
    scope = node.scope
    if isinstance(scope, Function):
        references = [spell_in_function(tensor) for tensor in node.inputs]
        if node is scope.results:
            for arg, reference in zip(scope.proto.signature.output_arg, references, strict=True):
                scope.proto.ret[arg.name] = reference
    else:
        references = [f"{n.name}:{port}" if port else n.name for n, port in node.inputs]
    if node.controls:
        references += [f"^{source.name}" for source in node.controls]
    node.proto.input[:] = references


def spell_in_function(tensor: Tensor) -> str:
    """The name by which a function's body reads a tensor."""
    node, index = tensor
    if index < 0 and isinstance(node.scope, Function):
        return f"{node.name}:{node.scope.opaque_outputs[index]}"
    if node.op == "_Arg":
        return node.name
    if (op := node.scope.graph.op(node.op)) and index < len(op.output_names):
        return f"{node.name}:{op.output_names[index]}"
    for arg in node.op_def.output_arg:
        length = attrs.length_of(arg, node.proto, node.op_def) or 0
        if index < length:
            return f"{node.name}:{arg.name}:{index}"
        index -= length
    raise AssertionError(f"{node!r} has no port {tensor.port}")


def _drop_removed(scope: Scope) -> None:
    # Sorting moves pointers, where deleting is quadratic and rebuilding copies weights.
    live = {id(node.proto) for node in scope.nodes()}
    scope._protos.sort(key=lambda proto: id(proto) not in live)
    del scope._protos[len(scope) :]
    for node in scope.nodes():
        if "_class" in node.proto.attr:
            _drop_dead_colocation(node)


def _drop_dead_colocation(node: Node) -> None:
    """TensorFlow refuses a node that is colocated with one that is gone."""
    groups, gone = node.proto.attr["_class"].list.s, node.scope._removed_names
    kept = [g for g, name in zip(groups, colocated_names(node), strict=True) if name not in gone]
    if len(kept) < len(groups):
        groups[:] = kept
        if not kept:
            del node.proto.attr["_class"]
