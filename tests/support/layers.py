"""Layers that oneDNN has kernels for, and requests of every size for them."""

import itertools
import math

import pytest
import tensorflow as tf

from graphwright_rewriters.targets import Target
from tests.support.graphs import all_nodes, normal, v1

WIDTH = 32
ROWS, IMAGE, ANY_IMAGE = (None, WIDTH), (None, 6, 5, WIDTH), (None, None, None, WIDTH)
HEADS = (None, 2, None, 4)
relu, relu6 = tf.nn.relu, tf.nn.relu6


def needs(target):
    obstacle = Target.named(target).obstacle_here()
    return pytest.mark.skipif(bool(obstacle), reason=str(obstacle))


def cases(**rows):
    return pytest.mark.parametrize("case", rows.values(), ids=list(rows))


def weights(*shape, seed=0):
    return tf.constant(normal(*shape, seed=seed) / math.prod(shape[:-1]) ** 0.5)


def biased(x):
    return tf.nn.bias_add(x, weights(x.shape[-1], seed=9))


def dense(x, width=WIDTH, seed=0):
    return biased(tf.matmul(x, weights(x.shape[-1], width, seed=seed)))


def conv(x, size=3, width=WIDTH, strides=1, padding="SAME", groups=1, seed=0, **attrs):
    kernel = weights(size, size, x.shape[-1] // groups, width, seed=seed)
    return biased(tf.nn.conv2d(x, kernel, strides, padding, **attrs))


def depthwise(x, multiplier=1, stride=1, padding="SAME", **attrs):
    kernel, strides = weights(3, 3, x.shape[-1], multiplier), [1, stride, stride, 1]
    return biased(v1.nn.depthwise_conv2d_native(x, kernel, strides, padding, **attrs))


def around(rows, columns):
    return [[0, 0], rows, columns, [0, 0]]


def swish(x):
    return x * tf.sigmoid(x)


def hard_swish(x):
    return x * relu6(x + 3) / 6


def mish(x):
    return x * tf.tanh(tf.nn.softplus(x))


def gelu(x, root=2**0.5):
    return x * 0.5 * (1 + tf.math.erf(x / root))


def tanh_gelu(x):
    return 0.5 * x * (1 + tf.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))


def scores(x):
    return tf.matmul(x, tf.tanh(x), transpose_b=True)


def norm(x, axis=-1, gain=None, epsilon=1e-5):
    centred = x - tf.reduce_mean(x, axis, keepdims=True)
    spread = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axis, keepdims=True) + epsilon)
    return centred * spread * weights(*gain or x.shape[-1:]) + weights(x.shape[-1], seed=1)


def kernels(graph_def):
    """oneDNN's ops, each with its steps."""
    return sorted(
        "+".join([node.op, *(step.decode() for step in node.attr["fused_ops"].list.s)])
        .removeprefix("_Mkl")
        .removeprefix("Native")
        .removeprefix("Fused")
        for node in all_nodes(type(graph_def).FromString(graph_def.SerializeToString()))
        if node.op.startswith("_Mkl")
    )


def requests(shape, specials):
    """Each open size is 5, 2, 1 and 0 in turn. Then one value is each of the special ones."""
    choices = [(5, 2, 1, 0) if size is None else (size,) for size in shape]
    layouts = list(itertools.product(*choices))
    layouts = [
        sizes
        for sizes in layouts
        if sum(a != b for a, b in zip(sizes, layouts[0], strict=True)) < 3
    ]
    found = [normal(*sizes) * 3 for sizes in layouts]
    for value in specials:
        found.append(found[0].copy())
        found[-1].flat[found[0].size // 3] = value
    return found
