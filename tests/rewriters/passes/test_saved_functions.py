"""A SavedModel that keeps its objects has callers that its graph does not show."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import rewrite

X = [1.0, 3.0]


def changes(result, name):
    steps = (step for step in result.report.passes if step.name == name)
    return {change.name: change.count for step in steps for change in step.changes}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def traced(body, *dtypes):
        specs = [tf.TensorSpec([2]), *(tf.TensorSpec([], dtype) for dtype in dtypes)]
        return tf.function(body, specs, autograph=False)

    def choice(step):
        return traced(lambda x, flag: tf.cond(flag, lambda: x + step, lambda: x * step), tf.bool)

    @tf.custom_gradient
    def doubled(x):
        return x * 2, lambda gradient: gradient * 5

    module, shared, private = tf.Module(), choice(20), choice(30)
    module.offered = choice(10)
    module.other = traced(lambda x: shared(x, False))
    module.trainable = traced(lambda x: doubled(x) + tf.stop_gradient(x * x))
    serve = traced(lambda x: module.offered(x, True) + shared(x, True) + private(x, True))
    folder = tmp_path_factory.mktemp("saved")
    tf.saved_model.save(module, str(folder), signatures=serve)
    return folder


def test_function_is_specialised_only_for_all_its_callers(saved, tmp_path):
    result = rewrite(saved, "resolve_branches prune", output=tmp_path / "result")
    assert changes(result, "resolve_branches") == {"conditionals resolved": 1}
    loaded = tf.saved_model.load(str(tmp_path / "result"))
    np.testing.assert_equal(loaded.offered(X, False).numpy(), [10, 30])
    np.testing.assert_equal(loaded.other(X).numpy(), [20, 60])
    [served] = loaded.signatures["serving_default"](tf.constant(X)).values()
    np.testing.assert_equal(served.numpy(), [63, 69])


def test_saved_function_keeps_its_gradient(saved, tmp_path):
    result = rewrite(saved, "inline_functions remove_identities prune", output=tmp_path / "result")
    assert changes(result, "remove_identities")["nodes removed"]
    loaded, x = tf.saved_model.load(str(tmp_path / "result")), tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loaded.trainable(x)
    np.testing.assert_equal(tape.gradient(y, x).numpy(), [5, 5])
