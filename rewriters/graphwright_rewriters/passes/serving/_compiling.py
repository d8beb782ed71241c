"""Outlining: each region becomes a call of a function that is marked for XLA."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef

from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.exporter import spell_in_function
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto
from graphwright_rewriters.passes.serving._compilable import is_inlaid
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter

# Starting a compiled program costs about as much as this many small ops.
MIN_NODES = 4
FREE_OPS = ("Identity", "Reshape", "Squeeze", "ExpandDims")


def is_worth(nodes: Sequence[Node]) -> bool:
    return sum(node.op not in FREE_OPS for node in nodes) >= MIN_NODES


def compile_regions(regions: Sequence[Sequence[Node]], rewriter: Rewriter) -> None:
    # Shapes are read while the graph is whole.
    ends = (node for nodes in regions for node in _ends(nodes))
    shapes = {tensor: rewriter.facts.shape(tensor) for node in ends for tensor in node.outputs}
    names = (f"compiled_{number}" for number in itertools.count())
    for nodes in regions:
        name = next(name for name in names if _is_free(name, rewriter.graph))
        _outline(nodes, name, shapes, rewriter)


def _is_free(name: str, graph: Graph) -> bool:
    return name not in graph.functions and graph.main.fresh_name(name) == name


def constants_of(nodes: Sequence[Node], facts: Facts) -> list[Node]:
    return list({t.node: None for node in nodes for t in node.inputs if is_inlaid(t.node, facts)})


def arguments_of(nodes: Sequence[Node], facts: Facts) -> list[Tensor]:
    inside = {*nodes, *constants_of(nodes, facts)}
    return list({t: None for node in nodes for t in node.inputs if t.node not in inside})


def _ends(nodes: Sequence[Node]) -> list[Node]:
    """Those that something outside reads or names."""
    inside = set(nodes)
    return [n for n in nodes if n in n.scope.pinned or not inside.issuperset(n.successors())]


def _outline(
    nodes: Sequence[Node], name: str, shapes: Mapping[Tensor, Shape | None], rewriter: Rewriter
) -> None:
    facts, ends = rewriter.facts, _ends(nodes)
    constants, arguments = constants_of(nodes, facts), arguments_of(nodes, facts)
    results = [tensor for node in ends for tensor in node.outputs]
    rewriter.add_function(_function(name, [*constants, *nodes], arguments, results))
    taken, given = ([tensor.dtype for tensor in tensors] for tensors in (arguments, results))
    call = Builder(ends[0]).op("PartitionedCall", *arguments, Tin=taken, Tout=given)
    caller = rewriter.add(ends[0].scope, call.named(name))
    attrs = caller.edit_attrs()
    attrs["f"].func.name, attrs["_XlaMustCompile"].b = name, True
    attrs["_output_shapes"].list.shape.extend(shape_to_proto(shapes[t]) for t in results)
    ports = (Tensor(caller, port) for port in itertools.count())
    for node in ends:
        dtypes = list(node.output_dtypes or ())
        rewriter.reset(node, Builder(node).forward([next(ports) for _ in dtypes], dtypes))
    kept = set(ends)
    rewriter.remove(node for node in nodes if node not in kept)
    rewriter.remove(n for n in constants if not (n.successors() or n in n.scope.pinned))


def _function(
    name: str, nodes: Collection[Node], arguments: Sequence[Tensor], results: Sequence[Tensor]
) -> FunctionDef:
    function = FunctionDef(signature={"name": name})
    function.attr["_XlaMustCompile"].b = function.attr["_noinline"].b = True
    taken = {node.name for node in nodes}
    free = (f"value_{number}" for number in itertools.count() if f"value_{number}" not in taken)
    names = dict(zip(arguments, free, strict=False))
    for tensor, argument in names.items():
        function.signature.input_arg.add(name=argument, type=tensor.dtype)
    for node in nodes:
        inputs = [names.get(tensor) or spell_in_function(tensor) for tensor in node.inputs]
        public = {key: value for key, value in node.proto.attr.items() if key[:1] != "_"}
        function.node_def.add(name=node.name, op=node.op, input=inputs, attr=public)
    for tensor, result in zip(results, free, strict=False):
        # Python's loader needs a node of its own for each result.
        typed = {"T": {"type": tensor.dtype}}
        function.node_def.add(
            name=result, op="Identity", input=[spell_in_function(tensor)], attr=typed
        )
        function.signature.output_arg.add(name=result, type=tensor.dtype)
        function.ret[result] = f"{result}:output:0"
    return function
