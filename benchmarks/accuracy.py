"""What quantizing saves and costs on two pretrained models, on real inputs that it has not seen."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import graphwright
from benchmarks import models
from benchmarks.serving import measure
from benchmarks.timing import show_header, show_row, speedup
from tests.support.installs import SCRIPTS, python_of
from tests.support.quantized import least_cosine, size

OURS = {
    "8-bit": ("serving quantize_weights", "", None),
    "8-bit, `--max-error 2%`": ("serving quantize_weights", "", 0.02),
    "float16": ("serving quantize_weights(dtype=float16)", "", None),
    "TFLite, dynamic range": ("tflite quantize_weights", ".tflite", None),
    "TFLite, float16": ("tflite quantize_weights(dtype=float16)", ".tflite", None),
    "TFLite, full int8": ("tflite quantize_activations", ".tflite", None),
}
PEERS = {"The converter's dynamic range": "dynamic", "The converter's full int8": "int8"}
CONVERT = """
import pathlib, sys, numpy as np, tensorflow as tf
stock, path, kind, sample = sys.argv[1:]
converter = tf.lite.TFLiteConverter.from_saved_model(stock)
converter.optimizations = [tf.lite.Optimize.DEFAULT]
if kind == "int8":
    converter.representative_dataset = lambda: [dict(np.load(sample))]
pathlib.Path(path).write_bytes(converter.convert())
"""
ANSWER = """
import sys, numpy as np
from benchmarks.loading import load_saved_model, load_tflite
path, sample, answer = sys.argv[1:]
signature, _ = (load_tflite if path.endswith(".tflite") else load_saved_model)(path)
np.save(answer, *signature(**np.load(sample)).values())
"""


def python(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)


def answer(path, sample, onednn):
    python(ANSWER, path, sample, file := sample.with_suffix(".npy"), TF_ENABLE_ONEDNN_OPTS=onednn)
    return np.load(file)


def closeness(expected, actual, sample):
    """The RMS error, and the least cosine of sentences' embeddings or the share of equal labels."""
    error = np.sqrt(np.mean((actual - expected) ** 2) / np.mean(expected**2))
    if "attention_mask" not in (inputs := np.load(sample)):
        return error, np.mean(actual.argmax(1) == expected.argmax(1))
    return error, least_cosine(expected, actual, inputs["attention_mask"])


def compare(name, stock, scratch):
    given, held_out = scratch / "given.npz", scratch / "held_out.npz"
    command = [python_of("exporter"), SCRIPTS / "real_inputs.py", name, given, held_out]
    subprocess.run(command, check=True, capture_output=True)
    paths = {}
    for number, (title, (pipeline, suffix, budget)) in enumerate(OURS.items()):
        paths[title] = scratch / f"ours_{number}{suffix}"
        check = graphwright.Check(samples=[given], max_error=budget)
        try:
            graphwright.rewrite(stock, pipeline, check=check, verify="require", output=paths[title])
        except graphwright.VerificationError as error:
            print(f"\n{title} is refused. {error}")
            del paths[title]
    for title, kind in PEERS.items():
        paths[title] = scratch / f"{kind}.tflite"
        python(CONVERT, stock, paths[title], kind, given)
    expected = answer(stock, held_out, "0")
    _, memory, steady = measure({"stock": stock, **paths}, "1", are_exact=False)
    show_header(stock.name, "Times smaller", "RMS error", "Closeness", "Times quicker", "Memory")
    for title, path in paths.items():
        settings = "0" if path.suffix else "01"
        found = [
            closeness(expected, answer(path, held_out, onednn), held_out) for onednn in settings
        ]
        show_row(
            *(title, size(stock) / size(path), f"{max(error for error, _ in found):.2%}"),
            *(f"{min(close for _, close in found):.4f}", speedup(steady["stock"], steady[title])),
            f"{statistics.median(memory[title]) / statistics.median(memory['stock']):.0%}",
        )


if __name__ == "__main__":
    for name, stock in models.pretrained():
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, stock, Path(scratch))
