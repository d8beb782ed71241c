import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import applied, declined, of_x, ops, rewrite, weights

IMAGE = (None, 4, 4, 4)
POSITIVE = [0.5, 3.0, 1.5, 0.01]


def pushed(function, shape=IMAGE, **options):
    return applied(of_x(function, shape), "push_scales", **options)


def conv(x):
    return tf.nn.conv2d(x, weights(3, 3, 4, 4), 1, "SAME")


@pytest.mark.parametrize("rectifier", [tf.nn.relu, tf.nn.leaky_relu])
def test_a_positive_scale_passes_a_shift_and_a_rectifier(rectifier):
    assert "Mul" not in ops(pushed(lambda x: conv(rectifier(x * POSITIVE + weights(4)))).model)


def test_a_number_passes_a_product_and_a_reshape():
    def gated_then_dense(x):
        return tf.reshape(-0.5 * x * tf.sigmoid(x), [-1, 8]) @ weights(8, 3)

    assert ops(pushed(gated_then_dense).model)["Mul"] == 1


@pytest.mark.may_not_fire
@pytest.mark.parametrize("approximate", [False, True])
def test_the_half_in_a_gelu_stays_for_its_kernel(approximate):
    result = pushed(lambda x: conv(tf.nn.gelu(x, approximate)))
    assert not result.report.passes[0].changes


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: conv(tf.nn.relu(x * [1.0, -2.0, 3.0, 4.0])), "negative"),
        (lambda x: conv(tf.nn.relu(x * [1.0, 0.0, 3.0, 4.0])), "zero"),
        (lambda x: conv(tf.nn.relu(x * 1e-20 + 1)), "too small"),
        (lambda x: conv(tf.nn.relu(x * [[0.5], [3.0], [1.5], [2.0]])), "channels"),
        (lambda x: tf.reshape(tf.nn.relu(x * POSITIVE), [-1, 8]) @ weights(8, 3), "single number"),
    ],
)
def test_it_declines_a_scale_that_cannot_pass(function, reason):
    result = pushed(function)
    assert reason in " ".join(declined(result).values())
    assert ops(result.model)["Mul"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: conv(tf.nn.relu6(x * POSITIVE)),
        lambda x: conv(tf.nn.relu(x * POSITIVE + x)),
        lambda x: conv(tf.nn.relu(x * POSITIVE) + weights(4)),
        lambda x: conv(hidden := tf.nn.relu(x * POSITIVE)) + hidden,
        lambda x: conv(tf.nn.relu(POSITIVE / x)),
        lambda x: conv(x * POSITIVE + weights(4)),
        lambda x: (x * POSITIVE + weights(4, 1)) @ weights(4, 4),
    ],
    ids=[
        *("saturates", "adds a tensor", "shifts later", "read twice", "divides by the tensor"),
        *("padded", "shifts rows"),
    ],
)
@pytest.mark.may_not_fire
def test_a_scale_stays_where_it_would_change_more(function):
    assert not pushed(function).report.passes[0].changes


@pytest.mark.parametrize("place", PLACES)
def test_it_works_inside_control_flow(place):
    function = PLACES[place](lambda x: tf.nn.relu(x * 0.25 + 1.5) @ weights(4, 4))
    assert "Mul" not in ops(pushed(function, (2, 4)).model)


@pytest.mark.parametrize("shape", [(None, 4), (None, 2, 4)])
def test_a_normalisation_before_a_dense_layer_joins_its_kernel(shape):
    def function(x):
        return (tf.tanh(x) * weights(4) + weights(1, 4)) @ weights(4, 3) + weights(3)

    assert "Mul" not in ops(pushed(function, shape).model)
    served = ops(rewrite(of_x(function, shape), "serving").model)
    assert served.keys() - {"Reshape"} == {"Tanh", "_FusedMatMul"}
