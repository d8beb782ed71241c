import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.support.graphs import all_nodes, applied, normal, of_x, ops, rewrite, run, v1
from tests.support.recurrent import in_bodies


@pytest.mark.parametrize("start", [[0, 0], [2, 1], [-3, 0], [9, 9]])
def test_a_window_is_kept_within_bounds_as_xla_keeps_it(start):
    before = of_x(lambda x: xla.dynamic_update_slice(x, -x[:2, :3], start) + x)
    after, x = applied(before, "update_in_place").model, normal(5, 4)
    assert "XlaDynamicUpdateSlice" not in ops(after)
    np.testing.assert_array_equal(run(after, "y:0", x=x), run(before, "y:0", x=x))


def test_a_cache_is_written_after_it_is_read_and_is_not_put_together_for_that():
    def function(x):
        def step(t, cache, row):
            keys, values = (tf.concat([part, row], 0) for part in tf.unstack(cache))
            longer = tf.stack([keys, values])
            cache = xla.dynamic_update_slice(longer[:, :-1], longer[:, -1:], [0, t, 0])
            return t + 1, cache, tf.reduce_sum(keys * tf.sin(values), 0, keepdims=True)

        return v1.while_loop(lambda t, *_: t < 20, step, [0, x, x[0, :1]])[1]

    before, x = of_x(function, (2, 20, 4)), normal(2, 20, 4)
    after = rewrite(before, "serving", outputs=["y"], verify="require").model
    assert "StridedSlice" not in in_bodies(after)
    [update] = (node for node in all_nodes(after) if node.op == "TensorStridedSliceUpdate")
    assert sum(name.startswith("^concat") for name in update.input) == 2
    np.testing.assert_array_equal(run(after, "y:0", x=x), run(before, "y:0", x=x))
