"""Keras training steps through a server, beside plain `tf.function` and XLA on the whole step."""

import contextlib
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import graphwright
from benchmarks.timing import show_header, show_row, speedup
from tests.support.servers import server_process
from tests.support.training_models import JOBS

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
ROUNDS = 30
TURN_SECONDS = 0.1
WAYS = ("stock", "ours", "XLA")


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


def run_job(job_name, optimizer, way, server):
    """Answers each line of input with one of JSON: the first step, the losses, and then turns."""
    decorate = {
        "stock": lambda: tf.function,
        "ours": lambda: graphwright.rewrite_function(server, verify="require", on_error="raise"),
        "XLA": lambda: tf.function(jit_compile=True),
    }[way]()
    step, batches = make_step(JOBS[job_name], optimizer, decorate)
    batches = itertools.cycle([list(map(tf.constant, batch)) for batch in batches])
    print("null", flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        losses = [float(step(*next(batches))) for _ in range(int(line))]
        print(json.dumps([(time.perf_counter() - start) / len(losses), losses]), flush=True)


@contextlib.contextmanager
def job_process(*arguments, has_onednn):
    """Gives a function that takes some steps, and returns the seconds of one and the losses."""
    command = [sys.executable, "-m", "benchmarks.steps", *arguments]
    settings = {"TF_ENABLE_ONEDNN_OPTS": str(int(has_onednn)), "TF_CPP_MIN_LOG_LEVEL": "3"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | settings, text=True, **pipes) as process:

        def take(steps):
            print(steps, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        process.stdout.readline()
        yield take


def measure(case, server, has_onednn):
    """Each way has a new process, since one job warms the allocator for another."""
    found = {"first": {}, "losses": {}, "steady": {way: [] for way in WAYS}}
    with contextlib.ExitStack() as stack:
        jobs = {
            way: stack.enter_context(job_process(*case, way, server, has_onednn=has_onednn))
            for way in WAYS
        }
        for way, take in jobs.items():
            found["first"][way], losses = take(1)
            found["losses"][way] = losses + take(2 if way == "XLA" else STEPS - 1)[1]
        turns = {way: math.ceil(TURN_SECONDS / take(2)[0]) for way, take in jobs.items()}
        for _ in range(ROUNDS):
            for way, take in jobs.items():
                found["steady"][way].append(take(turns[way])[0])
    return found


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
        milliseconds = f"{1000 * statistics.median(stock):.1f}"
        firsts = (f"{seconds:.1f}" for seconds in found["first"].values())
        show_row(", ".join(case), milliseconds, *(g[-1] for g in gains.values()), *firsts)
    totals = [sum(found["first"][way] for found in results.values()) for way in ("stock", *gains)]
    means = map(statistics.geometric_mean, gains.values())
    show_row("Geometric mean, or sum", "", *means, *(f"{total:.1f}" for total in totals))


def main():
    with server_process("--cache", 0) as server:
        # A job meets a server that is running already, and has checked something before.
        with job_process("MLP", "Adagrad", "ours", server.address, has_onednn=True) as take:
            take(1)
        on, off = (
            {case: measure(case, server.address, has_onednn) for case in CASES}
            for has_onednn in (True, False)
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
    run_job(*sys.argv[1:]) if sys.argv[1:] else main()
