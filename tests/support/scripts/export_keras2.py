"""Save small Keras 2 models into a folder. This runs in TensorFlow 2.13."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow import keras

layers = keras.layers
folder = Path(sys.argv[1])


def activations():
    names = "tanh", "sigmoid", "relu", "elu", "gelu", "swish", tf.nn.relu6, layers.LeakyReLU(0.1)
    return [layers.Activation(name) for name in names]


def dense(x):
    for width in (16, 96):
        for activation in activations():
            x = activation(layers.Dense(width)(x))
    return x


def convolutional(x):
    for activation in activations():
        x = x + activation(layers.BatchNormalization()(layers.Conv2D(24, 3, padding="same")(x)))
    return layers.SeparableConv2D(4, 3, strides=2)(layers.ZeroPadding2D()(x))


def transformer(x):
    for _ in range(2):
        x = layers.LayerNormalization(epsilon=1e-12)(x + layers.MultiHeadAttention(4, 16)(x, x))
        hidden = layers.Dense(64)(layers.Dense(128, activation="gelu")(x))
        x = layers.LayerNormalization()(x + hidden)
    return x


def mobile(x):
    def hard_swish(x):
        return x * tf.nn.relu6(x + 3) * (1 / 6)

    for activation in (tf.nn.swish, hard_swish, tf.nn.relu6):
        wide = activation(layers.Conv2D(48, 3)(layers.ZeroPadding2D()(x)))
        wide = layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(wide))
        x = x + layers.Conv2D(24, 1)(activation(wide))
    return layers.DepthwiseConv2D(3, 2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(tf.nn.swish(x)))


def masked_transformer(x):
    def heads(x):
        return tf.transpose(layers.Reshape((5, 4, 16))(layers.Dense(64)(x)), (0, 2, 1, 3))

    mask = tf.cast(x[:, None, None, :, 0] < -0.5, tf.float32) * -1e4
    for _ in range(2):
        scores = tf.matmul(heads(x), heads(x), transpose_b=True) / 4 + mask
        attended = tf.transpose(tf.matmul(tf.nn.softmax(scores), heads(x)), (0, 2, 1, 3))
        x = x + layers.Dense(64)(layers.Reshape((5, 64))(attended))
        x = layers.LayerNormalization(epsilon=1e-12)(x)
        hidden = layers.Dense(64)(layers.Dense(128, activation="gelu")(x))
        x = layers.LayerNormalization(epsilon=1e-12)(x + hidden)
    return x


def towers(x):
    ends = [layers.Dense(8, "tanh")(layers.Dense(8, "relu")(part)) for part in tf.split(x, 6, 1)]
    return layers.Dense(1, "sigmoid")(layers.Concatenate()(ends))


def lookup(x):
    (folder / "words.txt").write_text("-1\n0\n1\n")
    words = tf.strings.as_string(tf.cast(x, tf.int32))
    return layers.Embedding(4, 1024)(
        layers.StringLookup(vocabulary=str(folder / "words.txt"))(words)
    )


def lstm(x):
    return layers.Dense(3)(layers.LSTM(32, return_sequences=True)(x))


def recurrent(x):
    return layers.GRU(192)(layers.LSTM(128, return_sequences=True)(layers.Masking()(x)))


keras.utils.set_random_seed(0)
for make, shape in (
    (dense, (None, 8)),
    (convolutional, (None, 8, 8, 24)),
    (transformer, (None, 5, 64)),
    (mobile, (None, 8, 8, 24)),
    (masked_transformer, (None, 5, 64)),
    (towers, (None, 24)),
    (lookup, (None, 4)),
    (lstm, (1, 6, 8)),
    (recurrent, (None, None, 8)),
):
    inputs = keras.Input(batch_shape=shape, name="x")
    model = keras.Model(inputs, layers.Activation("linear", name="y")(make(inputs)))
    for weight in model.trainable_weights:
        weight.assign_add(np.random.uniform(-0.05, 0.05, weight.shape))
    model.save(folder / make.__name__)
