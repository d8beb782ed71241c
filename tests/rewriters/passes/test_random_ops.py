import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import declined, of_x, ops, rewrite, run, v1, write_checkpoint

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


def test_a_constant_branch_that_calls_a_seeded_function_twice_keeps_its_draws():
    noisy = twice(noise(1))
    graph = of_x(lambda x: tf.cond(tf.constant(2) > 1, lambda: noisy(x), lambda: x))
    result = rewrite(graph, "inference", outputs="y")
    assert "its branch draws from a seed" in str(declined(result))
    np.testing.assert_array_equal(run(result.model, "y:0", x=X), run(graph, "y:0", x=X))


@pytest.mark.parametrize("variables", [1, 2])
def test_frozen_arguments_do_not_restart_a_seeded_stream(tmp_path, variables):
    @tf.function(autograph=False)
    def noisy(x, gain):
        return tf.cond(tf.size(x) > 0, lambda: x * gain + tf.random.normal([4], seed=1), lambda: x)

    def function(x):
        gains = [tf.identity(v1.Variable(1.0, name=f"v{n}")) for n in range(variables)]
        return noisy(noisy(x, gains[0]), gains[-1])

    graph, pipeline = of_x(function), "inference clone_constants guard_fusions"
    write_checkpoint(tmp_path / "m", {f"v{n}": 1.0 for n in range(variables)})
    result = rewrite(graph, pipeline, outputs="y", checkpoint=tmp_path / "m")
    assert "VarHandleOp" not in ops(result.model)
    answers = []
    for graph_def in (graph, result.model):
        with v1.Session(graph=tf.Graph()) as session:
            tf.import_graph_def(graph_def, name="")
            session.run([node.name for node in graph_def.node if node.op == "AssignVariableOp"])
            answers.append(session.run("y:0", {"x:0": X}))
    np.testing.assert_array_equal(*answers)


def test_other_functions_that_draw_are_inlined():
    once, unseeded = noise(1), noise(None)
    result = rewrite(of_x(lambda x: once(unseeded(unseeded(x)))), "inference", outputs="y")
    assert not result.model.library.function
    assert ops(result.model)["RandomStandardNormal"] == 3


@pytest.mark.parametrize("pool", [tf.nn.fractional_max_pool, tf.nn.fractional_avg_pool])
@pytest.mark.may_not_fire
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
