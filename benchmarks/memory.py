"""The peak memory of a whole command, summed over its processes, on SavedModels of three shapes.

Each model is built in the temporary folder and removed again. The largest takes 4.4 GB there.
"""

import contextlib
import functools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.timing import show_header, show_row

MB = 10**6
TINY, MEDIUM, LARGE = 1 * MB, 250 * MB, 2_200 * MB
SAMPLE_SECONDS = 0.02
TABLES, LAYERS, TABLE_WIDTH = 4, 64, 64
PEER = """
import sys, tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
model = tf.saved_model.load(sys.argv[1])
frozen = convert_variables_to_constants_v2(model.signatures["serving_default"])
tf.io.write_graph(frozen.graph, sys.argv[2], "frozen.pb", as_text=False)
"""


class Peak(NamedTuple):
    resident: int
    """The sum of RSS, in which a page counts once for each process that maps it."""
    held: int
    """The sum of PSS, with the whole of each file in memory, whether it is mapped or not."""
    seconds: float


def tables(tf, size, weights):
    rows = size // (4 * TABLES * TABLE_WIDTH)
    variables = [weights(rows, TABLE_WIDTH) for _ in range(TABLES)]

    def call(ids):
        return tf.add_n([tf.gather(table, ids) for table in variables])

    return variables, call, tf.TensorSpec([None], tf.int64)


def layers(tf, size, weights, *, scaled=False):
    width = round((size / (4 * LAYERS)) ** 0.5)
    variables = [(weights(width, width), weights(width), weights(width)) for _ in range(LAYERS)]

    def call(x):
        for kernel, scale, bias in variables:
            product = x @ kernel
            x = x + tf.tanh(tf.nn.bias_add(product * scale if scaled else product, bias)) / 8
        return x

    return variables, call, tf.TensorSpec([None, width])


SHAPES = {
    f"{TABLES} embedding tables": tables,
    f"{LAYERS} dense layers": layers,
    "The same, with scales to fold": functools.partial(layers, scaled=True),
}


def export(shape, size, folder):
    # Only the process that builds a model imports TensorFlow, so this one shares no page of it.
    import tensorflow as tf

    rng = np.random.default_rng(0)

    def weights(*sizes):
        spread = sizes[0] ** -0.5 if len(sizes) > 1 else 1
        return tf.Variable((rng.random(sizes, np.float32) - 0.5) * (2 * spread))

    module = tf.Module()
    module.weights, call, spec = SHAPES[shape](tf, size, weights)
    function = tf.function(call, input_signature=[spec], autograph=False)
    tf.saved_model.save(module, folder, signatures=function)


@contextlib.contextmanager
def saved_model(shape, size):
    """The folder of a model with about this many bytes of weights, and a path for a result."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        builder = multiprocessing.get_context("spawn").Process(
            target=export, args=(shape, size, str(model))
        )
        builder.start()
        builder.join()
        yield model, Path(folder, "result")


def memory_of(processes):
    resident, proportional, files = 0, 0, {}
    for process in processes:
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
            sizes = {line.split(":")[0]: 1024 * int(line.split()[1]) for line in lines}
            resident += sizes.get("Rss", 0)
            proportional += sizes.get("Pss", 0) - sizes.get("Pss_Shmem", 0)
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if str(link.readlink()).startswith(("/memfd:", "/dev/shm/")):
                        status = link.stat()
                        files[status.st_ino] = 512 * status.st_blocks
    return resident, proportional + sum(files.values())


def peak_of(*arguments):
    start, samples = time.perf_counter(), []
    with psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                samples.append(memory_of([command, *command.children(recursive=True)]))
            time.sleep(SAMPLE_SECONDS)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, arguments)
    return Peak(*map(max, zip(*samples, strict=True)), time.perf_counter() - start)


def rewrite(model, result, *options):
    return peak_of("-m", "graphwright", "rewrite", model, "-o", result, "-p", "inference", *options)


def unverified(shape, size):
    """Our peak, and that of TensorFlow's own way to freeze."""
    with saved_model(shape, size) as (model, result):
        return rewrite(model, result, "--verify", "off"), peak_of("-c", PEER, model, f"{result}2")


def show_rewriting():
    show_header(
        f"{MEDIUM // MB} MB, not verified: times the weights, above idle",
        "RSS",
        "PSS and shared memory",
        "`convert_variables_to_constants_v2`, RSS",
    )
    idle, idle_peer = unverified(next(iter(SHAPES)), TINY)
    for shape in SHAPES:
        ours, peer = unverified(shape, MEDIUM)
        above = ours.resident - idle.resident, ours.held - idle.held
        show_row(shape, *(size / MEDIUM for size in (*above, peer.resident - idle_peer.resident)))


def show_verifying():
    """The peer cannot freeze a model of this size."""
    show_header(
        f"{LARGE / 1e9} GB, verified", "RSS, GB", "PSS and shared memory, GB", "Seconds", "Verdict"
    )
    for shape in SHAPES:
        with saved_model(shape, LARGE) as (model, result):
            report = result.with_suffix(".json")
            peak = rewrite(model, result, "--report", report)
            verdict = json.loads(report.read_text())["verification"]["verdict"]
        show_row(shape, peak.resident / 1e9, peak.held / 1e9, round(peak.seconds), verdict)


def main():
    show_rewriting()
    show_verifying()


if __name__ == "__main__":
    main()
