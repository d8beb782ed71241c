import numpy as np
import pytest
import tensorflow as tf

from tests.folding import ops
from tests.graphs import declined, of_x, rewrite, run, v1, write_checkpoint

X = np.zeros((1, 4))


def noise(seed):
    return tf.function(lambda x: x + tf.random.normal([4], seed=seed), autograph=False)


def twice(function):
    return lambda x: function(function(x))


def called(function):
    return tf.function(lambda x: function(x), autograph=False)


@pytest.mark.parametrize("around", [twice, lambda f: twice(called(f)), lambda f: called(twice(f))])
def test_a_seeded_function_that_is_called_twice_keeps_its_draws(around):
    graph = of_x(around(noise(1)))
    result = rewrite(graph, "inference", outputs="y", verify="require")
    assert "draws from a seed" in str(declined(result))
    np.testing.assert_array_equal(run(result.model, "y:0", x=X), run(graph, "y:0", x=X))


def test_other_functions_that_draw_are_inlined():
    once, unseeded = noise(1), noise(None)
    result = rewrite(of_x(lambda x: once(unseeded(unseeded(x)))), "inference", outputs="y")
    assert not result.model.library.function
    assert ops(result.model)["RandomStandardNormal"] == 3


@pytest.mark.parametrize("pool", [tf.nn.fractional_max_pool, tf.nn.fractional_avg_pool])
def test_fractional_pools_are_neither_folded_nor_merged(pool):
    def function(x):
        image = tf.constant(np.arange(81.0, dtype=np.float32).reshape(1, 9, 9, 1))
        return x + sum(pool(image, [1, 1.5, 1.5, 1])[0] for _ in range(2))

    result = rewrite(of_x(function, (1, 6, 6, 1)), "inference", outputs="y", verify="require")
    assert [n for op, n in ops(result.model).items() if op.startswith("Fractional")] == [2]


def test_a_frozen_graph_that_draws_and_writes_is_verified(tmp_path):
    graph = of_x(lambda x: noise(1)(x) + v1.Variable(0.0, name="calls").assign_add(1))
    write_checkpoint(tmp_path / "m", {"calls": 2.0})
    result = rewrite(graph, "freeze", outputs="y", checkpoint=tmp_path / "m", verify="require")
    assert "graphwright_init" in result.report.warnings[0]
