"""Patterns on which TensorFlow's own optimizers abort, or give no result, as they load a graph."""

import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import of_x, rewrite, weights


def changes(function, shape, pipeline):
    result = rewrite(of_x(function, shape), pipeline, outputs="y", verify="require")
    return [change.name for run in result.report.passes for change in run.changes]


def test_a_convolution_with_three_scales_is_guarded():
    def function(x):
        y = tf.nn.conv2d(tf.ensure_shape(x, x.shape), weights(2, 2, 2, 2), 1, "SAME")
        return y * weights(2) * weights(2, seed=1) * weights()

    assert changes(function, (None, 4, None, 2), "guard_fusions") == ["constants guarded"]


def test_a_resolved_branch_that_stays_a_call_clashes_with_no_name():
    @tf.function(autograph=False)
    def function(x):
        return tf.cond(tf.constant(True), lambda: tf.tanh(x), lambda: -x)

    assert changes(function, (None, 4), "resolve_branches") == ["conditionals resolved"]


def test_a_sum_that_holds_a_loops_argument_twice_is_guarded():
    def body(x):
        shifted = x + tf.reduce_max(x, 0)
        return shifted + shifted

    assert changes(PLACES["While"](body), (3, 4), "guard_fusions") == ["sums guarded"]
