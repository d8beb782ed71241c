"""From a traced function to a GraphDef, and from the rewritten one back into a function."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from copy import copy
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.eager import context
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph_def
from tensorflow.python.ops import handle_data_util

_COMPILED = "_XlaMustCompile"


class Exported(NamedTuple):
    content: bytes
    inputs: list[str]
    outputs: list[str]
    """The results, and last a node that waits for every effect."""
    is_compiled: bool


def exported(concrete: Any, *, is_compiled: bool = False) -> Exported:
    graph = concrete.graph
    graph_def = graph.as_graph_def()
    _declare_variables(graph_def, graph.inputs)
    inputs, results = ([t.name for t in tensors] for tensors in (graph.inputs, graph.outputs))
    waits = [operation.name for operation in graph.control_outputs]
    if is_compiled:
        call = _as_compiled_call(graph_def, concrete)
        results, waits = [f"{call}:{port}" for port in range(len(results))], [call]
    # Named one by one, each read and write would have to stay a node of its own.
    effects = graph.unique_name("effects", mark_as_used=False)
    graph_def.node.add(name=effects, op="NoOp", input=sorted(f"^{name}" for name in waits))
    content = graph_def.SerializeToString(deterministic=True)
    return Exported(content, inputs, [*results, effects], is_compiled)


def imported(content: bytes, names: Exported, concrete: Any) -> Any:
    """A function of all the trace's inputs, the captured ones too, with no control edge added."""
    graph_def, old = _with_own_function_names(content), concrete.graph
    _add_to_context(graph_def.library.function)
    if names.is_compiled:
        with tf.init_scope():
            graph_def, names = _body_of_call(graph_def, names, old.inputs)

    def rewritten(*inputs: tf.Tensor) -> Any:
        for given, traced in zip(inputs, old.inputs, strict=True):
            handle_data_util.copy_handle_data(traced, given)
        *results, effects = tf.graph_util.import_graph_def(
            graph_def, dict(zip(names.inputs, inputs, strict=True)), names.outputs, name="rewritten"
        )
        tf.compat.v1.get_default_graph().control_outputs.append(effects)
        for result, traced in zip(results, old.outputs, strict=True):
            result.set_shape(traced.shape)
        return results

    with tf.init_scope():
        signature = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in old.inputs]
        return tf.compat.v1.wrap_function(rewritten, signature)


def _as_compiled_call(graph_def: GraphDef, concrete: Any) -> str:
    """As one call, the graph itself says that XLA compiles it, and is rewritten and checked so."""
    graph, function = concrete.graph, graph_def.library.function.add()
    function.CopyFrom(concrete.function_def)
    function.attr[_COMPILED].b = True
    arguments = [tensor.op.name for tensor in graph.inputs]
    nodes = {node.name: copy(node) for node in graph_def.node if node.op == "Placeholder"}
    del graph_def.node[:]
    graph_def.node.extend(nodes[name] for name in arguments)
    name = graph.unique_name("compiled", mark_as_used=False)
    call = graph_def.node.add(name=name, op="StatefulPartitionedCall", input=arguments)
    call.attr["f"].func.name, call.attr[_COMPILED].b = function.signature.name, True
    for key, tensors in (("Tin", graph.inputs), ("Tout", graph.outputs)):
        call.attr[key].list.SetInParent()
        call.attr[key].list.type.extend(tensor.dtype.as_datatype_enum for tensor in tensors)
    return str(name)


def _body_of_call(
    graph_def: GraphDef, names: Exported, inputs: list[tf.Tensor]
) -> tuple[GraphDef, Exported]:
    """The job compiles what it imports, and could not differentiate an imported call."""
    [call] = (node for node in graph_def.node if node.op == "StatefulPartitionedCall")
    functions = graph_def.library.function
    [function] = (f for f in functions if f.signature.name == call.attr["f"].func.name)
    body, flat = function_def_to_graph_def(function, [tensor.shape for tensor in inputs])
    for node in body.node:
        # It may name an input by the name that it had before it became an argument.
        node.attr.pop("_class", None)
    body.library.CopyFrom(graph_def.library)
    signature, effects = function.signature, names.outputs[-1]
    body.node.add(
        name=effects, op="NoOp", input=sorted(f"^{n}" for n in function.control_ret.values())
    )
    results = [flat[function.ret[result.name]] for result in signature.output_arg]
    arguments = [flat[argument.name] for argument in signature.input_arg]
    return body, names._replace(inputs=arguments, outputs=[*results, effects])


def _add_to_context(functions: Iterable[Any]) -> None:
    """Importing gives the functions to the graph, but it is the eager context that runs them."""
    for function in functions:
        if not context.context().has_function(function.signature.name):
            context.context().add_function_def(function)


def _declare_variables(graph_def: GraphDef, inputs: list[tf.Tensor]) -> None:
    """A variable's placeholder says only that it is a resource, which is too little to check."""
    nodes = {node.name: node for node in graph_def.node}
    for tensor in inputs:
        if tensor.dtype == tf.resource:
            described = handle_data_util.get_resource_handle_data(tensor).shape_and_type
            if len(described) == 1:
                attributes = nodes[tensor.op.name].attr
                attributes["_handle_dtypes"].list.type.append(described[0].dtype)
                attributes["_handle_shapes"].list.shape.append(described[0].shape)


def _with_own_function_names(content: bytes) -> GraphDef:
    """The job already has functions under the old names, and would run those instead."""
    graph_def = GraphDef.FromString(content)
    library = graph_def.library
    suffix = hashlib.sha256(content).hexdigest()[:12]
    names = {f.signature.name: f"{f.signature.name}_{suffix}" for f in library.function}
    nodes = [
        *graph_def.node,
        *(node for function in library.function for node in function.node_def),
    ]
    for node in nodes:
        node.op = names.get(node.op, node.op)
    for function in library.function:
        function.signature.name = names[function.signature.name]
    for gradient in library.gradient:
        gradient.function_name = names.get(gradient.function_name, gradient.function_name)
        gradient.gradient_func = names.get(gradient.gradient_func, gradient.gradient_func)
    owners = [*nodes, *library.function]
    for owner in owners:
        for key, value in owner.attr.items():
            if key.endswith("ward_function_name") and value.s.decode() in names:
                value.s = names[value.s.decode()].encode()
            for function in [value.func] if value.HasField("func") else value.list.func:
                function.name = names.get(function.name, function.name)
                owners.append(function)
    return graph_def
