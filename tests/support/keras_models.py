"""Frozen Keras 3 models whose outputs respond to their inputs, and what Grappler makes of them."""

import functools
import importlib

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.grappler import tf_optimizer

from tests.support.graphs import all_nodes, v1

IMAGE = (64, 64, 3)
LINEAR_OPS = ("Conv2D", "DepthwiseConv2dNative")
AFFINE_OPS = ("Mul", "RealDiv", "Add", "AddV2", "Sub", "BiasAdd", "FusedBatchNormV3")


def application(name, image=IMAGE, classes=10):
    return getattr(keras.applications, name)(weights=None, input_shape=image, classes=classes)


def transformer(layers=2, tokens=16, width=32, hidden_width=64):
    x = inputs = keras.Input((tokens, width))
    for _ in range(layers):
        attended = keras.layers.MultiHeadAttention(4, width // 4, dropout=0.1)(x, x)
        x = keras.layers.LayerNormalization()(x + attended)
        hidden = keras.layers.Dropout(0.1)(keras.layers.Dense(hidden_width, activation="gelu")(x))
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(width)(hidden))
    return keras.Model(inputs, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling1D()(x)))


def ranking(towers=6, features=16):
    """Each group of features has a small tower of its own, and one head scores them all."""
    inputs = keras.Input((towers * features,))
    ends = []
    for x in keras.ops.split(inputs, towers, axis=1):
        for width in (32, 16, 8):
            x = keras.layers.Dense(width, activation="relu")(x)
        ends.append(x)
    joined = keras.layers.Dense(64, activation="relu")(keras.layers.Concatenate()(ends))
    return keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(joined))


def lstm(steps=12, features=8, units=16):
    inputs = keras.Input((steps, features))
    sequence = keras.layers.LSTM(units, return_sequences=True)(inputs)
    last = keras.layers.LSTM(units)(keras.layers.BatchNormalization()(sequence))
    return keras.Model(inputs, keras.layers.Dense(10)(last))


WORDS = 5000


def _both(layers, inner, *, masks=False):
    return [layers.Embedding(WORDS, 64, mask_zero=masks), layers.Bidirectional(inner)]


RECURRENT = {
    "LSTM 32": (lambda own: [own.LSTM(32)], (64, 32)),
    "2 LSTMs 128": (lambda own: [own.LSTM(128, return_sequences=True), own.LSTM(128)], (64, 32)),
    "LSTM 256": (lambda own: [own.LSTM(256)], (None, 64)),
    "GRU 64": (lambda own: [own.GRU(64)], (64, 32)),
    "GRU 256": (lambda own: [own.GRU(256, return_sequences=True)], (None, 64)),
    "masked BiLSTM 64": (lambda own: _both(own, own.LSTM(64), masks=True), (None,)),
    "BiGRU 128": (lambda own: _both(own, own.GRU(128, return_sequences=True)), (None,)),
}
"""Each has its layers, from those of some Keras, and the shape of an example."""


def save_recurrent(name, version, folder):
    library, (make, shape) = (
        keras if version == 3 else importlib.import_module("tf_keras"),
        RECURRENT[name],
    )
    inputs = library.Input(shape, dtype="int32" if len(shape) == 1 else "float32", name="x")
    model = library.Sequential([inputs, *make(library.layers), library.layers.Dense(10)])
    if version == 3:
        model.export(folder, verbose=False)
    else:
        model.save(folder, save_format="tf")


MODELS = {
    "MobileNetV2": functools.partial(application, "MobileNetV2"),
    "transformer": transformer,
    "ranking": ranking,
    "LSTM": lstm,
}


def frozen(make):
    """The model that `make` gives, as a GraphDef from `x`, with any batch size, to `Identity`."""
    model = calibrated(make)
    spec = tf.TensorSpec(model.input_shape, name="x")
    function = tf.function(lambda x: model(x, training=False), autograph=False)
    return convert_variables_to_constants_v2(
        function.get_concrete_function(spec)
    ).graph.as_graph_def()


def calibrated(make):
    """With the initial statistics, a deep model gives nearly the same output for any input."""
    keras.utils.set_random_seed(0)
    model, rng = make(), np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("gamma", "beta", "bias"):
            weight.assign(weight + rng.uniform(-0.3, 0.3, weight.shape).astype(np.float32))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(rng.normal(size=(16, *model.input_shape[1:])).astype(np.float32), training=True)
    return model


def after_grappler(graph_def):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        graph.add_to_collection("train_op", graph.get_operation_by_name("Identity"))
        meta_graph = v1.train.export_meta_graph()
    return tf_optimizer.OptimizeGraph(v1.ConfigProto(), meta_graph)


def node_count(graph_def):
    return len(all_nodes(graph_def))


def unfolded(graph_def):
    """The scales and shifts by constants that follow a convolution, other than its one bias."""
    nodes = {node.name: node for node in graph_def.node}

    def sources(node):
        return [nodes[name.partition(":")[0]] for name in node.input if name[0] != "^"]

    def is_biased(node):
        return node.op == "BiasAdd" and sources(node)[0].op in LINEAR_OPS

    return [
        node.name
        for node in graph_def.node
        if node.op in AFFINE_OPS
        and not is_biased(node)
        and any(source.op == "Const" for source in sources(node))
        and any(source.op in LINEAR_OPS or is_biased(source) for source in sources(node))
    ]
