"""A result has NaN wherever its original does under the same settings, and no more than that."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.default_settings import deployed_answers
from tests.support.graphs import normal, of_x, rewrite, run, v1, weights
from tests.support.passes import changes

pytestmark = [pytest.mark.may_not_fire, pytest.mark.slow]

IMAGE = (None, 6, 6, 4)
PIPELINES = ("inference", "serving", "inline_functions remove_identities fold_affine")
COVERED = "rectifiers covered by a test for NaN"
relu, relu6 = tf.nn.relu, tf.nn.relu6


def conv(x, size=3, strides=1, padding="SAME", scale=0.2):
    return tf.nn.conv2d(x, normal(size, size, 4, 4) * scale, strides, padding)


def depthwise(x):
    return v1.nn.depthwise_conv2d_native(x, weights(3, 3, 4, 1), [1] * 4, "SAME")


def dense(x):
    return tf.matmul(tf.reshape(x, [-1, 4]), weights(4, 4))


def biased(x):
    return tf.nn.bias_add(x, weights(4, seed=1))


def norm(x):
    return biased(x) * weights(4, seed=2) + weights(4, seed=3)


def fused_norm(x):
    moments = weights(4, seed=4), abs(normal(4))
    return v1.nn.fused_batch_norm(x, weights(4), weights(4), *moments, is_training=False)[0]


def blocks(x, layer=conv):
    x = relu6(norm(conv(x)))
    for _ in range(2):
        x += relu6(norm(depthwise(relu(norm(layer(x))))))
    return x


def pooled(x):
    return relu(norm(dense(tf.reduce_mean(x, [1, 2]))))


def two_outputs(x):
    product = norm(dense(x))
    tf.identity(product, name="embedding")
    return relu(product)


# The original keeps NaN with oneDNN on, and its result would not without help.
KEPT = {
    "dense": lambda x: relu(norm(dense(x))),
    "sequence": lambda x: relu(biased(x @ weights(4, 4))) @ weights(4, 4, seed=1),
    "convolution": lambda x: relu6(norm(conv(x))),
    "no bias": lambda x: relu(conv(x)),
    "bias of zeros": lambda x: relu(tf.nn.bias_add(conv(x), np.zeros(4, "f"))),
    "depthwise": lambda x: relu6(fused_norm(depthwise(x))),
    "bias and fused norm": lambda x: relu(fused_norm(biased(conv(x)))),
    "slope of 0": lambda x: tf.nn.leaky_relu(norm(conv(x)), 0.0),
    "residual": lambda x: relu(tf.add_n([norm(conv(x)), tf.tanh(x)])),
    "made inside": lambda x: relu(norm(dense(tf.sqrt(x + 2)))),
    "another signature's reader": two_outputs,
    "towers": lambda x: tf.concat([relu(biased(dense(x))), relu(norm(-dense(x)))], 1),
    "hard swish": lambda x: (y := norm(conv(x))) * relu6(y + 3) / 6,
    **{name: place(lambda x: relu(norm(conv(x)))) for name, place in PLACES.items()},
}
# One test of the first `Relu6` does for the rest.
FORWARDED = {
    "pool": lambda x: pooled(blocks(x)),
    "pool that keeps its axes": lambda x: tf.nn.avg_pool2d(blocks(x), 6, 1, "VALID"),
    "flat": lambda x: tf.reshape(blocks(x), [-1, 144]) @ weights(144, 2),
    "stride": lambda x: pooled(conv(tf.pad(blocks(x), [[0, 0], [0, 1], [0, 1], [0, 0]]), 3, 2)),
}
# It would make too much NaN, or too little.
NOT_FORWARDED = {
    "no pool": blocks,
    "max pool": lambda x: pooled(tf.nn.max_pool2d(blocks(x), 2, 2, "VALID")),
    "pixels skipped": lambda x: pooled(conv(blocks(x, lambda y: conv(y, 1)), 1, 5)),
    "last pixels unread": lambda x: pooled(conv(blocks(x), 4, 4, "VALID")),
    "overflow": lambda x: pooled(blocks(x, lambda y: conv(y, scale=1e37))),
    "side output": lambda x: pooled(y := blocks(x))[:, None, None] + y,
    "rows mixed": lambda x: pooled(tf.reduce_mean(blocks(x), 0, keepdims=True)),
}
# With oneDNN the original loses it too, so the fusion stays.
LOST = {
    "dense and bias": lambda x: relu(biased(dense(x))),
    "addition": lambda x: relu(weights(1, 1, 1, 4) + conv(x)),
    "depthwise and bias": lambda x: relu6(biased(depthwise(x))),
    "convolution and fused norm": lambda x: relu6(fused_norm(conv(x))),
    "in a call": PLACES["call"](lambda x: relu(biased(conv(x)))),
}
CASES = KEPT | FORWARDED | NOT_FORWARDED | LOST


def images():
    """A row with NaN, a sound one, one with both infinities, and one with a negative pixel."""
    x = normal(4, *IMAGE[1:])
    x[0, 2, 3, 1], x[2, 1, 1, :2], x[3, 4, 4] = np.nan, (np.inf, -np.inf), -3
    return x


@pytest.fixture(scope="module")
def results():
    found = {}
    for name, function in CASES.items():
        found[name, None] = original = of_x(function, IMAGE)
        outputs = ["y", "embedding"] if function is two_outputs else ["y"]
        found |= {(name, p): rewrite(original, p, outputs=outputs) for p in PIPELINES}
    return found


@pytest.fixture(scope="module")
def answers(results):
    graphs = {key: result.model if key[1] else result for key, result in results.items()}
    return deployed_answers({key: (graph, images()) for key, graph in graphs.items()})


@pytest.mark.parametrize("name", CASES)
def test_nan_is_where_the_original_has_it(name, answers):
    plain = np.isnan(answers[name, None]["session", False].value)
    for runtime, (original, _) in answers[name, None].items():
        kept = np.isnan(original) & plain
        if name in KEPT | FORWARDED:
            assert kept.any() and not kept.all()
        for pipeline in PIPELINES:
            found = np.isnan(answers[name, pipeline][runtime].value)
            assert (kept <= found).all(), (pipeline, runtime)
            assert name == "max pool" or (found <= plain).all(), (pipeline, runtime)


@pytest.mark.parametrize("name", LOST)
def test_what_the_original_fuses_stays_fused(name, answers):
    for pipeline in (None, *PIPELINES):
        value, kernels = answers[name, pipeline]["session", True]
        assert not np.isnan(value[0]).any() and kernels.isdisjoint(["Relu", "Relu6"]), pipeline


@pytest.mark.parametrize("name", FORWARDED | NOT_FORWARDED)
def test_one_test_stands_for_a_run_of_layers_only_where_that_is_exact(name, results, answers):
    result = results[name, "serving"]
    assert bool(changes(result)[COVERED]) == (name in FORWARDED)
    if name in FORWARDED:
        assert "_MklNativeFusedDepthwiseConv2dNative+BiasAdd+Relu6" in (
            answers[name, "serving"]["session", True].kernels
        )
        x = normal(2, *IMAGE[1:])
        expected = run(results[name, None], "y:0", x=x)
        np.testing.assert_allclose(run(result.model, "y:0", x=x), expected, rtol=1e-3, atol=1e-4)
        assert run(result.model, "y:0", x=x[:0]).shape == (0, *expected.shape[1:])


def test_an_identity_may_have_kept_the_original_from_fusing():
    original = of_x(lambda x: relu(tf.identity(biased(conv(x)))), IMAGE)
    assert changes(rewrite(original, "inference"))["rectifiers guarded"] == 1


def test_hard_swish_is_left_whole(results):
    assert not changes(results["hard swish", "serving"])["rectifiers guarded"]


def test_dropping_nan_can_be_asked_for():
    original = of_x(FORWARDED["pool"], IMAGE)
    result = rewrite(original, "serving(drop_nan=true)", outputs="y", verify="require")
    assert changes(result).keys().isdisjoint([COVERED, "rectifiers guarded"])
    assert any("NaN" in note for note in result.report.verification.notes)
