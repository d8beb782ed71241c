"""A `model.fit` job, as Keras runs it and through Graphwright. It prints both step times.

python examples/training_job.py                    rewrites on this machine
python examples/training_job.py 127.0.0.1:50051    uses a running `graphwright serve`

The second works beside TensorFlow 2.15 to 2.22, with Keras 2 or 3.
"""

import statistics
import sys
import time

import keras
import numpy as np
from keras import layers

import graphwright

USERS, ITEMS = 20_000, 10_000
BATCH_SIZE, STEPS, EPOCHS = 256, 100, 5


def recommender():
    keras.utils.set_random_seed(0)
    user, item = (keras.Input((), dtype="int32") for _ in range(2))
    x = layers.Concatenate()([layers.Embedding(USERS, 64)(user), layers.Embedding(ITEMS, 64)(item)])
    for width in (128, 64):
        x = layers.Dense(width, activation="relu")(x)
    model = keras.Model([user, item], layers.Dense(1)(x))
    model.compile(keras.optimizers.Adam(), "mse")
    return model


rng = np.random.default_rng(0)
users, items = (rng.integers(count, size=BATCH_SIZE * STEPS) for count in (USERS, ITEMS))
ratings = np.sin(users) + np.cos(items)

models = {"Keras": recommender(), "Graphwright": recommender()}
hook = graphwright.rewrite_keras(models["Graphwright"], *sys.argv[1:])

seconds, losses = {name: [] for name in models}, {}
for _ in range(EPOCHS):
    for name, model in models.items():
        start = time.perf_counter()
        history = model.fit([users, items], ratings, BATCH_SIZE, shuffle=False, verbose=0)
        seconds[name].append((time.perf_counter() - start) / STEPS)
        losses[name] = history.history["loss"][-1]

for name in models:
    # The first epoch has the tracing and the rewrite in it.
    step = 1000 * statistics.median(seconds[name][1:])
    print(f"{name:12} {step:5.1f} ms a step, loss {losses[name]:.4f}")
for report in hook.reports:
    print(report.verification.reason)
