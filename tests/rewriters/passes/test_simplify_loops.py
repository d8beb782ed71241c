import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import declined, normal, of_x, ops, rewrite, run, v1, weights
from tests.support.passes import changes
from tests.support.recurrent import (
    STYLES,
    assert_same_on,
    in_bodies,
    joined,
    loop_graph,
    lstm,
    optimized,
    recur,
    simple,
    variables_of,
)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("read", [lambda y, h: h, lambda y, h: y[-1]])
def test_a_layer_whose_last_output_is_read_keeps_no_list(style, read):
    before = loop_graph(lambda x: read(*recur(simple(), x)), style=style)
    after = optimized(before, "", verify="require").model
    assert not [op for op in ops(after) if "List" in op or "Array" in op]
    assert max(variables_of(after)) <= 4  # The counter, its limit, the input and the state.
    assert_same_on(before, after)


def test_a_list_of_one_element_still_gives_zeros_after_no_iteration():
    def function(x):
        def step(t, last, h):
            return t + 1, last.write(0, h := h + x[t]), h

        last = tf.TensorArray(tf.float32, 1, element_shape=[2, 3])
        return v1.while_loop(lambda t, *_: t < tf.shape(x)[0], step, [0, last, tf.ones([2, 3])])[
            1
        ].stack()

    before = loop_graph(function, (None, 2, 3))
    after = optimized(before, "").model
    assert "TensorListSetItem" not in ops(after)
    assert_same_on(before, after, (0, 2), (3, 2))
    assert not run(after, "y:0", x=normal(0, 2, 3)).any()


def test_a_loop_that_only_counts_goes():
    def function(x):
        count = v1.while_loop(lambda t, _: t < tf.shape(x)[0], lambda t, y: (t + 1, y * 2), [2, x])[
            0
        ]
        return tf.cast(count, tf.float32)

    before = loop_graph(function)
    after = optimized(before, "").model
    assert variables_of(after) == []
    assert_same_on(before, after, (0, 1), (5, 1))


def test_a_check_of_an_unused_variable_still_runs():
    @tf.function(autograph=False)
    def function(x):
        def step(t, y, unused):
            with tf.control_dependencies([tf.debugging.assert_less(t, 3, message="too long")]):
                unused = tf.identity(unused) + 1
            return t + 1, y * 2, unused

        return v1.while_loop(lambda t, *_: t < tf.shape(x)[0], step, [0, x, 0])[1]

    after = rewrite(loop_graph(function), "serving", outputs=["y"]).model
    np.testing.assert_array_equal(run(after, "y:0", x=np.ones((2, 1, 3))), np.full((2, 1, 3), 4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="too long"):
        run(after, "y:0", x=normal(5, 1, 3))


AFTER_A_CHECK = {
    "cell": lambda x: recur(lstm(), x)[0],
    "last state": lambda x: recur(simple(), x)[1],
    "map": lambda x: tf.map_fn(tf.sin, x),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", AFTER_A_CHECK)
def test_what_takes_the_place_of_a_loop_waits_for_what_its_inputs_did(name, style):
    def function(x):
        with tf.control_dependencies([tf.debugging.assert_less(x[0, 0, 0], 9.0, message="large")]):
            return AFTER_A_CHECK[name](x)

    before = loop_graph(function, (3, 2, 3), style)
    after = rewrite(before, "serving unroll_loops prune", outputs=["y"]).model
    assert variables_of(after) == []
    assert_same_on(before, after, (3, 2))
    for graph in (before, after):
        with pytest.raises(tf.errors.InvalidArgumentError, match="large"):
            run(graph, "y:0", x=np.full((3, 2, 3), 10))


def test_variables_that_start_apart_or_step_apart_are_not_merged():
    def function(x):
        def step(t, u, v, a, b):
            return t + 1, u + 1, v + 2, (same := tf.sin(a + 2 * b)), same

        last = v1.while_loop(lambda t, *_: t < tf.shape(x)[0], step, [0, 1, 0, x, -x])
        return joined([tf.cast(tf.stack(last[:3]), tf.float32), *last[3:]])

    before = loop_graph(function)
    assert_same_on(before, optimized(before, "").model, (0, 2), (1, 2), (3, 2))


def test_a_scale_is_folded_into_weights_that_the_loop_was_given():
    def function(x):
        w, scale = weights(3, 3), weights(3)
        return v1.while_loop(
            lambda t, _: t < 20, lambda t, h: (t + 1, tf.tanh(h @ w * scale)), [0, x[0]]
        )[1]

    before = loop_graph(function)
    after = optimized(before, "fold_affine").model
    assert "Mul" not in in_bodies(after)
    assert_same_on(before, after)


@pytest.mark.may_not_fire
def test_a_constant_that_only_starts_a_variable_is_not_folded():
    def function(x):
        def step(t, y, w):
            return t + 1, y * tf.square(w), -w / 2

        return v1.while_loop(lambda t, *_: t < 3, step, [0, x, weights(3)])[1]

    before = loop_graph(function)
    assert_same_on(before, rewrite(before, "serving", outputs=["y"]).model)


def test_a_layer_that_is_called_twice_gets_two_loops_of_its_own():
    layer = tf.function(lambda x: recur(lstm(), x)[1], autograph=False)
    before = loop_graph(lambda x: layer(x) - layer(tf.tanh(x)), (5, 2, 3))
    result = rewrite(before, "serving", outputs=["y"], verify="require")
    assert changes(result)["LSTM loops fused"] == 2
    assert_same_on(before, result.model, (5, 2))


def test_a_loop_whose_outputs_callers_name_keeps_them():
    before = loop_graph(lambda x: recur(simple(), x)[1])
    result = rewrite(before, "simplify_loops", outputs=["while:4"])
    assert "callers name it" in declined(result)["while"]


@pytest.mark.parametrize(
    ("start", "limit", "last"), [(0, 2**31 - 1, 3), (-1, 2**31 - 1, 2), (5, -(2**31), 5)]
)
def test_a_trip_count_does_not_overflow(start, limit, last):
    def function(x):
        return v1.while_loop(lambda i: i <= x, lambda i: i + 1, [start], maximum_iterations=3)

    after = optimized(of_x(function, (), tf.int32), "").model
    assert variables_of(after) == []
    assert run(after, "y:0", x=limit) == last
