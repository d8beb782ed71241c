"""Seeded random graphs: layers, shape ops, shared constants, and both kinds of control flow."""

import contextlib
import random

import numpy as np
import tensorflow as tf

from tests.support.graphs import build, placeholder, switch_merge_control_flow, v1

WIDTH = 4


def random_graph(seed, *, stateful=False):
    """A graph from `x` [?, 4] and the flag `training` to `y`. If stateful, it also has `train`."""
    rng = random.Random(seed)
    numbers = np.random.default_rng(seed)

    def weights(*shape):
        return tf.constant(numbers.normal(size=shape).astype(np.float32))

    def layers(x, flag, count, depth):
        seen = [x]
        for _ in range(count):
            kinds = [dense, affine, unary, binary, reshaped, convolved]
            kind = rng.choice(kinds + [branch, loop, call] * (depth > 0))
            seen.append(kind(seen[-1], rng.choice(seen), flag, depth - 1))
        return seen[-1]

    def dense(x, *_):
        return tf.nn.bias_add(tf.matmul(x, weights(WIDTH, WIDTH) / 2), weights(WIDTH))

    def affine(x, *_):
        scale = rng.choice([weights(WIDTH), weights(), weights(1, WIDTH)])
        return (x - weights(WIDTH)) * scale + weights(WIDTH)

    def unary(x, *_):
        ops = [tf.nn.relu, tf.tanh, tf.identity, tf.nn.leaky_relu, tf.stop_gradient, tf.negative]
        return rng.choice([*ops, lambda v: tf.cumsum(v, 1), lambda v: tf.nn.softmax(v) * 3])(x)

    def binary(x, other, *_):
        chosen = [tf.add, tf.subtract, tf.maximum, lambda a, b: tf.where(a > b, a, b * 0.5)]
        return rng.choice(chosen)(x, tf.tanh(other))

    def reshaped(x, *_):
        cube = tf.transpose(tf.reshape(x, [tf.shape(x)[0], 2, 2]), [0, 2, 1])
        return tf.reshape(tf.transpose(cube, rng.choice([[0, 2, 1], [0, 1, 2]])), [-1, WIDTH])

    def convolved(x, *_):
        image = tf.nn.conv2d(tf.reshape(x, [-1, 2, 1, 2]), weights(2, 1, 2, 2), 1, "SAME")
        statistics = weights(2), weights(2), weights(2), tf.abs(weights(2)) + 0.5
        normal = v1.nn.fused_batch_norm(image, *statistics, is_training=False)[0]
        return tf.reshape(normal, [-1, WIDTH])

    def branch(x, other, flag, depth):
        condition = rng.choice([lambda: flag, lambda: tf.reduce_mean(other) > 0.1])()
        return tf.cond(
            condition, lambda: layers(x, flag, 2, depth), lambda: layers(x, flag, 1, depth)
        )

    def loop(x, _, flag, depth):
        def body(step, value):
            return step + 1, tf.ensure_shape(tf.tanh(layers(value, flag, 2, depth)), [None, WIDTH])

        turns = rng.randint(1, 3)
        invariants = [tf.TensorShape([]), tf.TensorShape([None, WIDTH])]
        return v1.while_loop(lambda step, _: step < turns, body, [0, x], invariants)[1]

    def call(x, _, flag, depth):
        return tf.function(lambda v, f: layers(v, f, 2, depth), autograph=False)(x, flag)

    def model():
        x = placeholder("x", (None, WIDTH))
        flag = placeholder("training", (), tf.bool)
        y = layers(x, flag, rng.randint(3, 7), depth=2)
        if stateful:
            resource = rng.random() < 0.5
            gain, total = (v1.Variable(tf.ones(WIDTH), name=n, use_resource=resource) for n in "gt")
            y = y * gain
            with tf.control_dependencies([y]):
                writes = [
                    gain.assign_sub(tf.reduce_mean(tf.tanh(y), 0) / 8),
                    total.assign_add(y[0]),
                ]
            tf.group(writes, name="train")
        tf.identity(y, name="y")

    with switch_merge_control_flow() if rng.random() < 0.5 else contextlib.nullcontext():
        return build(model)
