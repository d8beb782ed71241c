"""A Keras training job whose step goes through Graphwright.

python examples/training_job.py                    rewrites on this machine
python examples/training_job.py 127.0.0.1:50051    uses a running `graphwright serve`
"""

import sys

import keras
import numpy as np
import tensorflow as tf

import graphwright

layers = keras.layers
model = keras.Sequential(
    [
        keras.Input((8,)),
        layers.Dense(32),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Dense(1),
    ]
)
optimizer = keras.optimizers.Adam(0.01)


@graphwright.rewrite_function(*sys.argv[1:])
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


for number, x in enumerate(np.random.default_rng(0).normal(size=(101, 64, 8)).astype(np.float32)):
    loss = step(x, x[:, :1] * x[:, 1:2])
    if number % 20 == 0:
        print(f"step {number}: loss {float(loss):.4f}")
for report in step.reports:
    print(f"{report.pipeline}: {report.diff.added_count} nodes added. {report.verification.reason}")
