import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support.default_settings import deployed_answers
from tests.support.graphs import normal, of_x, ops, rewrite
from tests.support.train_steps import keras_step, normal_batches, trains_alike

ANY_SIZE = "train_step(min_elements=0)"


def with_keras(body, shape=(4, 5, 3), batch=6, pipeline=ANY_SIZE, open_sizes=0, **options):
    def make():
        x = keras.Input(shape)
        y = layers.Dense(2)(layers.Activation("tanh")(body(layers.Dense(4, use_bias=False)(x))))
        return keras_step(keras.Model(x, y), keras.optimizers.SGD(0.1, 0.9))

    sizes = [None] * open_sizes + [batch, *shape][open_sizes:]
    batches = normal_batches(batch, *shape, scale=3)
    return trains_alike(make, batches, pipeline, input_signature=[tf.TensorSpec(sizes)], **options)


def by_hand(normalise, **options):
    def make():
        variables = [tf.Variable(tf.range(1.0, 4) / n) for n in (1, 2, 3)]

        def step(x):
            with tf.GradientTape() as tape:
                y = normalise(x * variables[0], *variables[1:])
                loss = tf.reduce_mean(tf.sin(y + x))
            gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
            for variable, gradient in zip(variables, gradients, strict=True):
                variable.assign_sub(gradient)
            return y

        return step, variables

    return trains_alike(make, normal_batches(6, 2, 2, 3, count=2), ANY_SIZE, **options)


def is_fused(trained, count=1):
    ops = trained.ops
    return ops["FusedBatchNormV3"] == ops["FusedBatchNormGradV3"] == count and not ops["Rsqrt"]


def norm(**options):
    # With so little momentum, a variance that is corrected by N / (N - 1) would show.
    return lambda x: layers.BatchNormalization(momentum=0.1, epsilon=0.1, **options)(x)


@pytest.mark.parametrize("open_sizes", [0, 1, 3])
@pytest.mark.parametrize("options", [{}, {"axis": 3}, {"scale": False}, {"center": False}])
def test_keras_layers(options, open_sizes):
    assert is_fused(with_keras(norm(**options), open_sizes=open_sizes, verify="require"))


@pytest.mark.parametrize("open_sizes", [0, 1])
@pytest.mark.parametrize("shape", [(3,), (5, 3), (1, 1, 3), (2, 2, 2, 3)])
def test_other_ranks(shape, open_sizes):
    assert is_fused(with_keras(norm(), shape, open_sizes=open_sizes))


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (lambda x: x + norm()(x), 1),
        (lambda x: layers.Dense(4)(x) * norm()(x), 1),
        (lambda x: norm()(x) + norm()(layers.Dense(4, use_bias=False)(x)), 2),
        (lambda x: layers.ELU()(norm()(x)) * layers.Activation("sigmoid")(norm()(x)), 2),
    ],
)
def test_an_input_or_a_gradient_that_is_shared(body, count):
    assert is_fused(with_keras(body), count)


def test_mixed_precision():
    body = norm(dtype="mixed_bfloat16")
    assert is_fused(with_keras(body, verify="require", tolerance=0.05))


def by_squared_difference(x, gamma, beta):
    mean = tf.reduce_mean(x, [0, 1, 2], keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(x, tf.stop_gradient(mean)), [0, 1, 2])
    return tf.nn.batch_normalization(x, tf.squeeze(mean), variance, beta, gamma, 0.1)


def by_mean_square(x, gamma, beta, stop=tf.identity):
    mean = tf.reduce_mean(x, [0, 1, 2])
    variance = tf.reduce_mean(tf.square(x), [0, 1, 2]) - tf.square(stop(mean))
    return (x - mean) / tf.sqrt(variance + 0.1) * gamma + beta


@pytest.mark.parametrize("signature", [None, [tf.TensorSpec([None, 2, 2, 3])]])
@pytest.mark.parametrize("normalise", [by_squared_difference, by_mean_square])
def test_other_spellings(normalise, signature):
    assert is_fused(by_hand(normalise, input_signature=signature))


def test_another_gradient_is_declined():
    trained = by_hand(lambda *given: by_mean_square(*given, tf.stop_gradient))
    assert "usual gradient" in trained.refusals("fuse_batch_norms")


@pytest.mark.may_not_fire
@pytest.mark.parametrize(
    "body",
    [
        norm(axis=1),
        norm(renorm=True),
        norm(trainable=False),
        lambda x: layers.LayerNormalization()(x),
        lambda x: layers.GroupNormalization(2)(x),
    ],
)
def test_other_normalisations_stay(body):
    assert not with_keras(body).ops["FusedBatchNormV3"]


def test_small_and_compiled_ones_are_declined():
    assert "too small" in with_keras(norm(), pipeline=None).refusals("fuse_batch_norms")
    assert "XLA" in with_keras(norm(), jit_compile=True).refusals("fuse_batch_norms")
    assert is_fused(with_keras(norm(), (32, 32, 3), 16, None, tolerance=1e-3))


def test_two_of_one_input_and_one_gradient_are_each_counted_once():
    with_keras(lambda x: norm(scale=False)(x) + norm(scale=False)(x), open_sizes=1)


def test_a_penalty_on_the_offset_stays_however_small_beside_the_count():
    body = norm(beta_regularizer=keras.regularizers.L2(1e-4), beta_initializer="ones")
    trained = with_keras(body, (40, 40, 1), 8, tolerance=1e-3)
    assert is_fused(trained)
    assert trained.ops["AddN"]


def test_a_sum_too_long_for_float32_is_declined_on_a_cpu():
    sizes = {"shape": (128, 128, 1), "batch": 8, "tolerance": 0.05}
    assert "less exactly" in with_keras(norm(), **sizes).refusals("fuse_batch_norms")
    assert is_fused(with_keras(norm(), pipeline="train_step(for_cpu=false)", **sizes))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_convolutional_net_is_verified(policy):
    def make():
        stack = [keras.Input((32, 32, 3))]
        for filters in (8, 32):
            stack += [
                layers.Conv2D(filters, 3, padding="same", dtype=policy),
                layers.BatchNormalization(dtype=policy),
                layers.ReLU(dtype=policy),
            ]
        model = keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(3)])
        step, _ = keras_step(model, keras.optimizers.Adam(epsilon=0.01))
        return step, model.layers[-1].variables

    batches = normal_batches(8, 32, 32, 3, count=1)
    assert is_fused(trains_alike(make, batches, verify="require", tolerance=0.01), 2)


def test_a_nan_still_reaches_the_loss_through_a_rectifier():
    def function(x):
        mean, variance = tf.nn.moments(x, [0, 1, 2])
        loss = tf.reduce_mean(
            tf.nn.relu(tf.nn.batch_normalization(x, mean, variance, None, None, 0.1))
        )
        tf.identity(tf.gradients(loss, x)[0], name="gradient")
        return loss

    x = normal(2, 3, 3, 4)
    x[0, 0, 0, 0] = np.nan
    result = rewrite(of_x(function, x.shape), ANY_SIZE, outputs=["y", "gradient"])
    assert "FusedBatchNormV3" in ops(result.model)
    assert all(np.isnan(y) for y, _ in deployed_answers({0: (result.model, x)})[0].values())
