"""The layers of a transformer, spelled as Hugging Face's and Keras's models spell them."""

import itertools

import numpy as np
import tensorflow as tf

from tests.support.graphs import run, weights

WIDTH, HEADS = 8, 2
OPEN = (None, None, WIDTH)


def dense(x, columns=WIDTH, seed=0):
    product = tf.tensordot(x, weights(x.shape[-1], columns, seed=seed) / 3, 1)
    product.set_shape([*x.shape[:-1], columns])
    return tf.nn.bias_add(product, weights(columns, seed=seed))


def heads(x, batch, order=(0, 2, 1, 3)):
    return tf.transpose(tf.reshape(x, [batch, -1, HEADS, WIDTH // HEADS]), order)


def attention(x, seed=0):
    batch = tf.shape(x)[0]
    query, key, value = (heads(dense(x, seed=seed + n), batch) for n in range(3))
    scores = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 2 + 1e-9)
    context = tf.transpose(scores @ value, [0, 2, 1, 3])
    return dense(tf.reshape(context, [batch, -1, WIDTH]), seed=seed + 3)


def layer_norm(x, epsilon=1e-12, axes=(-1,)):
    """With the moments of TensorFlow 2.19, in which pretrained models are exported."""
    mean = tf.reduce_mean(x, axes, True)
    variance = tf.reduce_mean(tf.math.squared_difference(x, tf.stop_gradient(mean)), axes, True)
    gain, offset = weights(x.shape[-1], seed=1), weights(x.shape[-1], seed=2)
    return tf.nn.batch_normalization(x, mean, variance, offset, gain, epsilon)


def encoder(x, layers=2):
    for seed in range(0, 10 * layers, 10):
        x = layer_norm(x + attention(x, seed))
        x = layer_norm(x + dense(tf.nn.gelu(dense(x, 16, seed + 4)), seed=seed + 5))
    return x


def assert_alike_at_any_size(before, after, shape=OPEN):
    """Each open size is 0, 1 and 3 in turn. Where the original fails, anything will do."""
    choices = [(0, 1, 3) if size is None else (size,) for size in shape]
    for sizes in itertools.product(*choices):
        x = np.random.default_rng(sizes).normal(size=sizes).astype(np.float32)
        try:
            expected = run(before, "y:0", x=x)
        except tf.errors.InvalidArgumentError:
            assert 0 in sizes
        else:
            np.testing.assert_allclose(run(after, "y:0", x=x), expected, 1e-4, 1e-4, strict=True)


def norm_over(axis):
    """oneDNN fuses it if the axis is written as 2, and then has an epsilon of its own."""

    def body(x):
        x = tf.tanh(x)
        mean = tf.reduce_mean(x, axis, keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(x, mean), axis, keepdims=True)
        scale = tf.math.rsqrt(variance + 1e-6) * weights(4)
        return x * scale + (weights(4, seed=1) - mean * scale)

    return body
