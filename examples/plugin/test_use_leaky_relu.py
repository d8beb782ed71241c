import pytest
import tensorflow as tf
from use_leaky_relu import UseLeakyRelu

from graphwright.rewriting import check_pass


def graph_of(function, dtype=tf.float32):
    traced = tf.function(function, autograph=False)
    return traced.get_concrete_function(tf.TensorSpec([None, 2], dtype, "x")).graph.as_graph_def()


@pytest.mark.parametrize(
    "activation", [lambda x: tf.maximum(x, 0.25 * x), lambda x: tf.maximum(x * 0.25, x)]
)
def test_it_becomes_one_op(activation):
    result = check_pass(UseLeakyRelu(), graph_of(activation))
    assert [node.op for node in result.model.node] == ["Placeholder", "LeakyRelu", "Identity"]

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(result.model, name="")
        assert session.run("Identity:0", {"x:0": [[-4, 3]]}).tolist() == [[-1, 3]]


@pytest.mark.parametrize(("slope", "reason"), [(2.0, "between 0 and 1"), ([0.1, 0.2], "single")])
def test_other_slopes_are_declined(slope, reason):
    check_pass(UseLeakyRelu(), graph_of(lambda x: tf.maximum(x, x * slope)), declines=reason)


def test_float16_is_an_option():
    graph_def = graph_of(lambda x: tf.maximum(x, x * 0.25), tf.float16)
    check_pass(UseLeakyRelu(), graph_def, declines="float16")
    check_pass(UseLeakyRelu(float16=True), graph_def)
