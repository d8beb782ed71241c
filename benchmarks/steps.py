"""Keras training steps through a server, beside plain `tf.function` and XLA on the whole step."""

import json
import os
import statistics
import subprocess
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import graphwright
from benchmarks.timing import interleaved, show_header, show_row, speedup
from tests.servers import server_process
from tests.training_models import JOBS

OPTIMIZERS = {
    "Adam": lambda: keras.optimizers.Adam(1e-3),
    "AdamW": lambda: keras.optimizers.AdamW(1e-3),
    "Nesterov": lambda: keras.optimizers.SGD(1e-2, momentum=0.9, nesterov=True),
    "RMSprop": lambda: keras.optimizers.RMSprop(1e-3),
    "Adagrad": lambda: keras.optimizers.Adagrad(1e-2),
}
CASES = [
    *((job, "Adam") for job in JOBS),
    ("MLP", "RMSprop"),
    ("ResNet-20", "Nesterov"),
    ("encoder", "AdamW"),
    ("towers", "RMSprop"),
    ("recommender", "Adagrad"),
]
STEPS = 200
ROUNDS = 40


def make_step(job, optimizer_name, decorate):
    keras.utils.set_random_seed(0)
    model, optimizer = job.make(), OPTIMIZERS[optimizer_name]()
    optimizer.build(model.trainable_variables)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return decorate(step), list(zip(*job.batches(model, STEPS), strict=True))


def measure(job_name, optimizer, server):
    """Runs in a process of its own, since TensorFlow reads its setting of oneDNN as it starts."""
    ways = {
        "stock": tf.function,
        "ours": graphwright.rewrite_function(server, verify="require", on_error="raise"),
        "XLA": lambda step: tf.function(step, jit_compile=True),
    }
    # Whichever came first would pay for the imports and threads of all.
    for decorate in (ways["stock"], ways["XLA"]):
        step, batches = make_step(JOBS["MLP"], "Nesterov", decorate)
        step(*batches[0])
    found, runs = {"first": {}, "losses": {}}, {}
    for way, decorate in ways.items():
        step, batches = make_step(JOBS[job_name], optimizer, decorate)
        start = time.perf_counter()
        losses = [float(step(*batches[0]))]
        found["first"][way] = time.perf_counter() - start
        if way != "XLA":
            found["losses"][way] = losses + [float(step(*batch)) for batch in batches[1:]]
        batch = [tf.constant(part) for part in batches[0]]
        runs[way] = lambda step=step, batch=batch: [float(step(*batch)) for _ in range(2)]
    return found | {"steady": interleaved(runs, ROUNDS)}


def in_new_process(*arguments, has_onednn):
    command = [sys.executable, "-m", "benchmarks.steps", *arguments]
    settings = {"TF_ENABLE_ONEDNN_OPTS": str(int(has_onednn)), "TF_CPP_MIN_LOG_LEVEL": "3"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def drift(losses, stock):
    """The mean distance between two curves, as a share of the mean loss."""
    return np.mean(np.abs(np.subtract(losses, stock))) / np.mean(stock)


def show_speeds(results, title):
    show_header(title, "Stock, ms", "Ours", "XLA", "First step: stock, s", "Ours, s", "XLA, s")
    gains = {way: [] for way in ("ours", "XLA")}
    for case, found in results.items():
        stock = found["steady"]["stock"]
        for way, ratios in gains.items():
            ratios.append(speedup(stock, found["steady"][way]))
        milliseconds = f"{500 * statistics.median(stock):.1f}"
        firsts = (f"{seconds:.1f}" for seconds in found["first"].values())
        show_row(", ".join(case), milliseconds, *(g[-1] for g in gains.values()), *firsts)
    totals = [sum(found["first"][way] for found in results.values()) for way in ("stock", *gains)]
    means = map(statistics.geometric_mean, gains.values())
    show_row("Geometric mean, or sum", "", *means, *(f"{total:.1f}" for total in totals))


def main():
    with server_process() as server:
        # A job meets a server that is running already, and has checked something before.
        in_new_process("MLP", "Adagrad", server.address, has_onednn=True)
        on, off = (
            # The seed of the check is part of a request, so none is answered from the cache.
            {case: in_new_process(*case, server.address, has_onednn=flag) for case in CASES}
            for flag in (True, False)
        )
    show_speeds(on, "oneDNN on")
    show_speeds(off, "oneDNN off")
    show_header("Loss apart from stock's", "Stock, oneDNN switched", "Ours, on", "Ours, off")
    for case in CASES:
        first, second = on[case]["losses"], off[case]["losses"]
        pairs = [(second["stock"], first["stock"])]
        pairs += [(losses["ours"], losses["stock"]) for losses in (first, second)]
        show_row(", ".join(case), *(f"{drift(*pair):.1e}" for pair in pairs))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
