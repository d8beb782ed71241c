"""New functions for loops and branches, and the shapes that their arguments declare."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef

from graphwright_rewriters.graph import Function, Node, Scope, Tensor, edits
from graphwright_rewriters.graph.calls import calls_of
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto, weight_shape
from graphwright_rewriters.graph.values import stored_bytes
from graphwright_rewriters.rewriting import materialize
from graphwright_rewriters.rewriting.builder import Builder, New, Value
from graphwright_rewriters.rewriting.facts import Facts
from graphwright_rewriters.rewriting.rewriter import Rewriter

Shapes = Sequence[Shape | None]

LOWERED_ATTR = "_lower_using_switch_merge"
"""TensorFlow turns a loop or a branch that has it into Switch and Merge nodes as it loads it."""
SMALL_BYTES = 1 << 10
"""A constant of this size may be copied into a function."""


def new_function(
    name: str, dtypes: Sequence[int], shapes: Shapes, returned: Sequence[int], rewriter: Rewriter
) -> Function:
    """One that has yet to be given its nodes and results."""
    graph, proto = rewriter.graph, FunctionDef(signature={"name": _fresh(name, rewriter)})
    for slot, dtype in enumerate(dtypes):
        proto.signature.input_arg.add(name=f"carried_{slot}", type=dtype)
    for slot, dtype in enumerate(returned):
        proto.signature.output_arg.add(name=f"result_{slot}", type=dtype)
        proto.ret[f"result_{slot}"] = "carried_0"
    rewriter.add_function(proto)
    function = graph.functions[proto.signature.name]
    declare_arguments(function, shapes)
    return function


def copy_function(function: Function, rewriter: Rewriter) -> Function:
    store_graph(rewriter.graph)
    proto = copy(function.proto)
    proto.signature.name = _fresh(function.name, rewriter)
    rewriter.add_function(proto)
    return rewriter.graph.functions[proto.signature.name]


def outline(
    name: str, results: Sequence[Value], arguments: Sequence[Tensor], rewriter: Rewriter
) -> Function:
    """A function of the nodes that are yet to be made. The rest are among the `arguments`."""
    dtypes, shapes = [t.base_dtype for t in arguments], list(map(rewriter.facts.shape, arguments))
    function = new_function(name, dtypes, shapes, [], rewriter)
    inner = dict(zip(arguments, map(Tensor, function.arguments), strict=True))
    # Python's loader needs a node of its own for each result.
    ends = [New("Identity", "result", "", [value], {}) for value in results]
    for new in (order := materialize.unmade(ends)[0]):
        new.inputs = [
            value if materialize.unmade_node(value) else inner[materialize.tensor_of(value)]
            for value in new.inputs
        ]
    for new in order:
        materialize.make(new, function, ())
    for end in ends:
        edits.add_result(function, materialize.tensor_of(end))
    return function


def branch(
    beside: Node,
    condition: Value,
    cases: tuple[Sequence[Value], Sequence[Value]],
    shapes: Shapes,
    rewriter: Rewriter,
) -> list[Tensor]:
    """Add an `If` whose results are the first case's where the condition holds, or the second's.

    The cases share no node that is yet to be made. Weights stay outside, to be stored.
    """
    scope, values = beside.scope, [*cases[0], *cases[1]]
    selector = rewriter.tensor(scope, condition)
    for new in materialize.unmade(values)[0]:
        if _stays_outside(new):
            rewriter.add(scope, new)
    arguments = list(materialize.unmade(values)[1])
    first, second = (outline("branch", case, arguments, rewriter) for case in cases)
    attrs: dict[str, Any] = {"output_shapes": shapes, LOWERED_ATTR: True}
    attrs |= {"then_branch": naming(first), "else_branch": naming(second)}
    attrs |= {"Tin": [t.base_dtype for t in arguments], "Tout": returned_dtypes(first)}
    new = Builder(beside).op("StatelessIf", selector, *arguments, role="branch", **attrs)
    return rewriter.add(scope, new).outputs


def pass_to_branches(node: Node, tensors: Sequence[Tensor]) -> dict[Function, list[Tensor]]:
    """Give the functions of an `If` or a `Case` more arguments, and say what those are in each."""
    call = calls_of(node)
    assert call
    found = {}
    for function in call.functions:
        first = len(function.arguments)
        found[function] = [Tensor(edits.add_argument(function, t.base_dtype)) for t in tensors]
        declare_arguments(function, [weight_shape(t.node.proto) for t in tensors], first)
    node.edit_attrs()["Tin"].list.type.extend(tensor.base_dtype for tensor in tensors)
    edits.set_inputs(node, [*node.inputs, *tensors])
    return found


def copy_nodes(
    nodes: Iterable[Node], scope: Scope, given: Mapping[Tensor, Tensor], rewriter: Rewriter
) -> Callable[[Tensor], Tensor]:
    """Copy nodes with the edges among them. Gives the copy of a tensor, or else what is `given`."""
    copies = {node: rewriter.copy(node, node.name, scope) for node in nodes}

    def copied(tensor: Tensor) -> Tensor:
        return Tensor(copies[tensor.node], tensor.port) if tensor.node in copies else given[tensor]

    for node, twin in copies.items():
        twin.edit_attrs().pop("_class", None)
        rewriter.set_inputs(twin, list(map(copied, node.inputs)))
        for source in filter(None, map(copies.get, node.controls)):
            rewriter.add_control(twin, source)
    return copied


def free_constants(scope: Scope, max_bytes: int, facts: Facts) -> list[Node]:
    """Those that are larger, and that nothing but their readers ties to the scope."""
    nodes = (node for node in scope.with_op("Const") if facts.constant_path(Tensor(node)))
    free = (n for n in nodes if not (n.controls or n.control_users or n in scope.pinned))
    return [node for node in free if stored_bytes(node) > max_bytes]


def returned_dtypes(function: Function) -> list[int]:
    return [result.type for result in function.proto.signature.output_arg]


def declare_arguments(function: Function, shapes: Shapes, first: int = 0) -> None:
    function.proto.attr.pop("_input_shapes", None)
    for index, shape in enumerate(shapes, first):
        for attrs in (function.arguments[index].edit_attrs(), function.proto.arg_attr[index].attr):
            attrs["_output_shapes"].list.Clear()
            attrs["_output_shapes"].list.shape.append(shape_to_proto(shape))


def naming(function: Function) -> AttrValue:
    return AttrValue(func={"name": function.name})


def _fresh(name: str, rewriter: Rewriter) -> str:
    graph = rewriter.graph
    names = (f"{name}_{number}" for number in itertools.count(len(graph.functions)))
    return next(name for name in names if name not in graph.functions)


def _stays_outside(new: New) -> bool:
    if new.op != "Const":
        return new.op == "ReadVariableOp"  # It may wait for nodes there.
    size = stored_bytes(new.like) if new.like else new.value is not None and new.value.nbytes
    return size > SMALL_BYTES
