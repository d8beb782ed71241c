"""Frozen Keras 3 models whose outputs respond to their inputs, and what Grappler makes of them."""

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.grappler import tf_optimizer

from tests.graphs import v1

IMAGE = (64, 64, 3)
LINEAR_OPS = ("Conv2D", "DepthwiseConv2dNative")
AFFINE_OPS = ("Mul", "RealDiv", "Add", "AddV2", "Sub", "BiasAdd", "FusedBatchNormV3")


def application(name):
    return lambda: getattr(keras.applications, name)(weights=None, input_shape=IMAGE, classes=10)


def transformer():
    x = inputs = keras.Input((16, 32))
    for _ in range(2):
        attended = keras.layers.MultiHeadAttention(4, 8, dropout=0.1)(x, x)
        x = keras.layers.LayerNormalization()(x + attended)
        hidden = keras.layers.Dropout(0.1)(keras.layers.Dense(64, activation="gelu")(x))
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(32)(hidden))
    return keras.Model(inputs, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling1D()(x)))


def lstm():
    inputs = keras.Input((12, 8))
    sequence = keras.layers.LSTM(16, return_sequences=True)(inputs)
    last = keras.layers.LSTM(16)(keras.layers.BatchNormalization()(sequence))
    return keras.Model(inputs, keras.layers.Dense(10)(last))


MODELS = {
    **{
        name: application(name)
        for name in ("ResNet50", "MobileNetV2", "EfficientNetB0", "DenseNet121")
    },
    "transformer": transformer,
    "LSTM": lstm,
}


def frozen(name):
    """The model as a GraphDef from `x`, with any batch size, to `Identity`."""
    keras.utils.set_random_seed(0)
    model = MODELS[name]()
    _calibrate(model)
    spec = tf.TensorSpec(model.input_shape, name="x")
    function = tf.function(lambda x: model(x, training=False), autograph=False)
    return convert_variables_to_constants_v2(
        function.get_concrete_function(spec)
    ).graph.as_graph_def()


def _calibrate(model):
    """With the initial statistics, a deep model gives nearly the same output for any input."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("gamma", "beta", "bias"):
            weight.assign(weight + rng.uniform(-0.3, 0.3, weight.shape).astype(np.float32))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(rng.normal(size=(16, *model.input_shape[1:])).astype(np.float32), training=True)


def after_grappler(graph_def):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        graph.add_to_collection("train_op", graph.get_operation_by_name("Identity"))
        meta_graph = v1.train.export_meta_graph()
    return tf_optimizer.OptimizeGraph(v1.ConfigProto(), meta_graph)


def node_count(graph_def):
    return len(graph_def.node) + sum(len(body.node_def) for body in graph_def.library.function)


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
