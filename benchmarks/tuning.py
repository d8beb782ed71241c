"""What `tune` hands back, measured again in new processes: as a SavedModel, and as TFLite."""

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


def rows_for(stock, scratch):
    """The model's cells in each of the two tables. Ratios are floats."""
    check = graphwright.Check(samples=[one_sample(stock)])
    paths = {"stock": stock, "tuned": scratch / "tuned"}
    files = {name: scratch / f"{name}.tflite" for name in ("converter", "rewrite", "tune")}
    saved = graphwright.tune(
        stock, check=check, seconds=SECONDS, output=paths["tuned"]
    ).report.tuning
    lite = graphwright.tune(stock, check=check, seconds=SECONDS, output=files["tune"]).report.tuning
    graphwright.rewrite(stock, check=check, output=files["rewrite"], verify="require")
    command = [sys.executable, "-c", CONVERT, stock, files["converter"]]
    subprocess.run(command, check=True, capture_output=True)
    peers_verdict = verdict(graphwright.verify(stock, files["converter"], check=check))
    starts, memory, on = measure(paths | files, onednn="1")
    off = measure(paths, onednn="0")[2]
    grown = statistics.median(memory["tuned"]) / statistics.median(memory["stock"])
    return [
        *(saved.winner, f"{saved.seconds:.0f}", spread(on["stock"])),
        *(speedup(on["stock"], on["tuned"]), speedup(off["stock"], off["tuned"])),
        *(speedup(starts["stock"], starts["tuned"]), grown),
    ], [
        *(spread(on["converter"]), speedup(on["stock"], on["converter"]), peers_verdict),
        *(speedup(on["converter"], on[name]) for name in ("rewrite", "tune")),
        lite.winner,
    ]


def show_table(titles, rows):
    show_header("Model", *titles)
    for title, cells in rows.items():
        show_row(title, *cells)
    columns = zip(*rows.values(), strict=True)
    means = (statistics.geometric_mean(c) if isinstance(c[0], float) else "" for c in columns)
    show_row("Geometric mean", *means)


def main(chosen):
    saved, lite = {}, {}
    for title, stock in models.saved_models():
        if title in (chosen or [title]):
            with tempfile.TemporaryDirectory() as scratch:
                saved[title], lite[title] = rows_for(stock, Path(scratch))
            print(title, saved[title], lite[title], file=sys.stderr, flush=True)
    titles = ["What won", "Tuning, s", "Stock, ms", "Times quicker, oneDNN on", "oneDNN off"]
    show_table([*titles, "First result, times sooner", "Memory, share of stock"], saved)
    titles = ["The converter alone, ms", "Times quicker than stock", "Its verdict"]
    show_table([*titles, "`rewrite`, times quicker than that", "`tune`", "What won"], lite)


if __name__ == "__main__":
    main(sys.argv[1:])
