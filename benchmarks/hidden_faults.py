"""Faults that a comparison of tensors by name, with the optimizers off, does not show.

Each kind puts a tail on a generated graph, and gives a right model and a faulty one.
"""

import shutil

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tests.support.graphs import build, placeholder, v1, weights


def with_tail(graph_def, tail):
    """`y = tail(...)` of a stateless generated graph, whose flag is set to false."""

    def model():
        inputs = {"x": placeholder("x", (None, 4)), "training": tf.constant(False)}
        [y] = tf.import_graph_def(graph_def, inputs, ["y:0"], name="body")
        tf.identity(tail(tf.ensure_shape(tf.tanh(y + inputs["x"]), (None, 4))), name="y")

    return build(model)


def amplified(graph_def, rng):
    """An error within the tolerance of its own tensor, which what follows makes large."""
    error, gain = rng.choice([2e-5, 5e-5]), rng.choice([1e3, 1e4, 1e5])
    amplify = rng.choice(
        [
            lambda new, old: old + (new - old) * gain,
            lambda new, old: tf.tanh((new - old) * gain + old),
            lambda new, old: tf.nn.softmax(old + tf.where(old > -2, new - old, 0) * gain),
        ]
    )
    return [
        with_tail(graph_def, lambda y, f=factor: amplify(tf.identity(y * f, "erring"), y))
        for factor in rng.sample([1, 1 + error], 2)
    ]


def _layer_norm(y, is_fused):
    axis = 1 if is_fused else -1
    mean = tf.reduce_mean(y, axis, keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(y, mean), axis, keepdims=True)
    scale = tf.math.rsqrt(variance + 1e-5) * weights(4)
    return y * scale + (weights(4, seed=1) - mean * scale)


def _steep_maximum(y, is_fused):
    return tf.maximum(y, y * 1.5) if is_fused else tf.where(y > 0, y * 1.5, y)


def _grouped_convolution(y, is_fused):
    image = tf.nn.conv2d(tf.reshape(y, [-1, 1, 1, 4]), weights(1, 1, 2, 4), 1, "SAME")
    return (tf.nn.bias_add if is_fused else tf.add)(image, weights(4))


def under_default_settings(graph_def, rng):
    """Two spellings of one function, of which TensorFlow's optimizers get the second wrong."""
    tail = rng.choice([_layer_norm, _steep_maximum, _grouped_convolution])
    return [with_tail(graph_def, lambda y, f=fused: tail(y, f)) for fused in (False, True)]


def swapped_keys(graph_def, rng, folder):
    """Two SavedModels of one graph. In the second, two inputs or two outputs have changed keys."""
    right, wrong = folder / "right", folder / "wrong"
    with tf.Graph().as_default(), v1.Session() as session:
        a, b = (placeholder(name, (None, 4)) for name in "ab")
        [y] = tf.import_graph_def(graph_def, {"x": a, "training": tf.constant(False)}, ["y:0"])
        outputs = {"low": tf.tanh(y) - b, "high": tf.tanh(y) + b}
        v1.saved_model.simple_save(session, str(right), {"a": a, "b": b}, outputs)
    path = shutil.copytree(right, wrong) / "saved_model.pb"
    model = SavedModel.FromString(path.read_bytes())
    signature = model.meta_graphs[0].signature_def["serving_default"]
    first, second = rng.choice([signature.inputs, signature.outputs]).values()
    first.name, second.name = second.name, first.name
    path.write_bytes(model.SerializeToString())
    return right, wrong
