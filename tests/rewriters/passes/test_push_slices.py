import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import applied, normal, of_x, ops, rewrite, run, session_for, weights
from tests.support.passes import changes


def dense(x, width=4, seed=0):
    rows = tf.reshape(x, [-1, x.shape[-1]]) @ weights(x.shape[-1], width, seed=seed)
    sizes = tf.shape(x)
    return tf.reshape(tf.nn.bias_add(rows, weights(width)), [sizes[0], sizes[1], width])


def block(x):
    def heads(y):
        return tf.transpose(tf.reshape(y, [tf.shape(x)[0], tf.shape(x)[1], 2, 2]), [0, 2, 1, 3])

    q, k, v = (heads(dense(x, seed=seed)) for seed in range(3))
    causal = tf.linalg.band_part(tf.ones([tf.shape(x)[1]] * 2), -1, 0) * 9
    mixed = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) + causal) @ v
    y = x + dense(
        tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [tf.shape(x)[0], tf.shape(x)[1], 4]), seed=3
    )
    y -= tf.reduce_mean(y, -1, keepdims=True)
    return y + dense(tf.tanh(dense(y, 8)))


def rows_of_products(graph_def, x):
    names = [f"{node.name}:0" for node in graph_def.node if node.op.endswith("MatMul")]
    with session_for(graph_def) as session:
        return sorted(len(value) for value in session.run(names, {"x:0": x}))


@pytest.mark.parametrize(
    ("take", "length"),
    [
        (lambda y: y[:, -1], None),
        (lambda y: y[:, 0, :], 5),
        (lambda y: y[:, -1:], 5),
        (lambda y: y[:, :1], 5),
    ],
)
def test_the_last_block_is_computed_for_one_position(take, length):
    shape = (None, length, 4)
    before = of_x(lambda x: take(block(x)), shape)
    tidy = "repeat(share_sizes fold_constants merge_duplicates prune)"
    after = rewrite(before, f"{tidy} push_slices prune", outputs=["y"], verify="require").model
    # A mask of open sizes might broadcast, so the queries are then computed for all.
    assert rows_of_products(after, normal(3, 5, 4)) == [3, 3, 3, 3 if length else 15, 15, 15]
    for sizes in ((3, 5), (1, shape[1] or 1), (0, 5)):
        x = normal(*sizes, 4)
        np.testing.assert_allclose(run(after, "y:0", x=x), run(before, "y:0", x=x), atol=1e-4)


@pytest.mark.may_not_fire
@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.nn.softmax(dense(x), 1)[:, -1],
        lambda x: ((y := dense(x)) - tf.reduce_mean(y, 1, keepdims=True))[:, 0],
        lambda x: (y := dense(x))[:, -1] + y[:, 0],
        lambda x: dense(x)[:, 2],
    ],
)
def test_work_that_needs_the_other_positions_keeps_them(function):
    before, x = of_x(function, (None, 5, 4)), normal(3, 5, 4)
    after = rewrite(before, "serving", outputs=["y"]).model
    assert rows_of_products(after, x) == [15]
    np.testing.assert_allclose(run(after, "y:0", x=x), run(before, "y:0", x=x), atol=1e-5)


@pytest.mark.may_not_fire
def test_a_range_of_an_open_length_may_be_empty():
    after = rewrite(
        of_x(lambda x: dense(x)[:, -1:], (None, None, 4)), "serving", outputs=["y"]
    ).model
    assert run(after, "y:0", x=normal(3, 0, 4)).shape == (3, 0, 4)


def test_a_tied_vocabulary_is_one_product_of_the_last_position():
    def function(x):
        table = weights(50, 4)
        return tf.matmul(x + tf.gather(table, [1]), tf.stack([table]), transpose_b=True)[:, -1]

    before, x = of_x(function, (None, None, 4)), normal(3, 5, 4)
    after = rewrite(before, "fold_transposes share_sizes push_slices prune", outputs=["y"]).model
    assert rows_of_products(after, x) == [3]
    np.testing.assert_allclose(run(after, "y:0", x=x), run(before, "y:0", x=x), atol=1e-5)


@pytest.mark.parametrize(
    ("take", "is_operand"),
    [
        (lambda y: y[:, :4], True),
        (lambda y: y[..., -2:], True),
        (lambda y: y[:, 3:], False),
        (lambda y: y[:4], False),
        (lambda y: y[:, :4:2], False),
    ],
)
@pytest.mark.may_not_fire
def test_a_slice_of_a_concatenation(take, is_operand):
    before = of_x(lambda x: take(tf.concat([tf.sin(x), x @ weights(4, 2)], 1)))
    after, x = applied(before, "push_slices").model, normal(5, 4)
    assert ("ConcatV2" not in ops(after)) == is_operand
    np.testing.assert_array_equal(run(after, "y:0", x=x), run(before, "y:0", x=x))


def test_equal_parts_become_a_split_and_unequal_ones_stay():
    before = of_x(lambda x: tf.sin(x[:, 2:]) * x[:, :2] + tf.cos(x)[:, :1] * tf.cos(x)[:, 1:3])
    result, x = applied(before, "merge_duplicates push_slices"), normal(5, 4)
    assert (changes(result)["slices joined into splits"], ops(result.model)["StridedSlice"]) == (
        2,
        2,
    )
    np.testing.assert_array_equal(run(result.model, "y:0", x=x), run(before, "y:0", x=x))
