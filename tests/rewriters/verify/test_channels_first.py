"""Without oneDNN a CPU has no channels-first kernels, and the reference runs without it."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    checked,
    compare,
    normal,
    of_x,
    switch_merge_control_flow,
)

IMAGE, VOLUME = (2, 3, 6, 7), (2, 3, 4, 5, 6)
KERNEL = normal(3, 2, 3, 3)


def images(x, layout, dilation=2):
    def by_axis(height, width, rest=1):
        return [rest, rest, height, width] if layout == "NCHW" else [rest, height, width, rest]

    x = tf.nn.conv2d(x, KERNEL, 1, by_axis([2, 0], [1, 3], [0, 0]), layout, by_axis(1, dilation))
    x = tf.nn.depthwise_conv2d(x, KERNEL[..., :1], by_axis(1, 1), "SAME", layout)
    sizes = by_axis(12, 11 - dilation)
    sizes[0], sizes[layout.index("C")] = 2, 3
    x = tf.nn.conv2d_transpose(x, KERNEL, sizes, by_axis(2, 1), "SAME", layout)
    x = tf.nn.max_pool2d(x, by_axis(2, 1), by_axis(1, 2), "VALID", layout)
    return tf.nn.avg_pool2d(x, by_axis(1, 2), by_axis(2, 1), "SAME", layout)


def volumes(x, layout):
    strides = [1, 1, 2, 1, 1] if layout == "NCDHW" else [1, 2, 1, 1, 1]
    x = tf.nn.conv3d(x, normal(2, 1, 3, 3, 2), strides, "SAME", layout)
    x = tf.nn.max_pool3d(x, strides, 1, "VALID", layout)
    return tf.nn.avg_pool3d(x, 2, strides, "SAME", layout)


def gradient(x, layout):
    return tf.gradients(images(x, layout, dilation=1) ** 2, x)[0]


@pytest.mark.parametrize(
    ("model", "shape"), [(images, IMAGE), (volumes, VOLUME), (gradient, IMAGE)]
)
def test_it_equals_its_channels_last_twin(model, shape):
    first, last = ("NCHW", "NHWC") if len(shape) == 4 else ("NCDHW", "NDHWC")
    order = [0, *range(2, len(shape)), 1]

    def twin(x):
        return tf.transpose(model(tf.transpose(x, order), last), np.argsort(order))

    assert compare(lambda x: model(x, first), twin, shape, outputs="y").verdict == EQUIVALENT


def convolved(x, kernel=KERNEL):
    return tf.nn.conv2d(x, kernel, 1, "SAME", "NCHW")


def test_another_kernel_is_a_difference():
    assert compare(convolved, lambda x: convolved(x, KERNEL[::-1]), IMAGE).verdict == DIFFERENT


def test_it_is_verified_in_a_function_and_in_a_loop():
    def looped(x):
        return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, convolved(x)), (0, x))[1]

    with switch_merge_control_flow():
        old = of_x(looped, IMAGE)
    assert graphwright.verify(old, of_x(looped, IMAGE), outputs="y").verdict == EQUIVALENT


def test_a_folded_scale_is_verified():
    result = checked(of_x(lambda x: convolved(x) * normal(3, 1, 1), IMAGE), "serving")
    assert "Mul" not in {node.op for node in result.model.node}
