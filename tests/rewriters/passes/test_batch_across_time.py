import numpy as np
import pytest
import tensorflow as tf

from graphwright_rewriters.graph.walk import ancestors
from tests.support.graphs import declined, ops, v1, weights
from tests.support.passes import changes, opened
from tests.support.recurrent import (
    STYLES,
    assert_same_on,
    gru,
    in_bodies,
    joined,
    loop_graph,
    lstm,
    optimized,
    recur,
    simple,
    variables_of,
)

PASSES = "repeat(batch_across_time simplify_loops remove_identities fold_constants prune)"


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("make", [simple, gru, lstm, lambda: lstm(spelling="joined")])
def test_only_the_product_of_the_state_stays(make, style):
    before = loop_graph(lambda x: joined(recur(make(), x)), style=style)
    after = optimized(before, PASSES, verify="require").model
    assert in_bodies(after)["MatMul"] == 1
    assert in_bodies(after)["BiasAdd"] == (make is gru)
    assert_same_on(before, after)


def by_example(x, read):
    rows = tf.transpose(x, [1, 0, 2])
    return {"read": lambda t: read(rows, t)}


@pytest.mark.parametrize(
    "options",
    [
        lambda x: {"read": lambda t: x[t]},
        lambda x: by_example(x, lambda rows, t: rows[:, t]),
        lambda x: by_example(x, lambda rows, t: tf.gather(rows, t, axis=1)),
        lambda x: {"steps": tf.shape(x)[0] // 2},
    ],
)
def test_other_ways_to_scan_and_fewer_steps_than_rows(options):
    before = loop_graph(lambda x: recur(simple(), x, **options(x))[1])
    after = optimized(before, PASSES).model
    assert in_bodies(after)["MatMul"] == 1
    assert_same_on(before, after, (0, 2), (1, 2), (7, 3), (4, 0))


def test_a_loop_that_counts_down():
    def function(x):
        return tf.scan(lambda h, row: tf.tanh(h + row @ weights(3, 3)), x, reverse=True)

    before = loop_graph(function)
    after = optimized(before, PASSES).model
    assert "MatMul" not in in_bodies(after)
    assert_same_on(before, after)


@pytest.mark.parametrize("style", STYLES)
def test_a_product_that_is_only_stacked_moves_after_the_loop(style):
    def function(x):
        return recur(simple(), x, emit=lambda h: tf.nn.softmax(h @ weights(4, 6) + weights(6)))[0]

    before = loop_graph(function, style=style)
    result = optimized(before, PASSES)
    assert changes(result)["products moved after loops"] == 1
    assert (in_bodies(result.model)["MatMul"], in_bodies(result.model)["Softmax"]) == (1, 0)
    assert_same_on(before, result.model)


def test_rows_that_no_step_wrote_stay_zeros():
    def function(x):
        def step(t, rows):
            return t + 1, rows.write(t, tf.cos(x[t] @ weights(3, 2)))

        rows = tf.TensorArray(tf.float32, tf.shape(x)[0], element_shape=[2, 2])
        return v1.while_loop(lambda t, _: t < tf.shape(x)[0] - 2, step, [0, rows])[1].stack()

    before = loop_graph(function, (None, 2, 3))
    after = optimized(before, PASSES).model
    assert variables_of(after) == []
    assert_same_on(before, after, (0, 2), (1, 2), (5, 2))


MAPPED = {
    "dense": lambda r: tf.nn.relu(tf.nn.bias_add(r @ weights(3, 5), weights(5))),
    "norm": lambda r: r / tf.sqrt(tf.reduce_sum(tf.square(r), -1, keepdims=True)),
    "ranks": lambda r: r * tf.reduce_max(r) - tf.reduce_mean(r, 0),
    "gram": lambda r: tf.matmul(r, r, transpose_a=True),
    "left": lambda r: weights(5, 4) @ r,
    "boxes": lambda r: tf.stack(tf.unstack(r, axis=1)[::-1], -1) + tf.concat([r[1:], r[:1]], 0),
    "lookup": lambda r: tf.gather(weights(3, 2), tf.argmax(r, 1)),
    "slices": lambda r: r[..., None, ::-1][-1] + tf.transpose(tf.reshape(r, [3, 4]))[0],
    "image": lambda r: tf.nn.conv2d(r[None, ..., None], weights(2, 2, 1, 3), 1, "SAME")[0],
    "nested": lambda r: tf.map_fn(lambda row: tf.cumsum(row) * 2, r),
}


@pytest.mark.parametrize("name", MAPPED)
def test_a_map_becomes_its_batched_form(name):
    before = loop_graph(lambda x: tf.map_fn(MAPPED[name], x), (None, 4, 3))
    after = optimized(before, PASSES).model
    assert variables_of(after) == []
    assert_same_on(before, after, (0, 4), (1, 4), (6, 4))


@pytest.mark.may_not_fire
def test_a_map_that_saves_memory_stays():
    def function(x):
        points = weights(4000, 3)
        return tf.map_fn(lambda r: tf.reduce_min(tf.reduce_sum(tf.square(r - points), 1)), x)

    after = optimized(loop_graph(function, (None, 1, 3)), PASSES).model
    assert "Sub" in in_bodies(after)


@pytest.mark.may_not_fire
def test_sizes_that_may_not_fit_do_not_fail_a_loop_that_runs_no_times():
    def function(x):
        def step(t, total):
            return t + 1, total + tf.reduce_sum((x[t] + other[t]) @ weights(3, 3))

        other = x[:, 1:]
        return v1.while_loop(lambda t, _: t < tf.shape(x)[0], step, [0, 0.0])[1]

    before = loop_graph(function)
    assert_same_on(before, optimized(before, PASSES).model, (0, 4), (3, 2))


def test_a_backward_loop_gets_its_products_of_popped_values_beforehand():
    def function(x):
        def step(t, rows, h):
            rows, row = tf.raw_ops.TensorListPopBack(
                input_handle=rows, element_shape=[2, 3], element_dtype=tf.float32
            )
            return t + 1, rows, tf.tanh(h + row @ weights(3, 3))

        rows = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[2, 3])
        return v1.while_loop(
            lambda t, *_: t < tf.shape(x)[0] - 1, step, [0, rows, tf.zeros([2, 3])]
        )[2]

    before = loop_graph(function, (None, 2, 3))
    after = optimized(before, PASSES).model
    assert not in_bodies(after).keys() & {"MatMul", "TensorListPopBack"}
    assert_same_on(before, after, (0, 2), (1, 2), (5, 2))


def test_a_loop_that_may_end_early_is_left():
    before = loop_graph(lambda x: recur(simple(), x, goes_on=lambda h: h[0, 0] > 0)[1])
    result = optimized(before, PASSES)
    assert "trip count is not known" in declined(result)["while"]
    assert ops(result.model)["MatMul"] == in_bodies(result.model)["MatMul"] == 2


def test_a_slice_to_the_largest_int64():
    def work(row):
        return tf.strided_slice(row, *np.int64([[1], [2**63 - 1], [1]])) * 2

    before = loop_graph(lambda x: tf.map_fn(work, x), (None, 4, 3))
    after = optimized(before, PASSES).model
    assert variables_of(after) == []
    assert_same_on(before, after, (3, 4))


def test_a_variable_is_read_before_the_write_that_waits_for_the_loop():
    def function(x):
        variable = v1.Variable(np.ones(9, np.float32), use_resource=True)
        with tf.control_dependencies([variable.assign(tf.range(9.0))]):
            y = tf.map_fn(lambda row: row @ tf.reshape(variable, [3, 3]), tf.identity(x))
        [loop] = (op for op in y.graph.get_operations() if op.type == "While")
        with (
            tf.control_dependencies([loop]),
            tf.control_dependencies([variable.assign_add(tf.ones(9))]),
        ):
            return tf.identity(y)

    before = loop_graph(function, (3, 2, 3))
    after = optimized(before, PASSES).model
    main = opened(after, outputs=["y"]).main
    [write] = main.with_op("AssignAddVariableOp")
    [read] = (node for node in main.with_op("ReadVariableOp") if node.name.endswith("hoisted"))
    assert read in ancestors([write])
    assert_same_on(before, after, (3, 2))
