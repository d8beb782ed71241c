"""The `.tflite` file that `tune` hands back, in new processes beside the converter's own."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import parse_saved_model

import graphwright
from benchmarks import models
from benchmarks.loading import made_up
from benchmarks.serving import measure
from benchmarks.timing import show_header, show_row, speedup, spread
from graphwright_protos.v1.report_pb2 import Verification

SECONDS = 150
CONVERT = """
import pathlib, sys, tensorflow as tf
pathlib.Path(sys.argv[2]).write_bytes(tf.lite.TFLiteConverter.from_saved_model(sys.argv[1]).convert())
"""


def one_sample(stock):
    """The request that `benchmarks.loading` makes."""
    inputs = parse_saved_model(str(stock)).meta_graphs[0].signature_def["serving_default"].inputs
    specs = {k: tf.TensorSpec(tf.TensorShape(v.tensor_shape), v.dtype) for k, v in inputs.items()}
    return {key: np.asarray(made_up(key, spec)) for key, spec in specs.items()}


def verdict(verification):
    return Verification.Verdict.Name(verification.verdict).removeprefix("VERDICT_").lower()


def cells_for(stock, scratch):
    """Ratios are floats."""
    check = graphwright.Check(samples=[one_sample(stock)])
    files = {name: scratch / f"{name}.tflite" for name in ("converter", "rewrite", "tune")}
    tuned = graphwright.tune(stock, check=check, seconds=SECONDS, output=files["tune"])
    graphwright.rewrite(stock, check=check, output=files["rewrite"], verify="require")
    command = [sys.executable, "-c", CONVERT, stock, files["converter"]]
    subprocess.run(command, check=True, capture_output=True)
    peers_verdict = verdict(graphwright.verify(stock, files["converter"], check=check))
    steady = measure({"stock": stock, **files}, onednn="1")[2]
    converted = steady["converter"]
    return [
        *(spread(converted), speedup(steady["stock"], converted), peers_verdict),
        *(speedup(converted, steady[name]) for name in ("rewrite", "tune")),
        tuned.report.tuning.winner,
    ]


def main(chosen):
    titles = ["The converter alone, ms", "Times quicker than stock", "Its verdict"]
    show_header("Model", *titles, "`rewrite`, times quicker than that", "`tune`", "What won")
    rows = []
    for title, stock in models.saved_models():
        if title in (chosen or [title]):
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(cells_for(stock, Path(scratch)))
            show_row(title, *rows[-1])
    columns = zip(*rows, strict=True)
    means = (statistics.geometric_mean(c) if isinstance(c[0], float) else "" for c in columns)
    show_row("Geometric mean", *means)


if __name__ == "__main__":
    main(sys.argv[1:])
