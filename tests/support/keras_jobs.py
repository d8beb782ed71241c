"""Jobs that call `model.fit`, with and without Graphwright. They run on Keras 2 and Keras 3.

`python -m tests.support.keras_jobs KIND SERVER` runs some in a process of their own.
"""

import contextlib
import functools
import sys
import time
import warnings

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import graphwright
from graphwright_protos.v1.report_pb2 import Verification

ROWS = 70
PIPELINE = "train_step(min_elements=0)"


def data():
    x = np.random.default_rng(0).integers(12, size=(ROWS, 6), dtype=np.int32)
    return x, (x[:, :1] / 6 - 1).astype(np.float32)


def compiled_model(policy="float32", **options):
    keras.utils.set_random_seed(1)
    keras.mixed_precision.set_global_policy(policy)
    try:
        stack = [
            keras.Input((6,), dtype="int32"),
            layers.Embedding(12, 4),
            layers.Dense(24, use_bias=False),
            layers.BatchNormalization(momentum=0.5),
            layers.Activation("tanh"),
            layers.Flatten(),
            layers.Dense(4),
            layers.Dense(1, dtype="float32"),
        ]
        model = keras.Sequential(stack)
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse", metrics=["mae"], **options)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    return model


def fit_and_use(model):
    """The last batch is short, and a callback changes the learning rate."""
    x, y = data()
    halving = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / 2**epoch)
    options = {"batch_size": 16, "verbose": 0}
    history = model.fit(x, y, epochs=2, shuffle=False, callbacks=[halving], **options).history
    results = [history["loss"], history["mae"], model.evaluate(x, y, **options)]
    return [*results, model.predict(x, **options), *model.get_weights()]


def assert_fits_alike(server, scope=contextlib.nullcontext, **options):
    """Gives the reports."""
    with scope():
        stock, model = compiled_model(**options), compiled_model(**options)
    hook = graphwright.rewrite_keras(model, server, PIPELINE, verify="require", on_error="raise")
    for old, new in zip(fit_and_use(stock), fit_and_use(model), strict=True):
        np.testing.assert_allclose(new, old, atol=2e-2 if "policy" in options else 1e-4)
    assert all(r.verification.verdict == Verification.VERDICT_EQUIVALENT for r in hook.reports)
    return hook.reports


def changes(report, name):
    return sum(c.count for run in report.passes for c in run.changes if c.name == name)


def fused_updates(report):
    return changes(report, "Adam updates fused")


def mirrored(server):
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    # Keras 3 fails by itself with several steps at a time, where replicas exchange values.
    for options in ({}, {"steps_per_execution": 2})[: 2 if keras.__version__ < "3" else 1]:
        report = assert_fits_alike(server, strategy.scope, **options)[0]
        assert fused_updates(report) == 2 * 8, fused_updates(report)
    _loops_of_their_own(server, strategy)
    _functions_in_which_replicas_do_not_meet(server, strategy)


def _functions_in_which_replicas_do_not_meet(server, strategy):
    with strategy.scope():
        weight = tf.Variable(3.0)
    squared = graphwright.rewrite_function(server, on_error="raise")(lambda: weight * weight)

    def gradient():
        with tf.GradientTape() as tape:
            y = squared()
        return tape.gradient(y, weight)

    def only_on_the_first():
        replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        return tf.constant(0.0) if replica else squared()

    for function, expected in ((gradient, [6, 6]), (only_on_the_first, [9, 0])):
        results = tf.function(functools.partial(strategy.run, function))()
        assert list(map(float, strategy.experimental_local_results(results))) == expected


def _loops_of_their_own(server, strategy):
    """The decorator goes on the step of one replica, or on one that reads an iterator for all."""
    rewriting = graphwright.rewrite_function(server, verify="require", on_error="raise")
    expected, _ = _own_loop(strategy, lambda step: step, tf.function)
    for inner, outer in ((rewriting, tf.function), (lambda step: step, rewriting)):
        actual, steps = _own_loop(strategy, inner, outer)
        assert any(fused_updates(r) for step in steps for r in getattr(step, "reports", ()))
        for old, new in zip(expected, actual, strict=True):
            np.testing.assert_allclose(new, old, atol=1e-4)


def _own_loop(strategy, inner, outer):
    with strategy.scope():
        model = compiled_model()
        model.optimizer.build(model.trainable_variables)

    @inner
    def on_replica(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x, training=True) - y)) / 16
        gradients = tape.gradient(loss, model.trainable_variables)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    @outer
    def step(batches):
        return strategy.run(on_replica, next(batches))

    dataset = tf.data.Dataset.from_tensor_slices(data()).batch(16)
    batches = iter(strategy.experimental_distribute_dataset(dataset))
    losses = [strategy.experimental_local_results(step(batches)) for _ in range(4)]
    return [losses, *model.get_weights()], (on_replica, step)


def single(server):
    options = [{}, {"steps_per_execution": 3}, {"policy": "mixed_float16"}]
    for report in (assert_fits_alike(server, **given)[0] for given in options):
        assert fused_updates(report) == 8, fused_updates(report)
        assert changes(report, "normalisations fused") == 1
    assert_fits_alike(server, jit_compile=True)
    _switching_at_an_epochs_short_end(server)


def _switching_at_an_epochs_short_end(server):
    model = compiled_model(steps_per_execution=2)
    hook = graphwright.rewrite_keras(model, server, on_error="raise", background=True)

    def wait(batch, logs):
        deadline = time.monotonic() + 60
        while not hook.reports and time.monotonic() < deadline:
            time.sleep(0.1)

    waiting = keras.callbacks.LambdaCallback(on_train_batch_end=wait)
    model.fit(*data(), batch_size=24, epochs=4, callbacks=[waiting], verbose=0)
    assert hook.reports
    assert int(model.optimizer.iterations) == 12


if __name__ == "__main__":
    warnings.filterwarnings("error", "Graphwright")
    {"mirrored": mirrored, "single": single}[sys.argv[1]](sys.argv[2])
