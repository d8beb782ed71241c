"""Replicated steps, and what TensorFlow's own TPU passes make of them."""

import re

import keras
import numpy as np
import tensorflow as tf

from graphwright._integrations.graph_defs import _declare_variables

v1 = tf.compat.v1


def replicated(body, *arguments, count=2):
    """Trace `body(x, ...)` on `count` replicas. Each argument lists one value a replica."""

    def step(xs):
        return v1.tpu.replicate(body, [[xs[r], *(a[r] for a in arguments)] for r in range(count)])

    return tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([count, 3, 4]))


def graph_of(concrete):
    graph_def = concrete.graph.as_graph_def()
    _declare_variables(graph_def, concrete.graph.inputs)
    return graph_def


def keras_step(count=2):
    """A real optimizer step, and the variables that it writes."""
    layers = [keras.Input((4,)), keras.layers.Dense(3), keras.layers.BatchNormalization()]
    model, optimizer = keras.Sequential(layers), keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def body(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x, training=True) + np.arange(3.0)))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply([v1.tpu.cross_replica_sum(gradient) for gradient in gradients])
        return loss

    return replicated(body, count=count)


def writes(graph_def, *, inside):
    """The handles that are assigned to inside a region, or outside any."""
    return sorted(
        node.input[0]
        for node in graph_def.node
        if node.op.startswith("Assign") and ("_tpu_replicate" in node.attr) == inside
    )


def bridge_writes(graph_def, concrete):
    """The handles that are assigned to after the replicas, once the whole bridge has run."""
    inputs, old = concrete.graph.inputs, concrete.graph

    def imported(*values):
        found = tf.import_graph_def(
            graph_def,
            {tensor.name: value for tensor, value in zip(inputs, values, strict=True)},
            [element.name for element in (*old.outputs, *old.control_outputs)],
            name="",
        )
        v1.get_default_graph().control_outputs.extend(found[len(old.outputs) :])
        return found[: len(old.outputs)]

    function = v1.wrap_function(imported, [tf.TensorSpec(t.shape, t.dtype) for t in inputs])
    text = tf.mlir.experimental.convert_function(function, pass_pipeline="")
    text = text.replace(f"@{function.name.decode()}(", "@main(")
    bridged = tf.mlir.experimental.run_pass_pipeline(text, "tf-replicated-clustering-bridge-v2")
    assert "tf_device.replicate" in bridged
    numbers = re.findall(r'^    "tf.AssignVariableOp"\(%arg(\d+)', bridged, re.MULTILINE)
    return sorted(inputs[int(number)].op.name for number in numbers)
