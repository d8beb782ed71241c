"""What the user of a served SavedModel gets, beside the stock export: start, memory and latency."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import graphwright
from benchmarks import models
from benchmarks.timing import show_header, show_row, speedup, spread

# One process can be a few percent quicker than the next, so each model is loaded several times.
LOADS = 3
TURNS = 8
PIPELINES = {
    "ours": "serving",
    "constants": "serving(keep_constants=true)",
    "without NaN": "serving(drop_nan=true)",
}


def ask(process):
    process.stdin.write("\n")
    process.stdin.flush()
    return json.loads(process.stdout.readline())


@contextlib.contextmanager
def ready(folders, onednn):
    """A new process for each model, once all have imported TensorFlow."""
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn, "TF_CPP_MIN_LOG_LEVEL": "3"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, folder in folders.items():
            command = [sys.executable, "-m", "benchmarks.loading", folder]
            process = subprocess.Popen(command, env=environment, text=True, **pipes)
            processes[name] = stack.enter_context(process)
        for process in processes.values():
            process.stdout.readline()
        yield processes


def measure(folders, onednn, *, are_exact=True):
    """By name, the seconds to each first result, the bytes after it, and the seconds of a call."""
    starts, memory, steady = (defaultdict(list) for _ in range(3))
    for _ in range(LOADS):
        with ready(folders, onednn) as processes:
            results = {}
            for name, process in processes.items():
                seconds, size, results[name] = ask(process)
                starts[name].append(seconds)
                memory[name].append(size)
            for found in results.values() if are_exact else ():
                np.testing.assert_allclose(found, results["stock"], rtol=1e-2, atol=1e-4)
            for name, process in list(processes.items()) * TURNS:
                steady[name].append(ask(process))
    return starts, memory, steady


def compare(title, folders, onednn):
    """Print the model's row, and give its ratios."""
    starts, memory, steady = measure(folders, onednn)
    sizes = {name: statistics.median(found) / 2**20 for name, found in memory.items()}
    sooner, quicker = (
        [speedup(seconds["stock"], seconds[name]) for name in PIPELINES]
        for seconds in (starts, steady)
    )
    cost = speedup(steady["ours"], steady["without NaN"])
    show_row(
        *(title, spread(starts["stock"]), sooner[0]),
        *(f"{sizes['stock']:,.0f}", f"{sizes['ours']:,.0f}", spread(steady["stock"]), quicker[0]),
        f"{sooner[1]:.2f}, {sizes['constants']:,.0f}, {quicker[1]:.2f}",
        cost,
    )
    return sooner[0], quicker[0], sooner[1], quicker[1], cost, sizes["ours"] / sizes["stock"]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {}
        for title, stock in models.saved_models():
            folders[title] = {"stock": stock}
            for name, pipeline in PIPELINES.items():
                folders[title][name] = output = Path(scratch, name, stock.name)
                verify = "require" if name == "ours" else "off"
                graphwright.rewrite(stock, pipeline, output=output, verify=verify)
        for onednn, setting in (("1", "on"), ("0", "off")):
            show_header(
                *(f"oneDNN {setting}", "First result: stock, ms", "Times sooner"),
                *("Memory: stock, MiB", "Ours, MiB", "Steady: stock, ms", "Times quicker"),
                *("With constants: sooner, MiB, quicker", "Cost of keeping NaN"),
            )
            ratios = [compare(title, found, onednn) for title, found in folders.items()]
            means = list(map(statistics.geometric_mean, zip(*ratios, strict=True)))
            constants = f"{means[2]:.2f}, -, {means[3]:.2f}"
            show_row(
                "Geometric mean",
                "",
                means[0],
                "",
                f"{means[5]:.0%}",
                "",
                means[1],
                constants,
                means[4],
            )


if __name__ == "__main__":
    main()
