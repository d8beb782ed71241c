"""Short pipelines leave patterns that the presets fold away, and on which TensorFlow aborts."""

import tensorflow as tf

from tests.folding import weights
from tests.graphs import of_x, rewrite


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
