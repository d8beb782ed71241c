"""What verification adds to a whole command. Give the paths of more models to time those too."""

import functools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.timing import interleaved, show_header, show_row, speedup
from tests.support import corpus

ROUNDS = 3
KERAS_MODELS = ("ResNet50", "MobileNetV2", "transformer")
RECURRENT_MODELS = (
    "onnx__tensorflow-onnx/gru.pb",
    "breizhn__DTLN/dtln_saved_model",
    "uve__tensorflow/lstm_layer_inference.pbtxt",
    "baidu-research__catamount/dynamic_rnn_backprop.meta",
)


def compare(path, output):
    command = [
        sys.executable,
        "-m",
        "graphwright",
        "rewrite",
        path,
        "-o",
        output,
        "-p",
        "inference",
    ]
    runs = {
        mode: functools.partial(
            subprocess.run, [*command, "--verify", mode], check=True, capture_output=True
        )
        for mode in ("off", "require")
    }
    seconds = interleaved(runs, ROUNDS)
    medians = map(statistics.median, seconds.values())
    show_row(path.name, *medians, speedup(seconds["require"], seconds["off"]))


def main(*others):
    paths = [models.frozen_file(name) for name in KERAS_MODELS]
    paths += [corpus.ROOT / name for name in RECURRENT_MODELS if corpus.ROOT]
    show_header("Model", "Unverified, s", "Verified, s", "Times as long")
    for path in [*paths, *map(Path, others)]:
        with tempfile.TemporaryDirectory() as folder:
            compare(path, Path(folder, "result"))


if __name__ == "__main__":
    main(*sys.argv[1:])
