"""A weight with many readers is not copied for each."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import declined, of_x, ops, rewrite, run, weights

WIDTH, READERS = 64, 40
X = np.random.default_rng(0).normal(size=(2, WIDTH))

STEPS = {
    "scale after": lambda y, w, n: y @ w * weights(WIDTH, seed=n),
    "scale before": lambda y, w, n: (y * weights(WIDTH, seed=n)) @ w,
    "scale before a rectifier": lambda y, w, n: tf.nn.relu(y * abs(weights(WIDTH, seed=n))) @ w,
    "scaled weights": lambda y, w, n: y @ (w * (1 + n / 99)),
    "transposed reader": lambda y, w, n: tf.matmul(y, w, transpose_b=True),
    "sliced weights": lambda y, w, n: y @ tf.concat([w[n:], w[:n]], 0),
    "side by side": lambda y, w, n: tf.sin(y @ w) + tf.cos(y @ weights(WIDTH, 1, seed=n)),
}


def unrolled(step):
    def function(y):
        shared = tf.constant(np.random.default_rng(1).normal(size=(WIDTH, WIDTH)) / 16, tf.float32)
        for number in range(READERS):
            y = tf.tanh(step(y, shared, number))
        return y

    return of_x(function, (None, WIDTH))


def assert_small_and_right(graph, result, **feeds):
    assert result.model.ByteSize() < 1.5 * graph.ByteSize()
    got, wanted = (run(g, "y:0", x=X, **feeds) for g in (result.model, graph))
    np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("preset", ["inference", "serving"])
@pytest.mark.may_not_fire
def test_a_model_grows_little(step, preset):
    graph = unrolled(STEPS[step])
    assert_small_and_right(graph, rewrite(graph, preset, outputs="y"))


def test_the_report_says_why_a_scale_stays():
    result = rewrite(unrolled(STEPS["scale after"]), "fold_affine", outputs="y")
    assert set(declined(result).values()) == {"the weights are shared, and too large to copy"}


def test_readers_that_scale_alike_share_the_scaled_weights():
    graph = unrolled(lambda y, w, n: y @ w * weights(WIDTH))
    result = rewrite(graph, "inference", outputs="y")
    assert ops(result.model) == {"MatMul": READERS, "Tanh": READERS}
    assert_small_and_right(graph, result)


def calls(wrap):
    def function(y):
        layer = tf.function(lambda v: tf.tanh(v @ weights(WIDTH, WIDTH) / 16), autograph=False)
        for _ in range(8):
            y = wrap(layer, y)
        return y

    return of_x(function, (None, WIDTH))


def test_inlined_calls_share_the_weights_of_their_function():
    graph = calls(lambda layer, y: layer(y))
    result = rewrite(graph, "inference", outputs="y")
    assert not result.model.library.function
    assert_small_and_right(graph, result)


def test_a_function_stays_where_each_branch_would_get_its_weights():
    graph = calls(lambda layer, y: tf.cond(y[0, 0] < 9, lambda: layer(y), lambda: y))
    result = rewrite(graph, "inference", outputs="y")
    assert "its function holds weights" in str(declined(result))
    assert_small_and_right(graph, result)


def test_a_reader_whose_input_was_folded_keeps_its_own_weights():
    def function(x):
        shared, scale = weights(4, 4), weights(4)
        return tf.tanh(x @ shared * scale) * weights(4, seed=1) @ shared * scale

    graph = of_x(function)
    result = rewrite(graph, "fold_affine prune", outputs="y")
    assert ops(result.model) == {"MatMul": 2, "Tanh": 1}
    got, wanted = (run(g, "y:0", x=X[:, :4]) for g in (result.model, graph))
    np.testing.assert_allclose(got, wanted, atol=1e-5)
