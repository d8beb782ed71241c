import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import keras_models
from tests.support.control_flow import PLACES
from tests.support.graphs import of_x, ops, rewrite, run, weights
from tests.support.transformer_layers import OPEN, assert_alike_at_any_size, layer_norm

PIPELINE = "remove_identities merge_duplicates shorten_norms prune"
SHORT = {"Mean": 2, "Sub": 1, "Square": 1, "AddV2": 1, "Rsqrt": 1, "Mul": 2, "BiasAdd": 1}


def shortened(function, shape=OPEN, pipeline=PIPELINE):
    before = of_x(function, shape)
    result = rewrite(before, f"{pipeline} guard_fusions", outputs=["y"], verify="require")
    assert_alike_at_any_size(before, result.model, shape)
    return result.model


@pytest.mark.parametrize("epsilon", [1e-12, 1e-3])
def test_the_mean_is_subtracted_once(epsilon):
    assert ops(shortened(lambda x: layer_norm(x, epsilon))) == SHORT


def test_todays_moments_come_to_the_same_ops():
    def norm(x):
        moments = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(x, *moments, weights(8), weights(8, seed=1), 1e-12)

    assert ops(shortened(norm, pipeline="serving")) == SHORT


def test_a_norm_with_its_own_variance_keeps_it():
    def norm(x):
        mean = tf.reduce_mean(x, -1, True)
        variance = tf.maximum(tf.reduce_mean(tf.square(x), -1, True) - tf.square(mean), 0.0)
        scale = tf.math.rsqrt(variance + 1e-3) * weights(8)
        return x * scale + (-mean * scale + weights(8, seed=1))

    found = ops(shortened(norm))
    assert (found["Mul"], found["Maximum"], "Neg" in found) == (2, 1, False)


def test_the_norm_of_keras_comes_to_the_same_ops():
    before = keras_models.frozen(
        lambda: keras.Sequential([keras.Input((3, 8)), keras.layers.LayerNormalization()])
    )
    after = rewrite(before, "serving", outputs=["Identity"], verify="require").model
    assert ops(after) == SHORT
    x = np.random.default_rng(0).normal(100, 1, (2, 3, 8))
    np.testing.assert_allclose(*(run(g, "Identity:0", x=x) for g in (after, before)), atol=1e-4)


@pytest.mark.parametrize("place", ["call", "If", "While", "Switch branch"])
def test_it_works_in_control_flow(place):
    found = ops(shortened(PLACES[place](layer_norm), (3, 8), f"inference {PIPELINE}"))
    assert "SquaredDifference" not in found


def test_only_a_shift_that_no_score_notices_goes():
    def scores(x):
        shifts = 1e-9, 1e4, tf.constant([[[[1e-9]]]]), tf.constant([0.0] * 7 + [1e-9])
        return tf.add_n([tf.reshape(tf.nn.softmax(x + shift), [-1, 8]) for shift in shifts])

    assert ops(shortened(scores))["AddV2"] == 3


@pytest.mark.may_not_fire
@pytest.mark.parametrize("axes", [(1,), (1, 2)])
def test_norms_over_other_axes_stay(axes):
    assert "SquaredDifference" in ops(shortened(lambda x: layer_norm(x, 1e-3, axes), (2, 3, 8)))
