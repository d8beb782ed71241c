"""From a traced function to a GraphDef, and from the rewritten one back into a function."""

from __future__ import annotations

import hashlib
import inspect
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.eager import context
from tensorflow.python.ops import handle_data_util

from graphwright._integrations.job import JobRewriter
from graphwright_protos.v1.report_pb2 import Report


class Traces:
    """`function` is a `tf.function` that, whenever it is traced, imports the rewritten original."""

    def __init__(self, original: Any, rewriter: JobRewriter) -> None:
        self.reports: list[Report] = []
        self._original = original
        self._rewriter = rewriter
        self._signature = inspect.signature(original.python_function)
        self._graphs: dict[Any, GraphDef | None] = {}

        def rewritten(*args: Any, **kwargs: Any) -> Any:
            return self._trace(args, kwargs)

        rewritten.__signature__ = self._signature  # type: ignore[attr-defined]
        self.function = tf.function(
            rewritten,
            autograph=False,
            input_signature=original.input_signature,
            jit_compile=original.function_spec.jit_compile,
            reduce_retracing=original._reduce_retracing,
        )

    def _trace(self, args: Any, kwargs: Any) -> Any:
        if tf.executing_eagerly():  # The job has asked for `run_functions_eagerly`.
            return self._original(*args, **kwargs)
        concrete = self._original.get_concrete_function(*args, **kwargs)
        if concrete not in self._graphs:
            self._graphs[concrete] = self._rewrite(concrete)
        graph_def = self._graphs[concrete]
        if graph_def is None:
            return self._original(*args, **kwargs)
        given = self._signature.bind(*args, **kwargs)
        given.apply_defaults()
        kind = concrete.function_type
        arguments = kind.unpack_inputs(kind.bind(*given.args, **given.kwargs))
        return kind.pack_output(_import(graph_def, concrete, arguments))

    def _rewrite(self, concrete: Any) -> GraphDef | None:
        graph = concrete.graph
        graph_def = graph.as_graph_def()
        _declare_variables(graph_def, graph.inputs)
        inputs = [tensor.name for tensor in graph.inputs]
        outputs = [element.name for element in (*graph.outputs, *graph.control_outputs)]
        if not outputs:
            return None
        content = graph_def.SerializeToString(deterministic=True)
        with tf.init_scope():
            result = self._rewriter.rewrite(f"the function {graph.name}", content, inputs, outputs)
        if result is None:
            return None
        self.reports.append(result[1])
        return _with_own_function_names(result[0])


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


def _import(graph_def: GraphDef, concrete: Any, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
    """Put the graph into the function that is being traced, and return its results."""
    old, new = concrete.graph, tf.compat.v1.get_default_graph()
    # Importing gives the functions to the graph, but it is the eager context that will run them.
    for function in graph_def.library.function:
        if not context.context().has_function(function.signature.name):
            context.context().add_function_def(function)
    for variable in concrete.variables:
        new.watch_variable(variable)
    values = [new.capture(value) for value in (*arguments, *concrete.captured_inputs)]
    elements = tf.graph_util.import_graph_def(
        graph_def,
        input_map={tensor.name: value for tensor, value in zip(old.inputs, values, strict=True)},
        return_elements=[element.name for element in (*old.outputs, *old.control_outputs)],
        name="rewritten",
    )
    results, effects = elements[: len(old.outputs)], elements[len(old.outputs) :]
    new.control_outputs.append(tf.group(effects))
    for result, traced in zip(results, old.outputs, strict=True):
        result.set_shape(traced.shape)
    return list(results)
