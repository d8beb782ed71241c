"""Jobs that call `model.fit`, with and without Graphwright. They run on Keras 2 and Keras 3.

`python -m tests.keras_jobs KIND SERVER` runs some in a process, or an environment, of their own.
"""

import contextlib
import sys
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
    return sum(c.count for run in report.passes if run.name == name for c in run.changes)


def fused_updates(report):
    return changes(report, "fuse_updates")


def mirrored(server):
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for options in ({}, {"steps_per_execution": 2}):
        report = assert_fits_alike(server, strategy.scope, **options)[0]
        assert fused_updates(report) == 2 * 8, fused_updates(report)
    _loops_of_their_own(server, strategy)


def _loops_of_their_own(server, strategy):
    """The decorator goes on the step of one replica, or on one that reads an iterator for all."""
    rewriting = graphwright.rewrite_function(server, verify="require", on_error="raise")
    ends = []
    for inner, outer in ((None, tf.function), (rewriting, tf.function), (None, rewriting)):
        with strategy.scope():
            model = compiled_model()
            model.optimizer.build(model.trainable_variables)

        def on_replica(x, y, model=model):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(model(x, training=True) - y)) / 16
            gradients = tape.gradient(loss, model.trainable_variables)
            model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
            return loss

        each = inner(on_replica) if inner else on_replica
        step = outer(lambda batches, each=each: strategy.run(each, next(batches)))
        dataset = tf.data.Dataset.from_tensor_slices(data()).batch(16)
        batches = iter(strategy.experimental_distribute_dataset(dataset))
        losses = [strategy.experimental_local_results(step(batches)) for _ in range(4)]
        ends.append([losses, *model.get_weights()])
        assert len(ends) == 1 or fused_updates((each if inner else step).reports[0])
    for end in ends[1:]:
        for old, new in zip(ends[0], end, strict=True):
            np.testing.assert_allclose(new, old, atol=1e-4)


def single(server):
    options = [{}, {"steps_per_execution": 3}, {"policy": "mixed_float16"}]
    for report in (assert_fits_alike(server, **given)[0] for given in options):
        assert fused_updates(report) == 8, fused_updates(report)
        assert changes(report, "fuse_batch_norms") == 1
    assert_fits_alike(server, jit_compile=True)


if __name__ == "__main__":
    warnings.filterwarnings("error", "Graphwright")
    {"mirrored": mirrored, "single": single}[sys.argv[1]](sys.argv[2])
