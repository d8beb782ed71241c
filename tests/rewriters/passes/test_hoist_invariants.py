import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import (
    build,
    normal,
    ops,
    placeholder,
    rewrite,
    run,
    session_for,
    v1,
    weights,
)
from tests.support.passes import changes
from tests.support.recurrent import STYLES, assert_same_on, in_bodies, loop_graph, optimized


def repeated(step, start, count):
    return v1.while_loop(lambda t, _: t < count, lambda t, h: (t + 1, step(h)), [0, start])[1]


def attending(x, count):
    """Its keys need a first row."""

    def step(h):
        keys = tf.transpose(x[0] @ weights(3, 3))
        return tf.ensure_shape(tf.nn.softmax(h @ keys) @ x[0], [1, 3])

    return repeated(step, tf.ones([1, 3]), count)


@pytest.mark.parametrize("style", STYLES)
def test_a_loop_that_runs_no_times_does_not_fail_for_what_was_hoisted(style):
    before = loop_graph(lambda x: attending(x, tf.shape(x)[0]), style=style)
    after = optimized(before, "hoist_invariants", verify="require").model
    assert in_bodies(after)["MatMul"] == 2
    assert not in_bodies(after).keys() & {"Transpose", "StridedSlice"}
    assert_same_on(before, after, (0, 2), (1, 1), (4, 5))


def test_a_loop_that_runs_no_times_does_not_pay_for_it():
    before = loop_graph(lambda x: attending(x, tf.shape(x)[0] - 1))
    after = optimized(before, "hoist_invariants").model
    counts = []
    for steps in (1, 2):
        metadata, options = v1.RunMetadata(), v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
        with session_for(after) as session:
            session.run("y:0", {"x:0": normal(steps, 2, 3)}, options, metadata)
        ran = (node for device in metadata.step_stats.dev_stats for node in device.node_stats)
        counts.append(sum("MatMul(" in node.timeline_label for node in ran))
    assert counts == [0, 3]


def test_a_loop_that_is_sure_to_run_needs_no_branch():
    before = loop_graph(lambda x: attending(x, 3))
    after = optimized(before, "hoist_invariants").model
    assert "StatelessIf" not in ops(after)
    assert "Transpose" not in in_bodies(after)
    assert_same_on(before, after, (1, 1), (4, 5))


def test_an_invariant_of_both_loops_leaves_both():
    def function(x):
        return repeated(lambda h: repeated(lambda g: g * tf.cos(x), h, 2) + 1, x, 3)

    before = loop_graph(function)
    after = optimized(before, "repeat(hoist_invariants simplify_loops)").model
    assert "Cos" not in in_bodies(after)
    assert_same_on(before, after)


@pytest.mark.may_not_fire
def test_draws_stay_and_so_does_what_waits_for_a_check():
    def function(x):
        def step(h):
            with tf.control_dependencies([tf.debugging.assert_positive(h)]):
                waiting = tf.cos(x)
            return h + tf.exp(tf.random.uniform([])) + waiting

        return repeated(step, x, 3)

    after = optimized(loop_graph(function), "hoist_invariants").model
    assert {"Cos", "Exp"} <= in_bodies(after).keys()


@pytest.mark.parametrize("writes", [False, pytest.param(True, marks=pytest.mark.may_not_fire)])
def test_a_variable_is_read_early_only_if_the_loop_does_not_write_it(writes):
    def make():
        variable = v1.Variable(np.ones(3, np.float32), use_resource=True)

        def step(h):
            with tf.control_dependencies(
                [variable.assign_add([1, 1, 1])] * writes if writes else []
            ):
                return h + tf.square(variable.read_value())

        with tf.control_dependencies([variable.assign([2, 3, 4])]):
            tf.identity(repeated(step, tf.identity(placeholder(shape=[3])), 2), "y")

    result = rewrite(build(make), "hoist_invariants prune", outputs=["y"])
    assert changes(result)["values hoisted"] == (not writes)
    expected = [25, 41, 61] if writes else [8, 18, 32]
    np.testing.assert_array_equal(run(result.model, "y:0", x=np.zeros(3)), expected)
