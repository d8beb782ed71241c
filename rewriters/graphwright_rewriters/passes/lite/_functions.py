"""New functions for loops, and the shapes that their arguments declare."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef

from graphwright_rewriters.graph import Function
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto
from graphwright_rewriters.rewriting import Rewriter

Shapes = Sequence[Shape | None]


def new_function(
    name: str, dtypes: Sequence[int], shapes: Shapes, returned: Sequence[int], rewriter: Rewriter
) -> Function:
    """One that has yet to be given its nodes and results."""
    graph, proto = rewriter.graph, FunctionDef()
    names = (f"{name}_{number}" for number in itertools.count())
    proto.signature.name = next(name for name in names if name not in graph.functions)
    for slot, dtype in enumerate(dtypes):
        proto.signature.input_arg.add(name=f"carried_{slot}", type=dtype)
    for slot, dtype in enumerate(returned):
        proto.signature.output_arg.add(name=f"result_{slot}", type=dtype)
        proto.ret[f"result_{slot}"] = "carried_0"
    rewriter.add_function(proto)
    function = graph.functions[proto.signature.name]
    declare_arguments(function, shapes)
    return function


def declare_arguments(function: Function, shapes: Shapes) -> None:
    function.proto.attr.pop("_input_shapes", None)
    for index, (argument, shape) in enumerate(zip(function.arguments, shapes, strict=True)):
        for attrs in (argument.edit_attrs(), function.proto.arg_attr[index].attr):
            attrs["_output_shapes"].list.Clear()
            attrs["_output_shapes"].list.shape.append(shape_to_proto(shape))


def naming(function: Function) -> AttrValue:
    return AttrValue(func={"name": function.name})
