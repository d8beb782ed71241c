from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorflow.core.framework.function_pb2 import FunctionDef

from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.exporter import spell_in_function
from graphwright_rewriters.graph.tensors import Shape, element_count, shape_to_proto
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.graph.walk import ancestors
from graphwright_rewriters.passes.serving._compilable import is_inlaid, refusals, xla_regions
from graphwright_rewriters.rewriting import Builder, Facts, GraphPass, Rewriter, option
from graphwright_rewriters.targets import Feature

# Starting a compiled program costs about as much as this many small ops.
_MIN_NODES = 4
_FREE_OPS = ("Identity", "Reshape", "Squeeze", "ExpandDims")
# They compute nothing, so nobody asks why they were left.
_SOURCE_OPS = PLACEHOLDER_OPS | {"Const", "NoOp", "VarHandleOp", "ReadVariableOp", "VariableV2"}


@dataclass(frozen=True)
class CompileWithXla(GraphPass):
    """Have XLA compile a frozen graph, or a part of it, wherever the result is loaded.

    Each run of arithmetic at the top level becomes a function that is marked for XLA. Weights stay
    outside, as arguments. XLA is often quicker on many small ops, and several times slower on some
    convolutions, so measure the result with [`graphwright profile`](tuning.md#profiling).

    **TensorFlow Serving runs the result only with `--xla_cpu_compilation_enabled=true`.** Without
    that flag every request fails, so the pass is in no preset, and `tune` never tries it. Python
    needs no setting.

    **XLA compiles at the first call, and again for each new shape of the inputs.** The pass says so
    where a size is left open. Results change by rounding, and a model that amplifies that fails its
    check.

    It leaves state, checks, random ops, control flow, and ops whose shapes follow the inputs'
    values. It leaves lookups and integer division too, since XLA gives an answer for a bad index
    or a zero where TensorFlow fails. The report gives the reason for each op that is left. Run it
    last, on standard ops, as `inference` leaves them.
    """

    name = "compile_with_xla"
    ends_training = True
    requires = Feature.TENSORFLOW | Feature.XLA

    leave: tuple[str, ...] = option((), "An op that keeps TensorFlow's own kernel.")
    clustering: bool = option(
        False,
        "Only mark the nodes, and have TensorFlow form the clusters as it loads them. It stops "
        "compiling one that sees too many shapes. Run `clone_constants` first.",
    )

    def apply(self, rewriter: Rewriter) -> None:
        graph, facts = rewriter.graph, rewriter.facts
        refused = refusals(graph, facts, self.leave)
        regions = [nodes for nodes in xla_regions(refused, facts) if _is_worth(nodes)]
        _decline_others(regions, refused, rewriter)
        if regions:
            rewriter.log.note(
                "TensorFlow Serving runs this model only with --xla_cpu_compilation_enabled=true."
            )
        given = [tensor for nodes in regions for tensor in _arguments(nodes, facts)]
        if any(element_count(facts.shape(tensor)) is None for tensor in given):
            rewriter.log.note("XLA compiles again for each new shape of the inputs.")
        # Shapes are read while the graph is whole.
        shapes = {t: facts.shape(t) for nodes in regions for n in _ends(nodes) for t in n.outputs}
        names = (f"compiled_{number}" for number in itertools.count())
        for nodes in regions:
            rewriter.changed("nodes compiled", len(nodes))
            if self.clustering:
                for node in (*nodes, *_constants(nodes, facts)):
                    node.edit_attrs()["_XlaCompile"].b = True
            else:
                name = next(name for name in names if _is_free(name, graph))
                _outline(nodes, name, shapes, rewriter)


def _is_worth(nodes: Sequence[Node]) -> bool:
    return sum(node.op not in _FREE_OPS for node in nodes) >= _MIN_NODES


def _decline_others(
    regions: list[list[Node]], refused: Mapping[Node, str | None], rewriter: Rewriter
) -> None:
    taken = {node for nodes in regions for node in nodes}
    outputs = [tensor.node for tensor in rewriter.graph.outputs]
    needed = ancestors(outputs) if outputs else refused
    left = [n for n in refused if n in needed and n not in taken and n.op not in _SOURCE_OPS]
    work = [node for node in left if node.op not in _FREE_OPS]
    too_few = f"a run of under {_MIN_NODES} ops gains less than a compiled program costs to start"
    for node in work:
        rewriter.declined(node, refused[node] or too_few)
    if not (regions or work):
        rewriter.log.note("The outputs take no arithmetic, so there is nothing to compile.")


def _is_free(name: str, graph: Graph) -> bool:
    return name not in graph.functions and graph.main.fresh_name(name) == name


def _constants(nodes: Sequence[Node], facts: Facts) -> list[Node]:
    return list({t.node: None for node in nodes for t in node.inputs if is_inlaid(t.node, facts)})


def _arguments(nodes: Sequence[Node], facts: Facts) -> list[Tensor]:
    inside = {*nodes, *_constants(nodes, facts)}
    return list({t: None for node in nodes for t in node.inputs if t.node not in inside})


def _ends(nodes: Sequence[Node]) -> list[Node]:
    """Those that something outside reads or names."""
    inside = set(nodes)
    return [n for n in nodes if n in n.scope.pinned or not inside.issuperset(n.successors())]


def _outline(
    nodes: Sequence[Node], name: str, shapes: Mapping[Tensor, Shape | None], rewriter: Rewriter
) -> None:
    facts, ends = rewriter.facts, _ends(nodes)
    constants, arguments = _constants(nodes, facts), _arguments(nodes, facts)
    results = [tensor for node in ends for tensor in node.outputs]
    rewriter.add_function(_function(name, [*constants, *nodes], arguments, results))
    taken, given = ([tensor.dtype for tensor in tensors] for tensors in (arguments, results))
    call = Builder(ends[0]).op("PartitionedCall", *arguments, Tin=taken, Tout=given)
    caller = rewriter.add(rewriter.graph.main, call.named(name))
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
