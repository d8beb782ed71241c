import pytest
import tensorflow as tf

from tests.support.graphs import declined, of_x, ops, rewrite, weights
from tests.support.transformer_layers import OPEN, assert_alike_at_any_size, attention, dense, heads


def joined(function, shape=OPEN):
    before = of_x(function, shape)
    # Layers this small would be `batch_towers`' otherwise.
    result = rewrite(before, "serving(rows=99)", outputs=["y"], verify="require")
    assert_alike_at_any_size(before, result.model, shape)
    return result


@pytest.mark.parametrize("shape", [OPEN, (None, 5, 8), (4, 5, 8)])
def test_query_key_and_value_take_one_product_and_one_transpose(shape):
    found = ops(joined(attention, shape).model)
    assert (found["_FusedMatMul"], found["Transpose"], found["Unpack"]) == (2, 2, 1)


def test_products_with_no_bias_are_joined_but_not_one_that_is_split_otherwise():
    def function(x):
        batch, orders = tf.shape(x)[0], [(0, 2, 1, 3), (0, 2, 1, 3), (0, 2, 3, 1)]
        a, b, c = (
            heads(tf.tensordot(x, weights(8, 8, seed=n), 1), batch, order)
            for n, order in enumerate(orders)
        )
        return (a - b) * tf.reduce_sum(c)

    assert ops(joined(function).model)["MatMul"] == 2


def test_layers_that_share_their_weights_share_the_joined_ones():
    after = joined(lambda x: attention(attention(x))).model
    shapes = [[d.size for d in n.attr["value"].tensor.tensor_shape.dim] for n in after.node]
    assert (ops(after)["Unpack"], shapes.count([8, 24])) == (2, 1)


def test_weights_that_something_else_needs_are_not_copied():
    result = joined(lambda x: attention(x) + tf.sin(dense(tf.cos(x), seed=1)))
    assert "something else needs its weights" in declined(result).values()


def test_a_wide_layer_is_left():
    def function(x):
        a, b = (tf.reshape(dense(x, 520, n), [-1, 3, 2, 260]) for n in (0, 1))
        return tf.transpose(a, [0, 2, 1, 3]) * tf.transpose(b, [0, 2, 1, 3])

    assert "a layer this wide gains nothing" in declined(joined(function, (None, 3, 8))).values()
