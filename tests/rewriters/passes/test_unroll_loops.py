import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import all_nodes, normal, run, v1, weights
from tests.support.passes import changes
from tests.support.recurrent import (
    assert_same_on,
    gru,
    in_bodies,
    joined,
    loop_graph,
    optimized,
    recur,
    simple,
    variables_of,
)


def cell(x, h):
    return (tf.tanh(x + h @ weights(3, 3)),)


cell.sizes = (3,)


def layer(x):
    return joined(recur(cell, x))


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_short_loop_becomes_its_iterations(steps):
    before = loop_graph(lambda x: recur(simple(), x, steps=steps)[1], (4, None, 3))
    after = optimized(before, "unroll_loops").model
    assert variables_of(after) == []
    assert_same_on(before, after, (4, 2))


def test_any_number_of_steps_gives_the_same_bits():
    before = loop_graph(layer)
    after = optimized(before, "unroll_loops", verify="require").model
    assert in_bodies(after)["Tanh"] == 8 + 1
    for steps in (1, 7, 8, 9, 16, 23):
        x = normal(steps, 2, 3)
        np.testing.assert_array_equal(run(after, "y:0", x=x), run(before, "y:0", x=x))


@pytest.mark.parametrize(("steps", "loops"), [(12, 1), (11, 2)])
def test_a_count_that_divides_needs_no_second_loop(steps, loops):
    before = loop_graph(layer, (steps, None, 3))
    after = optimized(before, "unroll_loops").model
    assert len(variables_of(after)) == loops
    assert_same_on(before, after, (steps, 2))


def test_a_loop_that_counts_down():
    def function(x):
        last = tf.shape(x)[0] - 1
        return v1.while_loop(
            lambda t, _: t >= 0, lambda t, h: (t - 1, tf.sin(h + x[t])), [last, tf.ones([2, 3])]
        )[1]

    before = loop_graph(function, (None, 2, 3))
    assert_same_on(before, optimized(before, "unroll_loops").model, (0, 2), (8, 2), (19, 2))


def test_a_second_run_finds_nothing_to_do():
    result = optimized(loop_graph(layer), "unroll_loops unroll_loops")
    assert changes(result)["loops partly unrolled"] == 1


@pytest.mark.may_not_fire
def test_no_loop_grows_where_the_model_would_start_later():
    assert (
        in_bodies(optimized(loop_graph(layer), "unroll_loops(keep_start=true)").model)["Tanh"] == 1
    )


def test_the_two_loops_share_their_weights():
    before = loop_graph(lambda x: recur(gru(3, 64), x)[1])
    result = optimized(before, "batch_across_time prune unroll_loops")
    assert changes(result)["loops partly unrolled"] == 1
    assert sum(node.ByteSize() > 40_000 for node in all_nodes(result.model)) == 1
    assert_same_on(before, result.model)
