import pytest
import tensorflow as tf

from tests.support.graphs import applied, nodes, of_x, ops, rewrite, weights

IMAGE = (None, 6, 7, 4)


def moved(function, shape=IMAGE, **options):
    return applied(of_x(function, shape), "downsample_early", **options)


def conv(x, window=1, stride=1, padding="SAME", filters=4):
    kernel = weights(window, window, x.shape[-1], filters, seed=stride)
    return tf.nn.conv2d(x, kernel, stride, padding)


def strides(result):
    convolutions = (node for node in result.model.node if node.op == "Conv2D")
    return {node.name: node.attr["strides"].list.i[1] for node in convolutions}


@pytest.mark.parametrize("stride", [2, 3])
@pytest.mark.parametrize(("window", "padding"), [(2, "SAME"), (3, "SAME"), (3, "VALID")])
def test_a_stride_moves_back_to_the_first_wide_convolution(window, padding, stride):
    def function(x):
        hidden = tf.nn.relu(conv(x, window, padding=padding) + weights(4))
        return conv(tf.nn.relu6(conv(hidden) * weights(1, 1, 4)), stride=stride)

    found = strides(moved(function))
    assert found.pop("Conv2D/strided") == stride
    assert list(found.values()) == [1, 1]


def test_the_shortcut_of_a_residual_block_is_subsampled():
    def function(x):
        block = tf.nn.relu(x + conv(tf.nn.relu(conv(x, 3))))
        return conv(block, stride=2) * conv(block, stride=2, padding="VALID")

    result = moved(function)
    assert sorted(strides(result).values()) == [1, 1, 1, 2]
    assert ops(result.model)["AvgPool"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: conv(tf.nn.relu(conv(x)), 3, 2),
        lambda x: conv(hidden := tf.nn.relu(conv(x)), stride=2) + tf.reduce_mean(hidden),
        lambda x: conv(hidden := conv(x), stride=2)[:, :2, :2] + conv(hidden, stride=3)[:, :, :2],
        lambda x: conv(conv(x) + weights(6, 1, 4), stride=2),
        lambda x: conv(tf.nn.softmax(conv(x), 1), stride=2),
        lambda x: tf.nn.avg_pool(tf.nn.relu(conv(x, filters=32)), 2, 2, "VALID"),
        lambda x: tf.nn.avg_pool(conv(x, 3, filters=32), 2, 2, "VALID"),
        lambda x: tf.nn.avg_pool(conv(x), 2, 2, "VALID"),
    ],
    ids=[
        *("wide reader", "another reader", "two strides", "broadcasts rows", "mixes pixels"),
        *("not linear", "wide before a pool", "few filters"),
    ],
)
@pytest.mark.may_not_fire
def test_pixels_that_count_are_still_computed(function):
    assert not moved(function).report.passes[0].changes


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_an_average_pool_goes_before_a_pointwise_convolution(padding):
    def function(x):
        return tf.nn.avg_pool(tf.nn.bias_add(conv(x, filters=32), weights(32)), 3, 2, padding)

    [pool] = (node for node in moved(function).model.node if node.op == "AvgPool")
    assert pool.input == ["x"]


@pytest.mark.may_not_fire
def test_strides_that_are_not_integers_are_left():
    graph = of_x(lambda x: conv(conv(x, 3), stride=2), IMAGE)
    strides = nodes(graph)["Conv2D_1"].attr["strides"].list
    strides.f[:], strides.i[:] = strides.i, []
    assert rewrite(graph, "downsample_early").model == graph
